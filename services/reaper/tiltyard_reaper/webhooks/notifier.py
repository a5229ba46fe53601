"""This controller queues a notice of what happens, for each receiver that was set up before it."""

from contextlib import aclosing
from functools import partial

from prometheus_client import Gauge

from tiltyard_chassis.bus import Message, Partition, partitions_of
from tiltyard_chassis.capacity.expiry import expiries
from tiltyard_chassis.inference.endpoints.transport import HttpTransport
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.controller import control
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.state.follower import Follower, event_at_home
from tiltyard_reaper.webhooks import notices
from tiltyard_reaper.webhooks.courier import Courier
from tiltyard_reaper.webhooks.outbox import Outbox
from tiltyard_schemas.envelope import Event, Payload
from tiltyard_schemas.topics import FOLDED, Topic

SOURCES = tuple(each for each in FOLDED if each not in (Topic.SUBMISSION_CREATED, Topic.CHECKS))
_RECORDS_PER_CURSOR = 1000
"""The cursor is saved after this many records, even if none of them called for a notice."""

OLDEST = Gauge("tiltyard_oldest_webhook_seconds", "How long the oldest unsent webhook has waited.")


async def keep_notifying(context: Context) -> None:
    """Runs the controller and the couriers. With no receiver, it only records that."""
    outbox, receivers = Outbox(context), sorted(context.settings.webhooks)
    if not receivers:
        ends = await context.retry_forever(partial(context.bus.end_offsets, [Topic.WEBHOOKS]))
        if not any(ends.values()):
            return
    async with aclosing(HttpTransport()) as transport, in_background(outbox.run()):
        start = await context.retry_forever(partial(_start, context, outbox))
        if not receivers:
            return
        notifier = Notifier(context, outbox, start)
        couriers = {name: Courier(context, outbox, transport, name) for name in receivers}
        outbox.on_queued = lambda name: couriers[name].wake() if name in couriers else None
        try:
            async with in_background(notifier.follow(), *(e.run() for e in couriers.values())):
                await control(context, notifier.reconcile)
        finally:
            OLDEST.set(0)


async def _start(context: Context, outbox: Outbox) -> dict[Partition, int]:
    """Returns where to go on from. If no receiver is owed anything, that is the topics' end."""
    await outbox.catch_up()
    ends, cursor = await context.bus.end_offsets(SOURCES), outbox.cursor
    start = {each: ends[each] for each in partitions_of(context.bus, SOURCES)}
    if cursor and context.settings.webhooks.keys() & cursor.receivers:
        for each in start:
            if each.number < len(saved := cursor.offsets.get(each.topic, ())):
                start[each] = min(saved[each.number], start[each])
    elif context.settings.webhooks or (cursor and cursor.receivers):
        await outbox.advance(start, sorted(context.settings.webhooks))
    return start


class Notifier:
    def __init__(self, context: Context, outbox: Outbox, start: dict[Partition, int]) -> None:
        self._context, self._outbox, self._start = context, outbox, start
        self._saved = sum(start.values())
        self._requests = notices.Requests()
        self._found: list[notices.Occurrence | Event[Payload]] = []
        self._follower = Follower(context.bus, SOURCES, self._take)
        # What a request changes depends on all those before it.
        self._follower.positions = start | {Partition(Topic.CONTROL, 0): 0}
        self.follow = self._follower.run

    async def reconcile(self) -> float | None:
        """Queues before it moves the cursor, so a crash in between derives the same notices."""
        context, outbox, settings = self._context, self._outbox, self._context.settings
        await self._follower.catch_up()
        found, positions = list(self._found), dict(self._follower.positions)
        await context.view.catch_up()
        await outbox.catch_up()
        assert outbox.cursor, "it is there from the start"
        state, now, receivers = context.view.state, context.clock.now(), sorted(settings.webhooks)
        happened = [notices.of_report(e, state) if isinstance(e, Event) else e for e in found]
        deadlines = expiries(state, context.view.ratings, settings)
        near, again = notices.of_deadlines(state, deadlines, now, settings.webhook_warning_seconds)
        await outbox.queue(
            (name, notices.notice_of(each, state, settings.console_url))
            for each in sorted([*filter(None, happened), *near], key=lambda each: each.time)
            for name in receivers
            if settings.webhooks[name].wants(each.type)
            and (name in outbox.cursor.receivers or each in near)
        )
        far = sum(positions.values()) - self._saved >= _RECORDS_PER_CURSOR
        if any(happened) or far or outbox.cursor.receivers != tuple(receivers):
            await outbox.advance(positions, receivers)
            self._saved = sum(positions.values())
        del self._found[: len(found)]
        queued = (each.queued for name in receivers for each in outbox.pending[name].values())
        OLDEST.set((now - min(queued, default=now)).total_seconds())
        return again

    def _take(self, message: Message) -> None:
        if event := event_at_home(self._context.bus, message):
            changes = self._requests.apply(event) if message.topic is Topic.CONTROL else []
            if message.offset >= self._start[message.partition]:
                self._found += [*changes, *[event] * notices.is_report(event)]
