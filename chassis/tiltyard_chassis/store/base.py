"""The store's interface. Every call blocks, and is safe from any thread."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol


class StoredFile(NamedTuple):
    key: str
    size: int


class Upload(Protocol):
    """One file on its way in, written from start to end by one thread."""

    def write(self, data: bytes | memoryview) -> None:
        """Append. The caller may reuse the buffer as soon as this returns."""


class Store(Protocol):
    """Files under `/`-separated keys. An artifact is the folder `<installation>/<name>`.

    A refusal (no permission, no space) is a PermanentError, and an outage a TransientError.
    """

    def read(self, key: str) -> bytes | None:
        """The whole of a small file, or None if there is none."""

    def write(self, key: str, data: bytes) -> None:
        """Put a small file in place, durably and all at once."""

    def upload(self, key: str, size: int) -> AbstractContextManager[Upload]:
        """Stream in a file of exactly `size` bytes, which lets a store choose its part size.

        The key shows nothing new until the block ends, and then the whole file, durably. If the
        block raises, nothing is left. If the process dies, an unfinished upload is left.
        """

    def abort_uploads(self, folder: str) -> None:
        """Drop the unfinished uploads under a folder, and keep its finished files."""

    def copy(self, source: str, key: str) -> None:
        """Give a file a second key, all at once and without fetching it. Each outlives the other.

        Raises FileNotFoundError if the source is not there.
        """

    def files(self, folder: str) -> list[StoredFile]:
        """All that lies under a folder, at any depth, unfinished uploads included."""

    def folders(self, folder: str) -> list[str]:
        """The keys of the folders directly under a folder."""

    def delete(self, folder: str) -> None:
        """Delete a folder and all under it. Deleting what is not there is no error."""

    def free_bytes(self) -> int | None:
        """How much more fits, or None where there is no limit to know of."""

    def local_path(self, folder: str) -> Path:
        """Where a process on this machine can open the folder's files."""
