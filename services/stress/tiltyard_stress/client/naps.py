"""A connection naps through the middle of a stream, since waking for each token is what costs.

Between the first token and the last few, the socket's low-water mark (`SO_RCVLOWAT`) has the kernel
gather chunks without waking the client. The mark comes from the sizes of earlier replies. A reply
that ends short of it is found by a sweep. Either way its end is the kernel's stamp on its last
packet, so a wrong guess never changes a latency.
"""

import asyncio
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

SWEEP_SECONDS = 0.1
AWAKE_SHARE, AWAKE_TOKENS = 0.03, 2
"""The client is awake for this much of a stream's end."""
AWAKE_SECONDS = 0.25
"""A napping socket delays its ACKs by up to 200 ms, which holds back a server that leaves Nagle's
algorithm on. So it wakes this long before the end, unless tokens come in separate packets."""
SHORTEST_SECONDS = 0.02
REMEMBERED = 64
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
_PACKETS_IN = struct.Struct("152xI")
"""This finds `tcpi_data_segs_in` in Linux's `tcp_info`."""
MOST_READ = 2**16


class Naps:
    """This plans the naps of one pool's connections, and sweeps those that are napping."""

    def __init__(self, *, possible: bool) -> None:
        self.possible = possible and sys.platform == "linux"
        self._bytes_per_token = deque[float](maxlen=REMEMBERED)
        self._seconds_per_token = deque[float](maxlen=REMEMBERED)
        self._held_back = deque[bool](maxlen=REMEMBERED)
        self._napping: set[Callable[[], None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    def learn(self, tokens: int, size: int, seconds: float, mark: int, packets: int) -> None:
        """Notes a good reply: its bytes on the wire, its seconds after the first token, the mark
        that it was given, and the packets that it came in."""
        if mark:
            self._held_back.append(1 - packets / tokens > mark / size / 2)
        self._bytes_per_token.append(size / tokens)
        self._seconds_per_token.append(seconds / tokens)

    def mark(self, tokens: int) -> int:
        """Returns how many bytes of a reply of this length can be slept through."""
        seconds = min(self._seconds_per_token, default=0) * tokens
        if not self.possible or seconds < SHORTEST_SECONDS:
            return 0
        awake = max(AWAKE_SHARE, AWAKE_TOKENS / tokens)
        if not self._held_back:
            awake = max(awake, 0.5)
        elif sum(self._held_back) > len(self._held_back) / 4:
            awake = max(awake, AWAKE_SECONDS / seconds)
        return max(int(min(self._bytes_per_token) * tokens * (1 - awake)), 0)

    def add(self, look: Callable[[], None]) -> None:
        self._napping.add(look)
        self._timer = self._timer or asyncio.get_running_loop().call_later(
            SWEEP_SECONDS, self._sweep
        )

    def discard(self, look: Callable[[], None]) -> None:
        self._napping.discard(look)

    def _sweep(self) -> None:
        self._timer = None
        napping, self._napping = self._napping, set()
        for look in napping:
            look()


def stamp_packets(connected: socket.socket) -> None:
    connected.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)


def wake_after(connected: socket.socket, size: int) -> None:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(size, MOST_READ))


def packets_received(connected: socket.socket) -> int:
    """Counts the connection's packets of data so far, or returns 0 if the kernel does not."""
    with suppress(OSError, struct.error):
        info = connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _PACKETS_IN.size)
        return int(_PACKETS_IN.unpack(info)[0])
    return 0


def read_stamped(connected: socket.socket, *, peek: bool = False) -> tuple[bytes, float | None]:
    """Returns the bytes that are waiting, and how many seconds ago the last of them came.

    The end of the connection, or its failure, is left for the transport to find.
    """
    # The event loop's view of a socket has no `recvmsg`.
    plain = socket.socket(connected.family, socket.SOCK_STREAM, 0, connected.fileno())
    data, notes = b"", list[tuple[int, int, bytes]]()
    flags = socket.MSG_DONTWAIT | (socket.MSG_PEEK if peek else 0)
    with suppress(OSError):
        data, notes, _, _ = plain.recvmsg(MOST_READ, 64, flags)
    plain.detach()
    for _, kind, note in notes:
        if kind == _SO_TIMESTAMPNS and len(note) == _TIMESPEC.size:
            seconds, nanoseconds = _TIMESPEC.unpack(note)
            return data, (time.time_ns() - seconds * 10**9 - nanoseconds) / 1e9
    return data, None
