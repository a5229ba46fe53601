"""This module quantizes into a user's folder, where nothing appears until all is complete."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.store.folder import FolderStore
from tiltyard_chassis.store.integrity import MANIFEST, damage_to
from tiltyard_quantizer.inspection.checkpoint import CONFIG
from tiltyard_quantizer.manifest import Manifest, complete_manifest, fingerprint_of
from tiltyard_quantizer.planning.plan import Plan
from tiltyard_quantizer.writing.artifact import RunOptions, quantize
from tiltyard_quantizer.writing.restoring import with_earlier_roundings

PARTIAL = ".tiltyard-partial"

_DRAFT = "artifact"
# A folder that holds only these counts as empty. File systems and file browsers add them.
_IGNORED_FILES = (PARTIAL, "lost+found", ".DS_Store", "Thumbs.db")


def check_destination(folder: Path) -> None:
    """Rejects a folder that holds anything but an artifact, before the source is opened."""
    with _translate_errors(folder):
        entries = _entries(folder)
    if entries and MANIFEST not in entries and not (folder / PARTIAL / _DRAFT / MANIFEST).exists():
        raise _not_empty_error(folder, f"other files, such as {entries[0]}")


def quantize_into(plan: Plan, folder: Path, options: RunOptions) -> Manifest:
    """Writes the artifact to `folder`. A second call resumes, or does nothing if it is complete."""
    folder = Path(os.path.realpath(folder))
    with _translate_errors(folder):
        # A folder that exists may be a mount point, or somebody's working directory.
        partial = (
            folder / PARTIAL if folder.exists() else folder.with_name(f".{folder.name}{PARTIAL}")
        )
        draft = partial / _DRAFT
        if (folder / MANIFEST).exists():
            return _verify_existing(plan, folder, options)
        with _locked(partial, folder):
            _undo_partial_move(folder, draft)
            manifest = quantize(plan, FolderStore(partial, durable=False), _DRAFT, options)
            if partial.parent == folder:
                last = (CONFIG, MANIFEST)
                for name in (*(name for name in _entries(draft) if name not in last), *last):
                    (draft / name).rename(folder / name)
                draft.rmdir()
            else:
                draft.rename(folder)
    return manifest


def _entries(folder: Path) -> list[str]:
    with suppress(FileNotFoundError):
        return sorted(path.name for path in folder.iterdir() if path.name not in _IGNORED_FILES)
    return []


def _verify_existing(plan: Plan, folder: Path, options: RunOptions) -> Manifest:
    fingerprint = fingerprint_of(plan, options.calibration)
    store = FolderStore(folder.parent)
    manifest = complete_manifest(store, folder.name, fingerprint)
    if manifest is None:
        for earlier in with_earlier_roundings(plan):
            found = complete_manifest(
                store, folder.name, fingerprint_of(earlier, options.calibration)
            )
            if found:
                options.on_warning(
                    f"An earlier release wrote {folder}, which is kept. Quantize into a new "
                    "folder to get this release's better scales."
                )
                return _verify_existing(earlier, folder, options)
        raise _not_empty_error(folder, "an artifact of another model or profile, or part of one")
    if damage := damage_to(store, folder.name, manifest["files"]):
        raise _not_empty_error(folder, f"this artifact, but its {next(iter(damage))} has changed")
    return manifest


def _undo_partial_move(folder: Path, draft: Path) -> None:
    """Moves files back to the draft, after an interrupted move into the destination."""
    with suppress(FileNotFoundError, ValueError):
        files = json.loads((draft / MANIFEST).read_bytes())["files"]
        for name in {file.split("/")[0] for file in files}.intersection(_entries(folder)):
            (folder / name).rename(draft / name)
    if entries := _entries(folder):
        raise _not_empty_error(folder, f"other files, such as {entries[0]}")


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
def _translate_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInputError(
            f"Cannot write to {folder}: {error.strerror}.",
            "Choose a new or empty folder that this user may write to.",
        ) from None


def _not_empty_error(folder: Path, what: str) -> BadInputError:
    return BadInputError(
        f"{folder} is not empty: it holds {what}.",
        "Choose a new or empty folder, or empty this one.",
    )
