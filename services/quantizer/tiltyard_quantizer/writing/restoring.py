"""This module makes a damaged artifact again, in its own folder and with the same weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tiltyard_chassis.errors import PermanentError, TiltyardError
from tiltyard_chassis.store import Store
from tiltyard_chassis.store.integrity import damage_to, listed_files
from tiltyard_quantizer.manifest import Manifest, intact_manifest, write_manifest
from tiltyard_quantizer.planning.plan import Plan

DRAFT = ".repair"


class Restored(NamedTuple):
    files: list[str]
    """These files were replaced."""
    manifest: Manifest


def restore(
    store: Store,
    folder: str,
    fingerprint: str,
    identical_artifacts: Iterable[str],
    write: Callable[[str], Manifest],
) -> Restored:
    """Replaces the damaged files, each atomically.

    They come from an intact identical artifact if there is one, and else from `write`, which makes
    the artifact in the folder that it is given. If that no longer gives the same artifact, nothing
    is changed.
    """
    for original in identical_artifacts:
        if manifest := intact_manifest(store, original, fingerprint):
            # The original may be torn down meanwhile.
            with suppress(FileNotFoundError):
                return _replace_files(store, original, folder, manifest)
    # The draft is inside the artifact's folder, so a teardown deletes it too.
    draft = f"{folder}/{DRAFT}"
    try:
        manifest = write(draft)
        # A folder's fingerprint changes when its files are merely touched or copied.
        same = manifest["fingerprint"] == fingerprint
        listed = listed_files(store, folder)
        if not same and manifest["files"] != listed:
            raise source_changed_error(manifest["source"])
        if manifest["calibration"] and listed and manifest["files"] != listed:
            raise PermanentError(
                f"This machine calibrates {manifest['source']} to other weights than {folder} had.",
                "Repair it on the kind of machine that quantized it, restore it from a backup, or "
                "submit the model again under a new id.",
            )
        return _replace_files(store, draft, folder, {**manifest, "fingerprint": fingerprint})
    finally:
        with suppress(TiltyardError):
            store.delete(draft)


def with_earlier_roundings(plan: Plan) -> Iterator[Plan]:
    """Yields the plan, and then each that rounds as an earlier release did."""
    yield plan
    if plan.profile in ("fp8", "w4a16") and (scheme := plan.selection.scheme):
        earlier = plan.selection._replace(scheme=scheme._replace(absmax_scales=True))
        yield plan._replace(selection=earlier)


def source_changed_error(name: str) -> PermanentError:
    return PermanentError(
        f"{name} has changed since it was quantized, or its base or the calibration has, so it "
        "would give another model.",
        "Put the original back, restore the artifact from a backup, or submit the model again "
        "under a new id.",
    )


def _replace_files(store: Store, original: str, folder: str, manifest: Manifest) -> Restored:
    damaged = list(damage_to(store, folder, manifest["files"]))
    for name in damaged:
        store.copy(f"{original}/{name}", f"{folder}/{name}")
    write_manifest(store, folder, manifest)
    return Restored(damaged, manifest)
