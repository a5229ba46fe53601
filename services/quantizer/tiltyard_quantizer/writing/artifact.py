"""This module turns a plan into an artifact: it reuses an identical one, or writes the shards.

Each thread streams one shard from the source to the store. While some wait to read, others compute
or wait to write, so the whole takes about as long as its slowest part.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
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
from tiltyard_chassis.store.integrity import MANIFEST
from tiltyard_quantizer.backends import Backend
from tiltyard_quantizer.backends.checked import CheckedBackend
from tiltyard_quantizer.calibration import Calibration
from tiltyard_quantizer.calibration.memory import importing_torch
from tiltyard_quantizer.manifest import (
    Manifest,
    complete_manifest,
    fingerprint_of,
    intact_manifest,
    make_manifest,
    refreshed,
    write_manifest,
)
from tiltyard_quantizer.planning.plan import Plan, Shard
from tiltyard_quantizer.sources import Ranges
from tiltyard_quantizer.threads import in_threads, usable_cores
from tiltyard_quantizer.writing.receipts import Receipt, Receipts
from tiltyard_quantizer.writing.shards import write_shard

# A large machine runs out of memory bandwidth before it runs out of cores.
MAX_THREADS = 16
# This many threads keep a network or a disk busy, however few the cores.
IO_THREADS = 8


@dataclass(frozen=True)
class RunOptions:
    """These options say how to run a plan. The callbacks may be called from any thread."""

    device: str = "cpu"
    threads: int | None = None
    durable: bool = False
    """This is true if writes to the store wait for a disk or a network."""
    calibration: Calibration | None = None
    identical_artifacts: Sequence[str] = ()
    """These folders may already hold the same artifact."""
    began: float = field(default_factory=perf_counter)
    """Create the options before inspecting the source, and the total includes that time."""
    stop: threading.Event = field(default_factory=threading.Event)
    on_progress: Callable[[int, int], None] = lambda done, total: None
    on_shard: Callable[[str], None] = lambda file: None
    on_warning: Callable[[str], None] = lambda warning: None
    """This hears what is wrong with the run, and not with the artifact."""


def quantize(plan: Plan, store: Store, folder: str, options: RunOptions) -> Manifest:
    """Writes the plan's artifact to `folder`.

    A stop, a kill or a TransientError leaves finished shards for the next call to keep. Any other
    error leaves nothing. Whatever is kept or reused must match its checksum.
    """
    fingerprint = fingerprint_of(plan, options.calibration)
    receipts = Receipts(store, folder, fingerprint)
    inspected = perf_counter()
    manifest = intact_manifest(store, folder, fingerprint)
    if manifest is None:
        try:
            planned = [MANIFEST, *plan.small_files, *(shard.file for shard in plan.shards)]
            finished = receipts.recover(planned)
            reused = _reuse(store, folder, fingerprint, options)
            manifest = reused or _write_files(plan, store, folder, options, receipts, finished)
            manifest["seconds"]["inspect"] = round(inspected - options.began, 3)
            manifest["seconds"]["total"] = round(perf_counter() - options.began, 3)
            write_manifest(store, folder, manifest)
            if not complete_manifest(store, folder, fingerprint):
                raise TransientError("Files were deleted during quantization.", "Try again.")
        except (StoppedError, TransientError):
            raise
        except Exception:
            # This worker may have lost its job without knowing: keep what its successor finished.
            with suppress(TiltyardError):
                if not complete_manifest(store, folder, fingerprint):
                    store.delete(folder)
            raise
    receipts.discard()
    return refreshed(manifest, plan)


def _reuse(store: Store, folder: str, fingerprint: str, options: RunOptions) -> Manifest | None:
    for original in options.identical_artifacts:
        if manifest := intact_manifest(store, original, fingerprint):
            # The original may be deleted meanwhile, which each S3 server reports differently.
            with suppress(FileNotFoundError, PermanentError):
                for name in manifest["files"]:
                    store.copy(f"{original}/{name}", f"{folder}/{name}")
                return {**manifest, "reused_from": original, "resumed_shards": 0, "seconds": {}}
    return None


def _write_files(
    plan: Plan,
    store: Store,
    folder: str,
    options: RunOptions,
    receipts: Receipts,
    finished: dict[str, Receipt],
) -> Manifest:
    source, resumed = plan.checkpoint.source, len(finished)
    pending = [shard for shard in plan.shards if shard.file not in finished]
    _check_free_space(store, plan.size - sum(receipt["size"] for receipt in finished.values()))
    total, failed, lock = plan.checkpoint.weight_bytes, threading.Event(), threading.Lock()
    done = total - sum(shard.source_bytes for shard in pending)

    def advance(count: int) -> None:
        nonlocal done
        if failed.is_set() or options.stop.is_set():
            raise StoppedError
        with lock:
            done += count
            options.on_progress(done, total)

    backend: Backend | None = None
    ranges: Ranges = source
    closing_backend = ExitStack()
    min_threads = IO_THREADS if source.remote or options.durable else 1
    threads = options.threads or min(max(usable_cores(), min_threads), MAX_THREADS)
    if options.calibration and plan.selection.scheme:
        with importing_torch():
            from tiltyard_quantizer.calibration.backend import CalibratedBackend
        from tiltyard_quantizer.calibration.finished_shards import FinishedShards

        stored = FinishedShards(store, folder, [s for s in plan.shards if s.file in finished])
        backend = ranges = CalibratedBackend(
            plan, plan.selection.scheme, options.calibration, options.device, stored, advance
        )
        threads = 1
        closing_backend.callback(backend.close)
    else:
        # The largest go first, so that no thread is left with one at the end.
        pending.sort(key=lambda shard: -shard.source_bytes)
        if options.device != "cpu":
            from tiltyard_quantizer.backends.gpu.backend import GpuBackend

            backend = CheckedBackend(GpuBackend(options.device), options.device, options.on_warning)

    unread = max(total - done, 1)

    def upload_shard(shard: Shard) -> None:
        # A shard that is more than one thread's share would otherwise finish long after the rest.
        connections = round(threads * shard.source_bytes / unread) if source.remote else 1
        with store.upload(f"{folder}/{shard.file}", shard.size) as upload:
            receipt = write_shard(
                shard, plan.selection.scheme, ranges, upload, backend, advance, connections
            )
            closing = perf_counter()
        receipt["seconds"]["write"] += perf_counter() - closing
        receipts.add(shard.file, receipt)
        finished[shard.file] = receipt
        options.on_shard(shard.file)

    with closing_backend:
        in_threads(upload_shard, pending, threads, failed)
    for name, data in plan.small_files.items():
        store.write(f"{folder}/{name}", data)
    device = backend.device if isinstance(backend, CheckedBackend) else options.device
    manifest = make_manifest(plan, finished, options.calibration, device, threads)
    return {**manifest, "resumed_shards": resumed}


def _check_free_space(store: Store, needed: int) -> None:
    if (free := store.free_bytes()) is not None and free < needed:
        raise BadInputError(
            f"The disk is too full: the artifact needs {needed / 1e6:,.1f} MB of space, "
            f"and {free / 1e6:,.1f} MB is free.",
            "Free some disk space, or use another disk, and try again.",
        )
