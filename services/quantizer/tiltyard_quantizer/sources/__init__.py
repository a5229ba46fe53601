"""A source reads byte ranges of a model's files, and stores nothing."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Protocol


class ByteReader(Protocol):
    def fill(self, buffer: memoryview) -> None:
        """Fills the whole buffer with the next bytes of the range."""


class Ranges(Protocol):
    files: Collection[str]

    def open(self, file: str, start: int, stop: int) -> AbstractContextManager[ByteReader]: ...


class Source(Ranges, Protocol):
    """A source is one version of a model's files. Every call blocks, and is thread-safe."""

    name: str
    """Messages use this name. It holds no secret."""
    revision: str | None
    """This is the commit, if there is one."""
    version: str
    """The version changes whenever any file does."""
    remote: bool
    """Remote reads wait on a network, so more of them should run than there are cores."""

    def peek(self, file: str, limit: int) -> tuple[bytes, int]:
        """Returns up to `limit` bytes from the start of a file, and the file's whole size."""
