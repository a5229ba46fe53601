"""The store's interface. Every call blocks, and is safe from any thread."""

from pathlib import Path
from typing import NamedTuple, Protocol


class StoredFile(NamedTuple):
    key: str
    size: int


class Store(Protocol):
    """Files under `/`-separated keys. An artifact is the folder `<installation>/<name>`.

    A refusal (no permission, no space) is a PermanentError, and an outage a TransientError.
    """

    def read(self, key: str) -> bytes | None:
        """The whole of a small file, or None if there is none."""

    def write(self, key: str, data: bytes) -> None:
        """Put a small file in place, durably and all at once."""

    def files(self, folder: str) -> list[StoredFile]:
        """All that lies under a folder, at any depth, unfinished uploads included."""

    def folders(self, folder: str) -> list[str]:
        """The keys of the folders directly under a folder."""

    def delete(self, folder: str) -> None:
        """Delete a folder and all under it. Deleting what is not there is no error."""

    def local_path(self, folder: str) -> Path:
        """Where a process on this machine can open the folder's files."""
