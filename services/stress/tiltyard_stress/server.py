"""Any OpenAI-compatible server, and each way in which a request to it can fail."""

import asyncio
import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import aiohttp
from yarl import URL

from tiltyard_chassis.errors import BadInputError, TiltyardError, TransientError
from tiltyard_stress.address import api_root, bearer_token
from tiltyard_stress.replies import (
    Reply,
    ReplyError,
    dropped,
    holds_a_token,
    message_in,
    read_stream,
    read_whole,
)

MOST_BYTES = 256 * 2**20
LONGEST_CAUSE = 400
# Under uvicorn's 5 s, or a request could race the server's closing of an idle connection.
KEEP_ALIVE_SECONDS = 2


class RefusedError(TiltyardError):
    """The server would not take the request as it was worded."""


class Server:
    """Its errors quote neither the key nor the address's query."""

    def __init__(self, url: str, model: str, api_key: str | None = None) -> None:
        self.model = model
        root = api_root(url)
        self.name = str(root.with_query(None))
        self._completions = root.with_path(f"{root.path}/completions", keep_query=True)
        self._models = root.with_path(f"{root.path}/models", keep_query=True)
        self._key = bearer_token(api_key)

    async def __aenter__(self) -> Self:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def find_model(self, timeout: float) -> None:
        """Raises if the server cannot be reached, or lists its models and this is not one.

        Some servers answer to any name, which would put one model's figures under another's.
        """
        status, _, body = await self._exchange(self._models, None, timeout, lambda: None)
        names = []
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            names = [str(model["id"]) for model in json.loads(body)["data"]]
        if status == 200 and names and self.model not in names:
            raise BadInputError(
                f"{self.name} has no model {self.model!r}.",
                f"Give --model one of: {self._fit_to_show(', '.join(names))}",
            )

    async def complete(
        self, request: bytes, timeout: float, on_first_token: Callable[[], None] = lambda: None
    ) -> Reply:
        status, streamed, body = await self._exchange(
            self._completions, request, timeout, on_first_token
        )
        if status != 200:
            raise self._refusal(status, body)
        try:
            return read_stream(body) if streamed else read_whole(body)
        except ReplyError as error:
            raise ReplyError(self._fit_to_show(error.cause), error.remedy) from None

    async def _exchange(
        self, url: URL, request: bytes | None, timeout: float, on_first_token: Callable[[], None]
    ) -> tuple[int, bool, bytes]:
        """The status, whether the body is a stream of events, and the body."""
        method = "GET" if request is None else "POST"
        try:
            # A redirect would be timed as the server, and could take the key elsewhere.
            async with (
                asyncio.timeout(timeout),
                self._session.request(method, url, data=request, allow_redirects=False) as response,
            ):
                body = await _read(response.content, on_first_token)
                return response.status, _is_stream(body), body
        except TimeoutError:
            raise TransientError(
                f"{self.name} timed out: no whole answer came in {timeout:g} s.",
                "Check the server, or allow longer with --timeout.",
            ) from None
        except aiohttp.ClientSSLError as error:
            raise BadInputError(
                f"No secure connection to {self.name} could be made: {error.os_error}.",
                "Use http:// if it has no TLS, or name its authority in SSL_CERT_FILE.",
            ) from None
        except aiohttp.ClientConnectorError as error:
            number = error.errno or 0
            why = os.strerror(number) if number > 0 else error.strerror or "no address answers"
            raise TransientError(
                f"Cannot connect to {self.name}: {why}.",
                "Check that the server is running, and its host and port.",
            ) from None
        except aiohttp.ClientResponseError:
            raise ReplyError(
                f"{self.name} does not answer in HTTP.", "Check the scheme and the port."
            ) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            raise dropped() from None

    def _refusal(self, status: int, body: bytes) -> TiltyardError:
        try:
            words = message_in(json.loads(body))
        except (ValueError, RecursionError):
            text = body.decode(errors="replace")
            words = "an HTML page" if text.lstrip().startswith("<") else message_in(text)
        said = f": {self._fit_to_show(words).rstrip('.')}" if words else ""
        cause = f"{self.name}/completions answered {status}{said}."
        if status in (401, 403):
            return BadInputError(cause, "Give a key that it accepts with --api-key.")
        if status in (404, 405):
            return BadInputError(cause, f"Check the address, and that it serves {self.model!r}.")
        if status < 400:
            return BadInputError(cause, "If that is a redirect, give the address that it leads to.")
        if status in (400, 413, 422):
            return RefusedError(cause, "Check that the request's sizes fit the model.")
        if status in (500, 501):
            return RefusedError(cause, "See the server's log.")
        return TransientError(cause, "The server may be full, or still starting. See its log.")

    def _fit_to_show(self, text: str) -> str:
        text = text.replace(self._key, "[the key]") if self._key else text
        return "".join(filter(str.isprintable, text[:LONGEST_CAUSE]))


async def _read(content: aiohttp.StreamReader, on_first_token: Callable[[], None]) -> bytes:
    parts, size = [], 0
    unseen: bytes | None = b""
    while part := await content.readany():
        parts.append(part)
        if unseen is not None:
            unseen += part
            if holds_a_token(unseen):
                on_first_token()
                unseen = None
            else:
                unseen = unseen[unseen.rfind(b"\n") + 1 :][-(2**16) :]
        size += len(part)
        if size > MOST_BYTES:
            raise ReplyError("The server's answer does not end.", "See the server's log.")
    return b"".join(parts)


def _is_stream(body: bytes) -> bool:
    """By its look: servers mislabel streams, and some answer whole when asked to stream."""
    return body[:64].lstrip().startswith((b"data:", b":", b"event:", b"id:", b"retry:"))
