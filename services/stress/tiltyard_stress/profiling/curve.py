"""This module finds where measured levels cross the budgets, and how precisely that is known.

The crossing is interpolated between the two levels beside it, and never extrapolated. The model of
the curve is a straight line there, whose slope turns a latency's margin into a throughput's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import hypot

from tiltyard_schemas.events.stress import Budget, Level, heaviest_within

FLATTEST = 0.2
"""Unless it is seen to be flatter, latency is taken to grow this much as fast as the load."""


def in_order(levels: Iterable[Level]) -> list[Level]:
    return sorted(levels, key=lambda level: level.batch_size)


def seconds_of(level: Level, budget: Budget) -> float:
    """Returns what the budget limits, or 0 if the level has no such time."""
    measured = level.measurement(budget)
    return measured.seconds if measured else 0


def margin_of(level: Level, budget: Budget) -> float | None:
    measured = level.measurement(budget)
    return measured.margin if measured else None


def tightest(level: Level, budgets: Sequence[Budget]) -> Budget:
    """Returns the budget of which the level uses the largest share."""
    return max(budgets, key=lambda budget: seconds_of(level, budget) / budget.seconds)


def bracket(
    levels: Sequence[Level], budgets: Sequence[Budget]
) -> tuple[Level | None, Level | None]:
    """Returns the first level that misses a budget, preceded by the level below it."""
    below = heaviest_within(levels, budgets)
    heavier = (e for e in in_order(levels) if below is None or e.batch_size > below.batch_size)
    return below, next(heavier, None)


def wide_slope(level: Level, levels: Sequence[Level], budget: Budget) -> float | None:
    """Returns seconds per request in flight, to the nearest level far enough off to beat noise."""
    size = level.batch_size
    apart = [e for e in levels if not e.failed and abs(e.batch_size - size) >= size / 3]
    if not apart:
        return None
    other = min(apart, key=lambda each: abs(each.batch_size - size))
    return (seconds_of(level, budget) - seconds_of(other, budget)) / (size - other.batch_size)


def throughput_shift(level: Level, levels: Sequence[Level]) -> float:
    """Returns the share by which throughput moves for each share of load: 0 once it saturates."""
    slope = wide_slope(level, levels, Budget(seconds=1)) or 0
    return min(max(1 - slope * level.batch_size / level.latency_mean, 0), 1)


@dataclass(frozen=True)
class Crossing:
    """`budget` is reached at `share` of the way from one level to the next."""

    below: Level
    above: Level
    budget: Budget
    share: float
    levels: Sequence[Level]

    @property
    def weighted(self) -> tuple[tuple[Level, float], tuple[Level, float]]:
        return (self.below, 1 - self.share), (self.above, self.share)

    @property
    def in_flight(self) -> float:
        return sum(weight * level.batch_size for level, weight in self.weighted)

    @property
    def latency(self) -> float:
        return sum(weight * level.latency_mean for level, weight in self.weighted)

    @property
    def throughput(self) -> float:
        """Requests a second follow from Little's law."""
        return self.in_flight / self.latency

    @property
    def nearest(self) -> Level:
        return self.above if self.share > 0.5 else self.below

    def slope(self, margins: float = 0.5) -> float:
        """Two close levels give a noisy slope, so a wider one counts, within their margins."""
        below, above, budget = self.below, self.above, self.budget
        width = above.batch_size - below.batch_size
        local = (seconds_of(above, budget) - seconds_of(below, budget)) / width
        doubt = (
            margins * hypot(margin_of(below, budget) or 0, margin_of(above, budget) or 0) / width
        )
        wide = wide_slope(self.nearest, self.levels, budget) or local
        wide = max(wide, FLATTEST * budget.seconds / self.in_flight)
        return min(max(wide, local - doubt), local + doubt)

    @property
    def error(self) -> float | None:
        """This is half the width of the throughput's 95% interval, as a share of it."""
        margin, mean_margin = self._margin(self.budget), self._margin(Budget(seconds=1))
        if margin is None or mean_margin is None or self.slope() <= 0:
            return None
        load_error = margin / self.slope() / self.in_flight
        if self.budget.on_mean_latency:
            return load_error
        # Slow luck both lowers the crossing and lengthens its latency, so the two errors add up.
        return load_error * throughput_shift(self.nearest, self.levels) + mean_margin / self.latency

    @property
    def interval(self) -> tuple[float | None, float | None]:
        """Where requests begin to fail, the curve has a cliff somewhere between the two levels."""
        if self.above.failed and not self.below.failed:
            spread = (self.below.latency_margin or 0) / self.latency
            ends = [level.batch_size / self.latency for level, _ in self.weighted]
            return ends[0] * max(1 - spread, 0), ends[1] * (1 + spread)
        if (error := self.error) is None:
            return None, None
        return self.throughput * max(1 - error, 0), self.throughput * (1 + error)

    def _margin(self, budget: Budget) -> float | None:
        margins = [(margin_of(level, budget), w) for level, w in self.weighted if w]
        known = [margin * weight for margin, weight in margins if margin is not None]
        return hypot(*known) if len(known) == len(margins) else None


def crossing(levels: Sequence[Level], budgets: Sequence[Budget]) -> Crossing | None:
    """Returns the lightest load at which a budget is reached, if levels lie on both its sides."""
    below, above = bracket(levels, budgets)
    if below is None or above is None:
        return None

    def share(budget: Budget) -> float:
        if above.failed and not budget.on_mean_latency:
            return 0
        low, high = seconds_of(below, budget), seconds_of(above, budget)
        return (budget.seconds - low) / (high - low)

    first = min((budget for budget in budgets if not above.meets(budget)), key=share)
    return Crossing(below, above, first, share(first), levels)


def throughput_at_budget(levels: Sequence[Level], seconds: float) -> float | None:
    """Returns the requests a second at which mean latency reaches these seconds."""
    found = crossing(levels, [Budget(seconds=seconds)])
    return found.in_flight / seconds if found else None
