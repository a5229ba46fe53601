"""Quantizing into a user's folder, which shows nothing until the artifact is complete."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_128

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.store import FolderStore
from tiltyard_quantizer.checkpoint import CONFIG
from tiltyard_quantizer.manifest import MANIFEST, Manifest, complete_manifest, fingerprint_of
from tiltyard_quantizer.pipeline import Run, quantize
from tiltyard_quantizer.plan import Plan
from tiltyard_quantizer.receipts import RECEIPTS

PARTIAL = ".tiltyard-partial"

_DRAFT = "artifact"
# What a file system or a file browser puts in a folder that its owner thinks empty.
_LITTER = (PARTIAL, "lost+found", ".DS_Store", "Thumbs.db")


def check_destination(folder: Path) -> None:
    """Refuse a folder that holds anything but an artifact, before the source is even opened."""
    with _explained(folder):
        held = _held(folder)
    if held and MANIFEST not in held and not (folder / PARTIAL / _DRAFT / MANIFEST).exists():
        raise _occupied(folder, f"other files, such as {held[0]}")


def quantize_into(plan: Plan, folder: Path, run: Run) -> Manifest:
    """Run again, it resumes what was cut off, and does nothing if all was done.

    It does not wait for the disk, so what it keeps of an earlier run is checked by checksum.
    """
    folder = Path(os.path.realpath(folder))
    with _explained(folder):
        # A folder that exists may be a mount point, or somebody's working directory.
        partial = (
            folder / PARTIAL if folder.exists() else folder.with_name(f".{folder.name}{PARTIAL}")
        )
        draft = partial / _DRAFT
        if (folder / MANIFEST).exists():
            return _already_there(plan, folder, run)
        with _locked(partial, folder):
            _take_back(folder, draft)
            _drop_damaged(draft)
            manifest = quantize(plan, FolderStore(partial, durable=False), _DRAFT, run)
            if partial.parent == folder:
                last = (CONFIG, MANIFEST)
                for name in (*(name for name in _held(draft) if name not in last), *last):
                    (draft / name).rename(folder / name)
                draft.rmdir()
            else:
                draft.rename(folder)
    return manifest


def _held(folder: Path) -> list[str]:
    with suppress(FileNotFoundError):
        return sorted(path.name for path in folder.iterdir() if path.name not in _LITTER)
    return []


def _already_there(plan: Plan, folder: Path, run: Run) -> Manifest:
    fingerprint = fingerprint_of(plan, run.calibration)
    manifest = complete_manifest(FolderStore(folder.parent), folder.name, fingerprint)
    if manifest is None:
        raise _occupied(folder, "an artifact of another model or profile, or part of one")
    for name, file in manifest["files"].items():
        if _checksum(folder / name) != file["xxh3_128"]:
            raise _occupied(folder, f"this artifact, but its {name} has changed")
    return manifest


def _take_back(folder: Path, draft: Path) -> None:
    """Undo a move into place that was cut off."""
    if held := _held(folder):
        with suppress(FileNotFoundError, ValueError):
            ours = {
                name.split("/")[0] for name in json.loads((draft / MANIFEST).read_bytes())["files"]
            }
            for name in ours.intersection(held):
                (folder / name).rename(draft / name)
    if held := _held(folder):
        raise _occupied(folder, f"other files, such as {held[0]}")


def _drop_damaged(draft: Path) -> None:
    for receipt in draft.glob(f"{RECEIPTS}/*/*.json"):
        with suppress(FileNotFoundError, ValueError):
            if _checksum(draft / receipt.stem) != json.loads(receipt.read_bytes())["xxh3_128"]:
                (draft / receipt.stem).unlink()


def _checksum(path: Path) -> str:
    checksum = xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum.update(block)
    return checksum.hexdigest()


@contextmanager
def _locked(partial: Path, folder: Path) -> Iterator[None]:
    created = [path for path in partial.parents if not path.exists()]
    partial.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(partial, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise BadInputError(
            f"Another process is writing {folder}.", "Wait for it, or choose another folder."
        ) from None
    except OSError:
        pass  # Some network file systems have no locks.
    try:
        yield
    finally:
        with suppress(OSError):
            for path in (partial, *created):
                path.rmdir()
        os.close(descriptor)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInputError(
            f"Cannot write to {folder}: {error.strerror}.",
            "Choose a new or empty folder that this user may write to.",
        ) from None


def _occupied(folder: Path, what: str) -> BadInputError:
    return BadInputError(
        f"{folder} is not empty: it holds {what}.",
        "Choose a new or empty folder, or empty this one.",
    )
