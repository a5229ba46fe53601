"""The scorer that is assigned the one partition of `feedback` runs its counter.

The consumer group only picks that replica, and shows its lag.
"""

import asyncio
from functools import partial

from tiltyard_chassis.bus import Partition
from tiltyard_chassis.bus.consumer_groups import FEEDBACK_GROUP
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.tasks import cancel, task_group
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_schemas import Topic
from tiltyard_scorer.feedback.counting import FeedbackCounter
from tiltyard_scorer.feedback.ledgers import Ledgers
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
                await context.retry_forever(partial(member.poll, 1))
                if FEEDBACK in member.assignment:
                    leading = leading or tasks.create_task(self._lead())
                elif leading:
                    await cancel([leading])
                    leading = self._ledgers = None
                reached = (member.generation, positions := self._positions())
                if any(positions.values()) and reached != committed:
                    committed = reached if await member.commit(positions) else None

    async def _lead(self) -> None:
        context = self._context
        self._ledgers = await context.retry_forever(partial(load_ledgers, context))
        await FeedbackCounter(context, self._details, self._ledgers).run()

    def _positions(self) -> dict[Partition, int]:
        return {FEEDBACK: self._ledgers.offset} if self._ledgers else {}
