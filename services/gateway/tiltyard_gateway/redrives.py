"""This module finds out what became of the dead letters that were redriven."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Literal, NamedTuple

from tiltyard_chassis.bus import Partition
from tiltyard_chassis.bus.consumer_groups import FEEDBACK_GROUP, RATINGS_GROUP
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.dead_letter_index import Redrive
from tiltyard_chassis.state.follower import event_at_home, scan
from tiltyard_schemas.topics import TRAITS, Topic

_GROUPS = {Topic.BATTLES: RATINGS_GROUP, Topic.FEEDBACK: FEEDBACK_GROUP}


class RedriveOutcome(NamedTuple):
    state: Literal["waiting", "accepted", "void", "refused", "unknown"]
    """It is `unknown` for a redrive that did not say where it wrote."""
    reason: str = ""
    letter: str | None = None
    """A record that was refused again has this new letter."""


async def outcomes(context: Context, letter_ids: Sequence[str]) -> dict[str, RedriveOutcome]:
    """Returns the outcome of each of these letters that was redriven."""
    letters = context.view.dead_letters.letters
    redrives = {name: e.redrive for name in letter_ids if (e := letters.get(name)) and e.redriven}
    committed: dict[Partition, int] = {}
    for topic in sorted({each.partition.topic for each in redrives.values() if each}):
        if group := _GROUPS.get(topic, TRAITS[topic].owner):
            committed |= await context.bus.committed(group, [topic])
    if committed:
        # A service publishes a letter before it commits, so the view must be read second.
        await context.view.catch_up()
    return {name: await _outcome(context, each, committed) for name, each in redrives.items()}


async def _outcome(
    context: Context, redrive: Redrive | None, committed: dict[Partition, int]
) -> RedriveOutcome:
    if redrive is None:
        return RedriveOutcome("unknown")
    index, partition, offset = context.view.dead_letters, redrive.partition, redrive.offset
    if index.covers(partition, offset):
        name = f"{partition.topic}-{partition.number}-{offset}"
        letter = index.letters.get(name)
        return RedriveOutcome("refused", letter.reason if letter else "", name)
    if partition.topic is Topic.CONTROL and (reason := await _why_void(context, redrive)):
        return RedriveOutcome("void", reason)
    return RedriveOutcome("accepted" if committed.get(partition, 0) > offset else "waiting")


async def _why_void(context: Context, redrive: Redrive) -> str | None:
    partition, offset = redrive.partition, redrive.offset
    async with aclosing(scan(context.bus, {partition: offset}, {partition: offset + 1})) as batches:
        async for batch in batches:
            if batch and (event := event_at_home(context.bus, batch[0])):
                return context.view.state.why_void(event)
    return None
