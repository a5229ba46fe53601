"""This module finds an OpenAI-compatible server's API, and explains each way a request fails."""

import asyncio
import json
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, Self, TypeVar

from yarl import URL

from tiltyard_chassis.errors import BadInputError, TiltyardError, TransientError
from tiltyard_stress.client.connections import CannotConnectError, NotHttpError
from tiltyard_stress.client.load_client import LoadClient, RefusedError
from tiltyard_stress.client.replies import ReplyError, ServerReply
from tiltyard_stress.standalone.address import PATHS, Api, bearer_token, parse_address

T = TypeVar("T")

LONGEST_CAUSE = 400


class RequestRejectedError(TiltyardError):
    """The server rejected the request in this format."""

    status = 400


class NoRouteError(BadInputError):
    """The server has no such route, or no such model on it."""


class ForbiddenError(BadInputError):
    """The key is wrong, or a proxy allows only other routes."""


class Route(NamedTuple):
    root: URL
    api: Api

    @property
    def target(self) -> bytes:
        return _target(self.root, PATHS[self.api])


class Server:
    """A server's errors quote neither the API key nor the URL's query.

    With no `api`, it tries the one that the address names, or else the `preferred` one, first.
    """

    def __init__(
        self,
        url: str,
        model: str,
        api_key: str | None = None,
        api: Api | None = None,
        preferred: Api = "completions",
    ) -> None:
        self.model = model
        self.window: int | None = None
        """This is the model's context length, if the server lists it."""
        address = parse_address(url)
        apis = [api] if api else dict.fromkeys((address.api or preferred, *PATHS))
        self._routes = [Route(root, each) for root in address.roots for each in apis]
        self._use(self._routes[0])
        self._key = bearer_token(api_key)
        self._client = LoadClient(self.route.root, self._key)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    @property
    def name(self) -> str:
        return str(self.route.root.with_query(None)).rstrip("/")

    async def find_model(self, timeout: float) -> None:
        """Raises if the server cannot be reached, or lists its models and this is not one.

        Some servers answer to any name, which would put one model's figures under another's.
        """
        for root in dict.fromkeys(route.root for route in self._routes):
            if listed := _models_in(await self._get(_target(root, "/models"), timeout)):
                self._routes.sort(key=lambda route: route.root != root)
                self._use(self._routes[0])
                break
        # Gemini lists `models/NAME`, and Ollama `NAME:latest`.
        spellings = (self.model, f"models/{self.model}", f"{self.model}:latest")
        if name := next((each for each in spellings if each in listed), None):
            self.window = listed[name]
        elif listed:
            raise BadInputError(
                f"{self.name} has no model {self.model!r}.",
                f"Give --model one of: {self._redact(', '.join(listed))}",
            )

    async def metrics(self, timeout: float) -> bytes:
        """Returns what the server has at `/metrics`, beside its API, or else nothing."""
        root = self.route.root
        beside = root.with_path(root.raw_path.removesuffix("/v1"), encoded=True, keep_query=True)
        return await self._get(_target(beside, "/metrics"), timeout)

    async def find_route(self, attempt: Callable[[], Awaitable[T]], *, retried: bool = False) -> T:
        """Makes the attempt on each route that is left, and keeps the first that takes it.

        A 500 rules a route out only if the attempt has `retried` it, since it may pass.
        """
        errors: list[tuple[TiltyardError, Route]] = []
        for route in self._routes:
            self._use(route)
            try:
                result = await attempt()
            except (NoRouteError, ForbiddenError) as error:
                errors.append((error, route))
            except RequestRejectedError as error:
                if error.status == 500 and not retried:
                    raise
                errors.append((error, route))
            else:
                self._routes = [route]
                return result
        telling, route = min(errors, key=lambda each: isinstance(each[0], NoRouteError))
        self._use(route)
        raise telling

    async def complete(
        self,
        request: bytes,
        timeout: float,
        on_first_token: Callable[[], None] = lambda: None,
        tokens: int = 0,
    ) -> ServerReply:
        async with self._explained(timeout):
            return await self._client.complete(self._target, request, on_first_token, tokens)

    def _use(self, route: Route) -> None:
        self.route, self._target = route, route.target

    async def _get(self, target: bytes, timeout: float) -> bytes:
        async with self._explained(timeout):
            response = await self._client.get(target)
        return response.body if response.status == 200 else b""

    @asynccontextmanager
    async def _explained(self, timeout: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout):
                yield
        except TimeoutError:
            raise TransientError(
                f"{self.name} timed out: no whole answer came in {timeout:g} s.",
                "Check the server, or allow longer with --timeout.",
            ) from None
        except CannotConnectError as error:
            raise self._unreachable(error.reason) from None
        except NotHttpError:
            raise ReplyError(
                f"What {self.name} sends is not an HTTP response.", "Check the scheme and the port."
            ) from None
        except RefusedError as error:
            raise self._refusal(error.status, error.words) from None
        except ReplyError as error:
            raise ReplyError(self._redact(error.cause), error.remedy) from None

    def _unreachable(self, error: OSError) -> TiltyardError:
        if isinstance(error, ssl.SSLError):
            return BadInputError(
                f"No secure connection to {self.name} could be made: {error.reason}.",
                "Use http:// if it has no TLS, or name its authority in SSL_CERT_FILE.",
            )
        number = error.errno or 0
        why = os.strerror(number) if number > 0 else error.strerror or "no address of it answers"
        return TransientError(
            f"Cannot connect to {self.name}: {why}.",
            "Check that the server is running, and its host and port.",
        )

    def _refusal(self, status: int, words: str) -> TiltyardError:
        said = f": {self._redact(words).rstrip('.')}" if words else ""
        cause = f"{self.name}{PATHS[self.route.api]} answered {status}{said}."
        if status in (401, 403):
            kind = ForbiddenError if status == 403 else BadInputError
            return kind(cause, "Give a key that it accepts with --api-key.")
        if status in (404, 405):
            return NoRouteError(cause, f"Check the address, and that it serves {self.model!r}.")
        if status < 400:
            return BadInputError(cause, "If that is a redirect, give the address that it leads to.")
        if status not in (400, 413, 422, 500, 501):
            return TransientError(cause, "The server may be full, or still starting. See its log.")
        fit = "Check that the request's sizes fit the model."
        rejected = RequestRejectedError(cause, fit if status < 500 else "See the server's log.")
        rejected.status = status
        return rejected

    def _redact(self, text: str) -> str:
        text = text.replace(self._key, "[the key]") if self._key else text
        return "".join(filter(str.isprintable, text[:LONGEST_CAUSE]))


def _target(root: URL, route: str) -> bytes:
    path = root.raw_path.rstrip("/") + route
    return root.with_path(path, encoded=True, keep_query=True).raw_path_qs.encode()


def _models_in(listing: bytes) -> dict[str, int | None]:
    """Returns each listed model's context length, which only some servers give."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        found = json.loads(listing)
        models = found if isinstance(found, list) else found["data"]
        return {str(each["id"]): int(each.get("max_model_len") or 0) or None for each in models}
    return {}
