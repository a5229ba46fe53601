"""This HTTP/1.1 client reuses connections, and spends as little CPU time as it can.

Whatever a client spends on one reply is added to the latency that it reads for the others. A
general client runs Python for each chunk of a stream; here llhttp appends chunks to a list.
"""

import asyncio
import re
import ssl
import time
from collections.abc import Callable
from typing import NamedTuple, cast

import httptools
from yarl import URL

from tiltyard_stress.client.naps import (
    MOST_READ,
    Naps,
    packets_received,
    read_stamped,
    stamp_packets,
    wake_after,
)
from tiltyard_stress.client.replies import DroppedError

MOST_BYTES = 256 * 2**20
# Under uvicorn's 5 s, or a request could race the server's closing of an idle connection.
KEEP_ALIVE_SECONDS = 2
LINGER_SECONDS = 0.05
"""After a stream's last event, its response may take this long to end, or its connection goes."""
_LAST_EVENT = re.compile(rb"[\r\n]data: ?\[DONE\]\s*\Z")

# Given each new stretch of a body, until it returns True.
Watcher = Callable[[bytes], bool]


class CannotConnectError(Exception):
    def __init__(self, reason: OSError) -> None:
        self.reason = reason


class NotHttpError(Exception):
    """The server sent something other than an HTTP response, or a response over the size limit."""


class Response(NamedTuple):
    status: int
    body: bytes
    size: int
    """This counts its bytes on the wire."""
    arrived: float
    """When the last of the body came, by `time.perf_counter`."""
    packets: int
    """It came in this many packets. They are counted only where a nap was planned."""


class _Connection(asyncio.BufferedProtocol):
    """A connection carries one request at a time. The `on_` methods are the parser's callbacks."""

    def __init__(self, naps: Naps, buffer: memoryview) -> None:
        self.reusable = False
        self.idle_since = 0.0
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._response: asyncio.Future[Response] | None = None
        self._watcher: Watcher | None = None
        self._size = self._watched = self._mark = 0
        self._in_body = self._framed = self._napping = False
        self._naps, self._buffer = naps, buffer
        self._peeked: tuple[bytes, float | None] = (b"", None)
        self._arrived = 0.0
        self._packets_before: int | None = None
        self._lingering: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._socket = transport.get_extra_info("socket")
        if self._naps.possible:
            try:
                stamp_packets(self._socket)
                wake_after(self._socket, 1)
            except OSError:
                self._naps.possible = False

    def send(self, request: bytes, watcher: Watcher | None, mark: int) -> asyncio.Future[Response]:
        self._response = asyncio.get_running_loop().create_future()
        self._watcher, self._size, self._watched, self._mark = watcher, 0, 0, mark
        self.reusable = self._in_body = self._framed = False
        self._packets_before = packets_received(self._socket) if mark else None
        if self.transport.is_closing():
            self._fail(DroppedError())
        else:
            self.transport.write(request)
        return self._response

    def get_buffer(self, sizehint: int) -> memoryview:
        """The transport calls this just before it reads, which would lose the kernel's stamp."""
        if self._packets_before is not None and not self._watcher:
            self._peeked = read_stamped(self._socket, peek=True)
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        (peeked, age), self._peeked = self._peeked, (b"", None)
        self.data_received(
            bytes(self._buffer[:nbytes]), age if age and len(peeked) == nbytes else 0
        )

    def data_received(self, data: bytes, age: float = 0) -> None:
        if not self._lingering:
            self._arrived = max(time.perf_counter() - max(age, 0), self._arrived)
        self._size += len(data)
        if self._response is None or self._response.done() or self._size > MOST_BYTES:
            return self._fail(NotHttpError())
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._fail(DroppedError() if self._in_body else NotHttpError())
        if self._watcher:
            self._watch()
        if self._in_body and b"]" in data[-12:] and self._has_last_event():
            # Some servers hold a response open after its stream, and some never state its end.
            if not self._framed:
                self._finish()
            elif not self._lingering:
                self._lingering = asyncio.get_running_loop().call_later(
                    LINGER_SECONDS, self._finish
                )
        if self._mark and not self._watcher:
            self._nap()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._in_body = self._parser.get_status_code() >= 200

    def on_message_complete(self) -> None:
        if self._in_body:
            self.reusable = self._parser.should_keep_alive()
            self._finish()

    def connection_lost(self, exc: Exception | None) -> None:
        self._naps.discard(self._look)
        if self._in_body and (self._lingering or not self._framed):
            self._finish()
        self._fail(DroppedError())

    def _has_last_event(self) -> bool:
        return bool(_LAST_EVENT.search(b"\n" + b"".join(self._parts[-16:])[-32:]))

    def _nap(self) -> None:
        """Sleeps until the mark, or wakes for good once that or the response's end is reached."""
        if self.transport.is_closing():
            return
        if self._in_body and not self._lingering and self._size < self._mark:
            wake_after(self._socket, self._mark - self._size)
            self._naps.add(self._look)
            self._napping = True
            return
        if self._napping:
            wake_after(self._socket, 1)
            self._naps.discard(self._look)
        self._mark, self._napping = 0, False

    def _look(self) -> None:
        """Reads what came during the nap, in case the reply ended short of the mark."""
        if self.transport.is_closing():
            return
        data, age = read_stamped(self._socket)
        if not data:
            return self._naps.add(self._look)
        self.data_received(data, age or 0)
        if age is None and not self._in_body:
            # This kernel stamps no packets, so a nap could add to a latency.
            self._naps.possible = False

    def _watch(self) -> None:
        while self._watcher and self._watched < len(self._parts):
            if self._watcher(self._parts[self._watched]):
                self._watcher = None
            self._watched += 1

    def _finish(self) -> None:
        self._watch()
        body = b"".join(self._parts)
        self._parts.clear()
        self._in_body = False
        if self._lingering:
            self._lingering.cancel()
            self._lingering = None
        if self._response and not self._response.done():
            status, before = self._parser.get_status_code(), self._packets_before
            packets = 0 if before is None else packets_received(self._socket) - before
            self._response.set_result(Response(status, body, self._size, self._arrived, packets))

    def _fail(self, error: Exception) -> None:
        self.reusable = False
        self.transport.abort()
        if self._response and not self._response.done():
            self._response.set_exception(error)


class Connections:
    """This pool connects directly to one origin, since a proxy or redirect would be timed too."""

    def __init__(self, origin: URL, headers: dict[str, str]) -> None:
        self._origin = origin
        fields = {"Host": origin.host_port_subcomponent, "Accept-Encoding": "identity", **headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in fields.items()).encode()
        self._tls = ssl.create_default_context() if origin.scheme == "https" else None
        self._idle: list[_Connection] = []
        self._buffer = memoryview(bytearray(MOST_READ))
        # Under TLS, the socket's bytes are not the response's.
        self.naps = Naps(possible=self._tls is None)

    async def request(
        self,
        method: bytes,
        target: bytes,
        body: bytes = b"",
        watcher: Watcher | None = None,
        mark: int = 0,
    ) -> Response:
        """Once the watcher is satisfied, the connection naps until `mark` bytes have come.

        Cancelling hangs up, which tells the server to stop working on it.
        """
        loop = asyncio.get_running_loop()
        connection = self._reuse(loop.time()) or await self._connect(loop)
        form = b"%s %s HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s"
        try:
            return await connection.send(
                form % (method, target, self._headers, len(body), body), watcher, mark
            )
        finally:
            if connection.reusable:
                connection.idle_since = loop.time()
                self._idle.append(connection)
            else:
                connection.transport.abort()

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()
        # A transport closes its socket on the loop's next turn.
        await asyncio.sleep(0)

    def _reuse(self, now: float) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            fresh = now - connection.idle_since < KEEP_ALIVE_SECONDS
            if fresh and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(self, loop: asyncio.AbstractEventLoop) -> _Connection:
        host, port = cast(str, self._origin.raw_host), cast(int, self._origin.port)
        try:
            _, connection = await loop.create_connection(
                lambda: _Connection(self.naps, self._buffer), host, port, ssl=self._tls
            )
        except OSError as error:
            raise CannotConnectError(error) from None
        return connection
