"""A shared engine's GPU-hours are split evenly among the submissions placed on it at the time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from tiltyard_schemas.fold.summary import Span

ClaimId = tuple[str, int]
"""A claim is known by its submission's id and attempt."""


class Interval(NamedTuple):
    """Nothing changed from `since` until the next interval began."""

    since: datetime
    gpus: int | None
    """It is None while the engine has no allocation."""
    price: float | None
    sharers: int
    cpu_replicas: int = 0


@dataclass(slots=True)
class Shares:
    """The last submission to leave pays until the engine is gone, so that the shares sum to it."""

    intervals: list[Interval] = field(default_factory=list)
    open: dict[ClaimId, int] = field(default_factory=dict)
    """This is the first interval of each claim that still pays."""
    closed: dict[ClaimId, tuple[int, int]] = field(default_factory=dict)
    """This is the range of intervals that each earlier claim paid for."""

    def set_payers(self, claims: list[ClaimId], time: datetime) -> None:
        here = len(self.intervals)
        for claim in self.open.keys() - claims:
            self.closed[claim] = (self.open[claim], here)
        self.open = {claim: self.open.get(claim, here) for claim in claims}
        last = self.intervals[-1] if self.intervals else Interval(time, None, None, 0)
        self.set_gpus(last.gpus, last.cpu_replicas, last.price, time)

    def set_gpus(
        self, gpus: int | None, cpu_replicas: int, price: float | None, time: datetime
    ) -> None:
        # The deployer's clock and the reaper's may differ.
        since = max(time, self.intervals[-1].since) if self.intervals else time
        self.intervals.append(Interval(since, gpus, price, len(self.open), cpu_replicas))

    def spans(self, claim: ClaimId) -> Iterator[Span]:
        first, end = self.closed.get(claim) or (self.open[claim], len(self.intervals))
        for number in range(first, end):
            since, gpus, price, sharers, cpu_replicas = self.intervals[number]
            until = self.intervals[number + 1].since if number + 1 < len(self.intervals) else None
            if gpus is not None:
                yield Span("serving", gpus / sharers, price, since, until, cpu_replicas / sharers)
