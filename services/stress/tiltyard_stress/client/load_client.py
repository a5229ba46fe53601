"""The load client posts a completion request, notes its first token, and reads its reply."""

import time
from collections.abc import Callable

from yarl import URL

from tiltyard_stress.client.connections import Connections, Response
from tiltyard_stress.client.replies import ServerReply, error_in, holds_a_token, read_reply

LONGEST_EVENT = 2**16


class RefusedError(Exception):
    """The server answered with a status other than 200."""

    def __init__(self, status: int, words: str) -> None:
        self.status, self.words = status, words


class LoadClient:
    """A client serves one origin. It has no timeout, and cancelling a call hangs up.

    Its callers explain its errors, each to its own users: `CannotConnectError`, `NotHttpError`,
    `RefusedError`, and `ReplyError` with its subclass `DroppedError`.
    """

    def __init__(self, origin: URL, key: str | None = None) -> None:
        headers = {"Content-Type": "application/json", "Accept": "*/*", "User-Agent": "tiltyard"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        self._connections = Connections(origin, headers)

    async def aclose(self) -> None:
        await self._connections.close()

    async def get(self, target: bytes) -> Response:
        return await self._connections.request(b"GET", target)

    async def complete(
        self, target: bytes, body: bytes, on_first_token: Callable[[], None], tokens: int = 0
    ) -> ServerReply:
        """`tokens` is the length of all the replies together, if the request fixes it."""
        unseen, first_token = b"", None

        def watch(part: bytes) -> bool:
            nonlocal unseen, first_token
            unseen += part
            if holds_a_token(unseen):
                on_first_token()
                first_token = time.perf_counter()
                return True
            unseen = unseen[unseen.rfind(b"\n\n") + 1 :][-LONGEST_EVENT:]
            return False

        naps = self._connections.naps
        mark = naps.mark(tokens)
        response = await self._connections.request(b"POST", target, body, watch, mark)
        if response.status != 200:
            raise RefusedError(response.status, error_in(response.body))
        reply = read_reply(response.body)
        if tokens and first_token:
            naps.learn(
                tokens, response.size, response.arrived - first_token, mark, response.packets
            )
        return reply._replace(arrived=response.arrived)
