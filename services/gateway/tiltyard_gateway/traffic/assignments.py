"""Assignments are published in the background, so that no chat request waits for the bus."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog
from prometheus_client import Counter

from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_schemas import UsersAssigned
from tiltyard_schemas.completion_ids import Assignment

DROPPED = Counter(
    "tiltyard_assignments_dropped", "Assignments that were not recorded, because the bus was down."
)
REMEMBERED, MAX_WAITING, BATCH = 50_000, 50_000, 5000
LINGER_SECONDS, LAST_FLUSH_SECONDS, REFUSED_SECONDS = 0.2, 2, 30

log = structlog.get_logger()


class Assignments:
    """An assignment that is lost is made again by its user's next request, or by its feedback."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._recent = OrderedDict[tuple[Assignment, bool], None]()
        self._waiting: list[tuple[Assignment, bool]] = []
        self._any = asyncio.Event()

    def add(self, assignment: Assignment, *, fell_back: bool = False) -> None:
        """Queues an assignment, unless it did so lately. It never blocks."""
        if (entry := (assignment, fell_back)) in self._recent:
            self._recent.move_to_end(entry)
        elif len(self._waiting) >= MAX_WAITING:
            DROPPED.inc()
        else:
            self._recent[entry] = None
            if len(self._recent) > REMEMBERED:
                self._recent.popitem(last=False)
            self._waiting.append(entry)
            self._any.set()

    @asynccontextmanager
    async def recording(self) -> AsyncIterator[None]:
        """Publishes until the block ends, and then what still waits, if the bus takes it soon."""
        try:
            async with in_background(self._run()):
                yield
        finally:
            with suppress(TiltyardError, TimeoutError):
                async with asyncio.timeout(LAST_FLUSH_SECONDS):
                    await self._flush()

    async def _run(self) -> None:
        context = self._context
        while True:
            await self._any.wait()
            await context.clock.sleep(LINGER_SECONDS)
            self._any.clear()
            try:
                await context.retry_forever(self._flush)
            except TiltyardError as error:
                # A topic that refuses writes must not end chat.
                log.error(f"Users' assignments cannot be recorded. {error}")
                await context.clock.sleep(REFUSED_SECONDS)
                self._any.set()

    async def _flush(self) -> None:
        context = self._context
        while batch := self._waiting[:BATCH]:
            units = defaultdict[tuple[str, int, int, bool], list[str]](list)
            for (split, step, arm, unit), fell in batch:
                units[split, step, arm, fell].append(unit)
            await context.publish_all(
                [
                    context.event(
                        split, UsersAssigned(step=step, arm=arm, units=tuple(some), fell_back=fell)
                    )
                    for (split, step, arm, fell), some in units.items()
                ]
            )
            del self._waiting[: len(batch)]
            if len(batch) < BATCH:
                return
