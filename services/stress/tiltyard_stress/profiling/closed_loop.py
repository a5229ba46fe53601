"""A closed loop keeps a fixed number of requests in flight, replacing each as it finishes.

Requests are numbered as they are sent, and the first round is warm-up. The measurement takes
consecutive numbers after it, all finished: taking the first to *finish* would drop the slow ones.
The load stays on until those are in, and the rest are then cancelled, so no measured request ever
had an emptier server than the level states.
"""

import asyncio
import sys
from collections.abc import Callable, Sequence
from itertools import count

from tiltyard_schemas.events.stress import Level
from tiltyard_stress.profiling.client_lag import LagMonitor
from tiltyard_stress.profiling.levels import penalized_latency, summarize
from tiltyard_stress.profiling.workload import Meter, Sample

# A stop rule gets the measured samples, and the seconds since the level began.
StopRule = Callable[[list[Sample], float], bool]
MIN_FAILURES_TO_ABORT = 3


class _OrderedSamples:
    """This puts a level's samples back in the order in which they were sent."""

    def __init__(self, batch_size: int, warm_up: int, enough: StopRule, limit: int | None) -> None:
        self.complete = False
        self._batch_size = batch_size
        self._warm_up = warm_up
        self._enough = enough
        self._limit = limit or sys.maxsize
        # This includes the warm-up: a request stuck there would lower the load unnoticed.
        self._ordered: list[Sample] = []
        self._early: dict[int, Sample] = {}
        self._measured: list[Sample] = []
        self._failed = 0
        self._next_check = min(batch_size, self._limit)

    def add(self, number: int, sample: Sample, elapsed: float) -> None:
        self._failed += sample.failure is not None
        self._early[number] = sample
        while not self.complete and (following := self._early.pop(len(self._ordered), None)):
            self._ordered.append(following)
            if len(self._ordered) <= self._warm_up:
                continue
            self._measured.append(following)
            if len(self._measured) == self._next_check:
                # A rule with no limit judges the level as it will be reported.
                seen = self._measured if self._limit < sys.maxsize else self.counted()
                self.complete = self._enough(seen, elapsed)
                # Checking after every round would cost a fast server's client more than sending.
                rounds = max(1, len(self._measured) // self._batch_size // 20)
                self._next_check = min(self._next_check + rounds * self._batch_size, self._limit)

    @property
    def failing(self) -> bool:
        finished = len(self._ordered) + len(self._early)
        return self._failed >= max(MIN_FAILURES_TO_ABORT, self._batch_size, finished / 2)

    def counted(self) -> list[Sample]:
        """Returns the measured samples and every failure, those of the warm-up included."""
        others = (*self._ordered[: self._warm_up], *self._early.values())
        return self._measured + [s for s in others if s.failure is not None]


async def measure_closed_loop(
    meter: Meter, batch_size: int, enough: StopRule, limit: int | None = None, *, warm: bool = False
) -> Level:
    """Runs until `enough` is true. It is called after whole rounds, and at `limit` requests.

    A `warm` server needs no warm-up round for one request in flight, which has no load to build up.
    """
    now = meter.clock.monotonic
    began = now()
    ordered = _OrderedSamples(
        batch_size, 0 if warm and batch_size == 1 else batch_size, enough, limit
    )
    numbers = count()

    async def keep_one_in_flight() -> None:
        due = began
        # A failing level is drained, so that the next request finds the server idle.
        while not ordered.complete and not ordered.failing:
            number = next(numbers)
            sample = await meter.sample(due)
            due = sample.ended
            ordered.add(number, sample, due - began)
        if ordered.complete:
            for other in senders:
                if other is not asyncio.current_task():
                    other.cancel()

    async with LagMonitor(meter.clock) as lag, asyncio.TaskGroup() as group:
        senders = [group.create_task(keep_one_in_flight()) for _ in range(batch_size)]

    level = closed_level(meter, ordered.counted(), batch_size, now() - began)
    return level.model_copy(update={"client_lag": lag.mean})


def closed_level(
    meter: Meter,
    samples: Sequence[Sample],
    batch_size: int,
    seconds: float,
    *,
    cautious: bool = True,
) -> Level:
    # The time that a request occupies its slot includes the client's pause before sending it.
    occupied = sum(penalized_latency(sample, sample.due, meter.penalty) for sample in samples)
    return summarize(
        meter,
        samples,
        origins=[sample.started for sample in samples],
        batch_size=batch_size,
        span=occupied / batch_size,
        seconds=seconds,
        cautious=cautious,
    )
