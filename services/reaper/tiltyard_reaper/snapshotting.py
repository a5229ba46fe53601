"""Keeping the snapshot in the store up to date."""

import asyncio
from contextlib import aclosing
from functools import partial

import structlog

from tiltyard_chassis.context import Context
from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.follower import scan
from tiltyard_chassis.snapshots import COVERED, Snapshot, key_of, open_snapshot

LOOK_SECONDS = 30
_AT_ONCE = 500
"""Between two turns of the event loop."""

log = structlog.get_logger()


async def keep_snapshot(context: Context) -> None:
    covered = sum(context.view.snapshot.ends.values())
    while every := context.settings.snapshot_records:
        try:
            if sum((await context.bus.end_offsets(COVERED)).values()) - covered >= every:
                covered = sum((await _renew(context)).ends.values())
        except TiltyardError as error:
            log.warning(f"The snapshot was not renewed. {error}")
        await context.clock.sleep(LOOK_SECONDS)


async def _renew(context: Context) -> Snapshot:
    """Any snapshot is right for its own offsets, so two reapers that overlap do no harm."""
    bus, store, key = context.bus, context.store, key_of(context.installation)
    snapshot = await open_snapshot(bus, await context.in_thread(partial(store.read, key)))
    ends, changed = await bus.end_offsets(COVERED), set()
    async with aclosing(scan(bus, dict.fromkeys(ends, 0) | snapshot.ends, ends)) as batches:
        async for batch in batches:
            for start in range(0, len(batch), _AT_ONCE):
                changed |= snapshot.take(bus, batch[start : start + _AT_ONCE])
                await asyncio.sleep(0)
    for subject in sorted(changed):
        snapshot.summarize(subject)
        await asyncio.sleep(0)
    snapshot.ends = ends
    await context.in_thread(partial(store.write, key, snapshot.encode()))
    return snapshot
