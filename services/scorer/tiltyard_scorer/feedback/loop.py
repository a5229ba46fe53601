"""The scorer that is assigned the one partition of `feedback` runs its counter.

The consumer group only picks that replica, and shows its lag.
"""

import asyncio
from collections.abc import Sequence
from functools import partial

from tiltyard_chassis.bus import Message, Partition
from tiltyard_chassis.bus.consumer_groups import FEEDBACK_GROUP
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.intake import dead_letter, forward, triage
from tiltyard_chassis.runtime.tasks import cancel, task_group
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_schemas import Topic
from tiltyard_scorer.feedback.counting import FeedbackCounter
from tiltyard_scorer.feedback.ledgers import Ledgers, checked
from tiltyard_scorer.feedback.saved_ledgers import FEEDBACK, load_ledgers


class FeedbackLoop:
    def __init__(self, context: Context, details: RatingDetails) -> None:
        self._context, self._details = context, details
        self._ledgers: Ledgers | None = None

    async def run(self) -> None:
        """Runs on every replica of the scorer, until it is cancelled."""
        context = self._context
        context.health.consumers["feedback"] = self._positions
        leading: asyncio.Task[None] | None = None
        committed: object = None
        subscription = context.bus.subscribe(FEEDBACK_GROUP, [Topic.FEEDBACK])
        async with subscription as member, task_group() as tasks:
            while True:
                messages = await context.retry_forever(partial(member.poll, 1))
                others = member.assignment - {FEEDBACK}
                read = {each: at for each, at in member.positions.items() if each in others}
                if misrouted := [each for each in messages if each.partition in others]:
                    await context.retry_forever(partial(self._send_home, misrouted))
                if FEEDBACK in member.assignment:
                    leading = leading or tasks.create_task(self._lead())
                elif leading:
                    await cancel([leading])
                    leading = self._ledgers = None
                reached = (member.generation, positions := read | self._positions())
                if any(positions.values()) and reached != committed:
                    committed = reached if await member.commit(positions) else None

    async def _lead(self) -> None:
        context = self._context
        self._ledgers = await context.retry_forever(partial(load_ledgers, context))
        await FeedbackCounter(context, self._details, self._ledgers).run()

    async def _send_home(self, messages: Sequence[Message]) -> None:
        """A topic that a producer made may have more partitions. A second copy counts once."""
        found = triage(self._context.bus, messages, checked)
        await dead_letter(self._context, found.refused)
        await forward(self._context.bus, found.misrouted)

    def _positions(self) -> dict[Partition, int]:
        return {FEEDBACK: self._ledgers.offset} if self._ledgers else {}
