"""Where a model comes from. A source gives ranges of its files, and keeps none of them."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Protocol


class Reader(Protocol):
    def fill(self, buffer: memoryview) -> None:
        """Fill the whole buffer with the next bytes of the range."""


class Source(Protocol):
    """One state of one model's files. Every call blocks, and is safe from any thread."""

    name: str
    """What to call it in a message. It holds no secret."""
    revision: str | None
    """The commit, where there is one."""
    version: str
    """Differs whenever any file does."""
    files: Collection[str]
    remote: bool
    """Whether reads wait on a network, so that more of them should run than there are cores."""

    def peek(self, file: str, limit: int) -> tuple[bytes, int]:
        """Up to `limit` bytes from the start of a file, and the size of all of it."""

    def open(self, file: str, start: int, stop: int) -> AbstractContextManager[Reader]: ...
