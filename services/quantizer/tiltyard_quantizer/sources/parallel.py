"""This module reads one long range in order over several connections.

A tensor cannot be split between shards, and a small model's embedding may be most of its bytes.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING

from tiltyard_quantizer.sources import ByteReader, Ranges

if TYPE_CHECKING:
    from concurrent.futures import Future

PART_BYTES = 2**23


@contextmanager
def open_in_parallel(
    source: Ranges, file: str, start: int, stop: int, connections: int
) -> Iterator[ByteReader]:
    """Opens a range. It holds a part in memory for each connection, and one more."""
    # A file that is not listed is computed as it is read, so each part would start it again.
    if connections < 2 or stop - start <= PART_BYTES or file not in source.files:
        with source.open(file, start, stop) as reader:
            yield reader
        return
    from concurrent.futures import ThreadPoolExecutor

    def read(first: int) -> memoryview:
        part = memoryview(bytearray(min(PART_BYTES, stop - first)))
        with source.open(file, first, first + len(part)) as reader:
            reader.fill(part)
        return part

    with ThreadPoolExecutor(connections) as pool:
        parts = (pool.submit(read, first) for first in range(start, stop, PART_BYTES))
        yield _PartReader(parts, connections)


class _PartReader:
    def __init__(self, parts: Iterator["Future[memoryview]"], ahead: int) -> None:
        self._parts = parts
        self._started = deque(islice(parts, ahead))
        self._unread = memoryview(b"")

    def fill(self, buffer: memoryview) -> None:
        while buffer:
            if not self._unread:
                self._unread = self._started.popleft().result()
                self._started.extend(islice(self._parts, 1))
            count = min(len(buffer), len(self._unread))
            buffer[:count] = self._unread[:count]
            buffer, self._unread = buffer[count:], self._unread[count:]
