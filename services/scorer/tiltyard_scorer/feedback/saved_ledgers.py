"""Saved ledgers are a cache in the store, which spares a scorer from reading all feedback again.

They may be deleted at any time, and ones that do not match the bus or this release are ignored.
"""

from functools import partial

import msgspec
import structlog

from tiltyard_chassis.bus import Partition
from tiltyard_chassis.errors import PermanentError, TiltyardError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.snapshots import checksum, has_records
from tiltyard_schemas import Topic
from tiltyard_scorer.feedback.ledgers import Ledgers

FEEDBACK = Partition(Topic.FEEDBACK, 0)

log = structlog.get_logger()


async def save_ledgers(context: Context, ledgers: Ledgers) -> bool:
    """Says whether the store took them."""
    body = msgspec.msgpack.encode(ledgers)
    try:
        await context.in_thread(partial(context.store.write, _key(context), checksum(body) + body))
    except TiltyardError as error:
        log.warning(f"The count of the feedback was not saved. {error}")
        return False
    return True


async def load_ledgers(context: Context) -> Ledgers:
    """Returns the saved ledgers if they are of use, and else empty ones.

    An outage of the store raises, since they may hold feedback that the topic no longer has.
    """
    settings = context.settings
    end = (await context.bus.end_offsets([Topic.FEEDBACK]))[FEEDBACK]
    if settings.snapshot_records and end:
        try:
            data = await context.in_thread(partial(context.store.read, _key(context)))
        except PermanentError as error:
            log.warning(f"The saved count of the feedback was not read. {error}")
            data = None
        saved = _decoded(data or b"")
        fits = saved and saved.offset <= end
        if saved and saved.last and fits and await has_records(context.bus, {FEEDBACK: saved.last}):
            saved.max_users = settings.feedback_max_users
            for ledger in saved.by_split.values():
                ledger.max_users = saved.max_users
            return saved
        if data:
            log.info("The saved count of the feedback is of another release or bus. Recounting.")
    return Ledgers(settings.feedback_max_users)


def _decoded(data: bytes) -> Ledgers | None:
    body = memoryview(data)[8:]
    try:
        return msgspec.msgpack.decode(body, type=Ledgers) if data[:8] == checksum(body) else None
    except msgspec.DecodeError:
        return None


def _key(context: Context) -> str:
    return f"snapshots/{context.installation}/feedback"
