"""One scorer counts all feedback, publishes what it shows, and rolls back canaries that are worse.

It reads the topic itself, from saved ledgers or from the start, so no crash or redelivery changes
a count. Two may overlap: figures carry their offset, and a rollback counts once.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from math import inf

from prometheus_client import Counter
from xxhash import xxh3_64_digest

from tiltyard_chassis.bus import Message
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.intake import dead_letter, triage
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_chassis.telemetry.submission_log import note
from tiltyard_schemas import Event, Payload, Topic
from tiltyard_schemas.completion_ids import split_key
from tiltyard_schemas.events.feedback import MetricsMeasured, metrics_subject, trace_subject
from tiltyard_schemas.fold.splits import Canary, Split
from tiltyard_scorer.feedback.guard import rollback_for
from tiltyard_scorer.feedback.ledger import Ledger
from tiltyard_scorer.feedback.ledgers import Ledgers, checked
from tiltyard_scorer.feedback.saved_ledgers import FEEDBACK, save_ledgers
from tiltyard_scorer.feedback.traces import extended

ROLLED_BACK = Counter("tiltyard_canary_rollbacks", "Canaries that were rolled back automatically.")
SAVE_SECONDS, LATEST_SAVE_SECONDS = 30, 3600
PAUSE_FACTOR = 4
"""Measuring is followed by a pause this many times as long, which is left for counting."""


class FeedbackCounter:
    def __init__(self, context: Context, details: RatingDetails, ledgers: Ledgers) -> None:
        self._context, self._details, self.ledgers = context, details, ledgers
        self._lock, self._advanced = asyncio.Lock(), asyncio.Event()
        self._final: dict[str, MetricsMeasured] = {}
        """Each split that is over has the last figures that this counter published or saw."""
        self._measured: dict[str, tuple[tuple[int, int], MetricsMeasured]] = {}
        """Each split's figures, with the ledger's changes and the steps that they are of."""

    async def run(self) -> None:
        """Runs until it is cancelled."""
        context, clock = self._context, self._context.clock
        # A saved ledger whose split the view has yet to see would be dropped as long over.
        await context.retry_forever(context.view.catch_up)
        await context.retry_forever(self._details.catch_up)
        async with in_background(context.retry_forever(self._read), self._keep_saved()):
            while True:
                began = clock.monotonic()
                await context.retry_forever(self._report_all)
                interval = context.settings.rating_interval_seconds
                pause = min(PAUSE_FACTOR * (clock.monotonic() - began), 5 * interval)
                await clock.sleep(max(interval, pause))

    async def _read(self) -> None:
        ledgers = self.ledgers
        async with self._context.bus.reader({FEEDBACK: ledgers.offset}) as reader:
            while True:
                if batch := await reader.poll(1):
                    await self._count(batch)
                ledgers.offset = reader.positions[FEEDBACK]
                self._advanced.set()

    async def _count(self, batch: Sequence[Message]) -> None:
        """Counts a batch. It can fail only before a ledger changes, so a retry is safe."""
        context, ledgers = self._context, self.ledgers
        # The view must have every split and step that the batch names.
        await context.view.catch_up()
        found = triage(context.bus, batch, checked)
        await dead_letter(context, found.refused)
        async with self._lock:
            splits = {split_key(each.id): each for each in self._open_splits()}
            now = context.clock.now().timestamp()
            for message, event in found.accepted:
                ledgers.apply(splits, event, min(message.timestamp.timestamp(), now))
            ledgers.offset = batch[-1].offset + 1
            ledgers.last = (batch[-1].offset, xxh3_64_digest(batch[-1].value))

    def _open_splits(self) -> list[Split]:
        """Returns the splits whose figures may still change."""
        every = [e for e in self._context.view.state.control.splits() if e.id not in self._final]
        for each in every:
            if each.over and (figures := self._details.metrics(each.id)).final:
                self._final[each.id] = figures
        return [each for each in every if each.id not in self._final]

    async def _report_all(self) -> None:
        context, ledgers = self._context, self.ledgers
        await self._restore_final_figures()
        splits = self._open_splits()
        for gone in ledgers.by_split.keys() - {each.id for each in splits}:
            del ledgers.by_split[gone]
            self._measured.pop(gone, None)
        if not splits:
            return
        # All that was sent before a split ended is before the end that is read after that.
        over, now = {each.id for each in splits if each.over}, context.clock.now().timestamp()
        end = (await context.bus.end_offsets([Topic.FEEDBACK], stable=True))[FEEDBACK]
        while ledgers.offset < end:
            self._advanced.clear()
            await self._advanced.wait()
        await self._details.catch_up()
        for split_id in (each.id for each in splits):
            await self._report(split_id, inf if split_id in over else now)

    async def _restore_final_figures(self) -> None:
        """A scorer that had lost the lead may have published over them, late."""
        context, details = self._context, self._details
        known = {each.id for each in context.view.state.control.splits()}
        self._final = {name: each for name, each in self._final.items() if name in known}
        for name, figures in self._final.items():
            if figures.final and not details.metrics(name).final:
                await details.catch_up()
                if not details.metrics(name).final:
                    await context.publish(metrics_subject(name), figures)

    async def _report(self, split_id: str, now: float) -> None:
        """Publishes a split's figures if they have changed. At an infinite `now` they are final."""
        async with self._lock:
            # A canary may have had another step since, which its ledger may have rows of.
            split = next((each for each in self._open_splits() if each.id == split_id), None)
            if split is None:
                return
            published, offset = self._details.metrics(split_id), self.ledgers.offset
            ledger = self.ledgers.by_split.get(split_id)
            measured = await self._measure(split, ledger, now) if ledger else published
        # Another scorer has counted further, or has seen the split end before this one's view has.
        if published.offset > offset or published.final:
            return
        final = now == inf
        stamp = {"offset": published.offset, "measured_at": published.measured_at}
        if measured.model_copy(update=stamp) != published or (final and published.users):
            published = await self._publish(split, measured, offset, final=final)
        if final:
            self._final[split_id] = published
        elif isinstance(split, Canary):
            await self._guard(split, measured)

    async def _measure(self, split: Split, ledger: Ledger, now: float) -> MetricsMeasured:
        ledger.settle(split, now)
        version = (ledger.changes, len(split.steps))
        if split.id not in self._measured or self._measured[split.id][0] != version:
            measured = await self._context.in_thread(partial(ledger.measure, split))
            self._measured[split.id] = (version, measured)
        return self._measured[split.id][1]

    async def _publish(
        self, split: Split, measured: MetricsMeasured, offset: int, *, final: bool
    ) -> MetricsMeasured:
        context, time = self._context, self._context.clock.now()
        events: list[Event[Payload]] = [
            context.event(trace_subject(split.id, metric), trace)
            for metric, figures in measured.metrics.items()
            if (trace := extended(self._details.trace(split.id, metric), time, figures))
        ]
        stamped = measured.model_copy(
            update={"offset": offset, "measured_at": time, "final": final}
        )
        await context.publish_all([*events, context.event(metrics_subject(split.id), stamped)])
        return stamped

    async def _guard(self, canary: Canary, measured: MetricsMeasured) -> None:
        if request := rollback_for(canary, measured):
            event_id = f"rollback-{canary.number}-{canary.seen}"
            if not (await self._context.request(canary.alias, request, id=event_id)).void:
                ROLLED_BACK.inc()
                text = f"Its canary on {canary.alias} was rolled back. {request.reason}"
                await note(self._context, canary.candidate, text)

    async def _keep_saved(self) -> None:
        """Saves after many records, and also after a few, which the topic will not keep forever.

        Saving once a split is final takes its users' pseudonyms out of the store.
        """
        context, clock, ledgers = self._context, self._context.clock, self.ledgers
        saved, saved_at = (ledgers.offset, set(ledgers.by_split)), clock.monotonic()
        while least := context.settings.snapshot_records:
            await clock.sleep(SAVE_SECONDS)
            held = (ledgers.offset, set(ledgers.by_split))
            overdue = held != saved and clock.monotonic() - saved_at > LATEST_SAVE_SECONDS
            if (overdue or held[0] - saved[0] >= least) and await save_ledgers(context, ledgers):
                saved, saved_at = held, clock.monotonic()
