"""From a plan to a complete artifact: reuse one, or resume and stream its shards side by side.

Each thread carries one shard from the source to the store. While some wait to read, others
compute or wait to write, so the whole takes about as long as its slowest part.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter

from tiltyard_chassis.errors import (
    BadInputError,
    PermanentError,
    StoppedError,
    TiltyardError,
    TransientError,
)
from tiltyard_chassis.store import Store
from tiltyard_quantizer.calibration import Calibration
from tiltyard_quantizer.lanes import Lane
from tiltyard_quantizer.manifest import (
    MANIFEST,
    Manifest,
    complete_manifest,
    describe,
    fingerprint_of,
    write_manifest,
)
from tiltyard_quantizer.plan import Plan, Shard
from tiltyard_quantizer.receipts import Receipts
from tiltyard_quantizer.shards import Receipt, write_shard
from tiltyard_quantizer.threads import in_threads, usable_cores

# Memory's bandwidth is used up before a large machine's cores are.
MOST_THREADS = 16
# Enough to keep a network or a disk busy, however few the cores.
WAITING_THREADS = 8


@dataclass(frozen=True)
class Run:
    """How to run a plan. The callbacks are called from any thread."""

    device: str = "cpu"
    threads: int | None = None
    durable: bool = False
    """Whether writes to the store wait, for a disk or a network."""
    calibration: Calibration | None = None
    twins: Sequence[str] = ()
    """Folders that may hold the same artifact already."""
    began: float = field(default_factory=perf_counter)
    """Made before the source is inspected, a run counts that time too."""
    stop: threading.Event = field(default_factory=threading.Event)
    on_progress: Callable[[int, int], None] = lambda done, total: None
    on_shard: Callable[[str], None] = lambda file: None


def quantize(plan: Plan, store: Store, folder: str, run: Run) -> Manifest:
    """Make `folder` the plan's artifact.

    A stop, a kill or a TransientError leaves finished shards for the next call to keep. Any other
    error leaves nothing.
    """
    fingerprint = fingerprint_of(plan, run.calibration)
    receipts = Receipts(store, folder, fingerprint)
    inspected = perf_counter()
    manifest = complete_manifest(store, folder, fingerprint)
    if manifest is None:
        try:
            finished = receipts.recover(
                [MANIFEST, *plan.small_files, *(s.file for s in plan.shards)]
            )
            manifest = _reuse(store, folder, fingerprint, run.twins) or _make(
                plan, store, folder, run, receipts, finished
            )
            manifest["seconds"]["inspect"] = round(inspected - run.began, 3)
            manifest["seconds"]["total"] = round(perf_counter() - run.began, 3)
            write_manifest(store, folder, manifest)
            if not complete_manifest(store, folder, fingerprint):
                raise TransientError("Files were deleted as the artifact was made.", "Try again.")
        except (StoppedError, TransientError):
            raise
        except Exception:
            # A worker that has lost its job unawares must not delete what its successor finished.
            with suppress(TiltyardError):
                if not complete_manifest(store, folder, fingerprint):
                    store.delete(folder)
            raise
    receipts.discard()
    return manifest


def _reuse(store: Store, folder: str, fingerprint: str, twins: Sequence[str]) -> Manifest | None:
    for twin in twins:
        if manifest := complete_manifest(store, twin, fingerprint):
            # The twin may be torn down meanwhile, which each S3 server reports in its own way.
            with suppress(FileNotFoundError, PermanentError):
                for name in manifest["files"]:
                    store.copy(f"{twin}/{name}", f"{folder}/{name}")
                return {**manifest, "reused_from": twin, "resumed_shards": 0, "seconds": {}}
    return None


def _make(
    plan: Plan,
    store: Store,
    folder: str,
    run: Run,
    receipts: Receipts,
    finished: dict[str, Receipt],
) -> Manifest:
    source, resumed = plan.checkpoint.source, len(finished)
    waiting = [shard for shard in plan.shards if shard.file not in finished]
    _check_room(store, plan.size - sum(receipt["size"] for receipt in finished.values()))
    total, failed, lock = plan.checkpoint.weight_bytes, threading.Event(), threading.Lock()
    done = total - sum(shard.source_bytes for shard in waiting)

    def advance(count: int) -> None:
        nonlocal done
        if failed.is_set() or run.stop.is_set():
            raise StoppedError
        with lock:
            done += count
            run.on_progress(done, total)

    lane: Lane | None = None
    threads = run.threads or _threads_for(waits=source.remote or run.durable)
    if run.calibration and plan.selection.scheme:
        from tiltyard_quantizer.calibration.lane import CalibratedLane
        from tiltyard_quantizer.calibration.stored import StoredWeights

        stored = StoredWeights(store, folder, [s for s in plan.shards if s.file in finished])
        lane, threads = CalibratedLane(plan, run.calibration, run.device, stored, advance), 1
    else:
        # The largest go first, so that no thread is left with one at the end.
        waiting.sort(key=lambda shard: -shard.source_bytes)
        if run.device != "cpu":
            from tiltyard_quantizer.gpu.lane import GpuLane

            lane = GpuLane(run.device)

    def carry(shard: Shard) -> None:
        with store.upload(f"{folder}/{shard.file}", shard.size) as upload:
            receipt = write_shard(shard, plan.selection.scheme, source, upload, lane, advance)
            closing = perf_counter()
        receipt["seconds"]["write"] += perf_counter() - closing
        receipts.add(shard.file, receipt)
        finished[shard.file] = receipt
        run.on_shard(shard.file)

    in_threads(carry, waiting, threads, failed)
    for name, data in plan.small_files.items():
        store.write(f"{folder}/{name}", data)
    manifest = describe(plan, finished, run.calibration, run.device, threads)
    return {**manifest, "resumed_shards": resumed}


def _threads_for(*, waits: bool) -> int:
    return min(max(usable_cores(), WAITING_THREADS if waits else 1), MOST_THREADS)


def _check_room(store: Store, needed: int) -> None:
    if (free := store.free_bytes()) is not None and free < needed:
        raise BadInputError(
            f"The disk is too full: the artifact needs {needed / 1e6:,.1f} MB of space, "
            f"and {free / 1e6:,.1f} MB is free.",
            "Free some disk space, or use another disk, and try again.",
        )
