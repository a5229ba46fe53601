"""This module checks an artifact's files against the sizes and checksums in its manifest."""

import errno
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, TypedDict

import msgspec
from xxhash import xxh3_128, xxh3_128_hexdigest

from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_chassis.store import Store, checked_key

if TYPE_CHECKING:  # Importing the schemas would double the start-up of `tiltyard quantize`.
    from tiltyard_schemas.events.quantize import Artifact

MANIFEST = "tiltyard-manifest.json"
MOST_FILES_NAMED = 3

_MISSING, _CHANGED, _UNREADABLE = "is missing", "does not match its checksum", "cannot be read"
_IN_EVERY_ARTIFACT = ("config.json", "tokenizer.json")

Damage = dict[str, str]
"""This says what is wrong with each damaged file, by the file's name."""


class FileEntry(TypedDict):
    size: int
    xxh3_128: str


class _Listing(msgspec.Struct):
    files: dict[str, FileEntry]


class DamagedArtifactError(PermanentError):
    """A submission's artifact is not as the quantizer wrote it."""

    def __init__(self, submission_id: str, folder: str, damage: Damage) -> None:
        remedy = f"Run `tiltyard repair {submission_id}`, which makes it again."
        self.advice = (
            "" if damage else "First check that all services have the same TILTYARD_STORE."
        )
        if damage:
            named = [f"{name} {what}" for name, what in list(damage.items())[:MOST_FILES_NAMED]]
            more = f", and {len(damage) - len(named)} more" if len(damage) > len(named) else ""
            cause = f"is damaged: {', '.join(named)}{more}"
        else:
            cause = f"is missing: the store has nothing at {folder}"
        super().__init__(
            f"The artifact of {submission_id} {cause}.", f"{remedy} {self.advice}".strip()
        )


def listed_files(store: Store, folder: str) -> dict[str, FileEntry] | None:
    """Returns the files that the manifest lists, or None if it is missing or unreadable."""
    with suppress(msgspec.DecodeError, ValueError):
        data = store.read(f"{folder}/{MANIFEST}") or b""
        files = msgspec.json.decode(data, type=_Listing).files
        return {checked_key(name): entry for name, entry in files.items()} or None
    return None


def damage_to(store: Store, folder: str, files: Mapping[str, FileEntry]) -> Damage:
    """Reads each file whole, in flat memory."""
    found = {name: _damage(store, f"{folder}/{name}", entry) for name, entry in files.items()}
    return {name: what for name, what in found.items() if what}


def _damage(store: Store, key: str, entry: FileEntry) -> str | None:
    digest, size = xxh3_128(), 0
    try:
        for block in store.blocks(key):
            digest.update(block)
            size += len(block)
    except FileNotFoundError:
        return _MISSING
    except TransientError as error:
        if getattr(error.__cause__, "errno", None) != errno.EIO:
            raise
        return _UNREADABLE
    if size != entry["size"]:
        return f"has {size:,} bytes instead of {entry['size']:,}"
    return None if digest.hexdigest() == entry["xxh3_128"] else _CHANGED


def verify(store: Store, submission_id: str, folder: str, *, weights: bool = True) -> None:
    """Raises DamagedArtifactError unless every file is as the manifest lists it.

    Without `weights`, only the small files are read.
    """
    files = listed_files(store, folder)
    if files is None:
        raise _without_manifest(store, submission_id, folder)
    chosen = {n: e for n, e in files.items() if weights or not n.endswith(".safetensors")}
    if damage := damage_to(store, folder, chosen):
        raise DamagedArtifactError(submission_id, folder, damage)


def verifying_reader(
    store: Store, submission_id: str, artifact: "Artifact"
) -> Callable[[str], bytes | None]:
    """Returns a function that reads one of an artifact's small files, and verifies it."""
    folder = artifact.folder
    files = listed_files(store, folder)
    from_base = artifact.base and verifying_reader(store, submission_id, artifact.base)

    def read(name: str) -> bytes | None:
        if from_base and name in artifact.base_files:
            return from_base(name)
        data = store.read(f"{folder}/{name}")
        if files is None:
            if data is None and name in _IN_EVERY_ARTIFACT:
                raise _without_manifest(store, submission_id, folder)
        elif name in files and (
            data is None or xxh3_128_hexdigest(data) != files[name]["xxh3_128"]
        ):
            what = _MISSING if data is None else _CHANGED
            raise DamagedArtifactError(submission_id, folder, {name: what})
        return data

    return read


def _without_manifest(store: Store, submission_id: str, folder: str) -> DamagedArtifactError:
    keys = {key for key, _ in store.files(folder)}
    what = _UNREADABLE if f"{folder}/{MANIFEST}" in keys else _MISSING
    return DamagedArtifactError(submission_id, folder, {MANIFEST: what} if keys else {})
