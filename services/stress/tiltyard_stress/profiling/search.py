"""The search decides which level to measure next.

That is a pure function of the finished levels, so a search can resume from those alone. It starts
with one request in flight, aims at where the curve so far would cross the budget, and ends between
two close levels. If one of those was measured too briefly for its weight, it returns to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, sqrt

from tiltyard_chassis.settings.stress import StressSettings
from tiltyard_schemas.events.stress import Budget, Level
from tiltyard_stress.profiling.curve import (
    Crossing,
    bracket,
    crossing,
    in_order,
    seconds_of,
    wide_slope,
)
from tiltyard_stress.profiling.pooling import pooled

REFERENCE_SAMPLES = 200
# Two levels this close in size and in latency have a straight line between them.
NEIGHBOURS = 0.15
NEIGHBOURS_LATENCY = 0.35
MAX_GROWTH = 8
MAX_VISITS = 3

REQUESTS = 172
"""A figure rests on at least this many requests, since a margin from fewer is itself uncertain."""
AGREEMENT = 0.06
CONFIRMING = 0.68
"""A figure this close to a like model's needs only this share of the evidence."""
USUAL_PRECISION = 0.03
"""A looser precision lowers those counts."""
AMPLY = 0.6
"""An interval this much narrower than was asked for needs no count of requests."""
TAIL_REQUESTS = 5
"""A percentile needs this many requests beyond it."""


@dataclass(frozen=True)
class Search:
    """These are a search's parameters. The `profile_` settings describe them."""

    budgets: tuple[Budget, ...]
    """The first is on latency."""
    batches: tuple[int, ...]
    samples: int | None
    precision: float
    max_batch_size: int
    max_seconds: float
    like: tuple[Level, ...] = ()
    """These levels of a like model say where to look. They are no part of any figure."""

    @classmethod
    def of(cls, settings: StressSettings) -> "Search":
        return cls(
            budgets=settings.profile_budgets,
            batches=settings.profile_batches,
            samples=settings.profile_samples,
            precision=settings.profile_precision,
            max_batch_size=settings.profile_max_batch_size,
            max_seconds=settings.profile_max_seconds,
        )

    @property
    def budget(self) -> float:
        return self.budgets[0].seconds

    @property
    def fixed_samples(self) -> int | None:
        return self.samples or (REFERENCE_SAMPLES if self.batches else None)

    def seconds_left(self, levels: Sequence[Level]) -> float:
        return self.max_seconds - sum(level.seconds or 0 for level in levels)

    def evidence_wanted(self, in_flight: float) -> float:
        expected = crossing(self.like, self.budgets)
        agrees = expected and abs(in_flight / expected.in_flight - 1) <= AGREEMENT
        return CONFIRMING if agrees else 1

    def requests_wanted(self, in_flight: float, budget: Budget, error: float) -> float:
        """Returns how many requests a crossing needs, given the error that it has so far."""
        tail = TAIL_REQUESTS / (1 - budget.percentile / 100) if budget.percentile else 0
        if error <= AMPLY * self.precision:
            return tail
        looser = min(USUAL_PRECISION / self.precision, 1) ** 2
        return max(tail, looser * REQUESTS * self.evidence_wanted(in_flight))


def next_batch_size(visits: Sequence[Level], search: Search) -> int | None:
    """Returns the level to measure next, or None when the search is over."""
    if search.batches:
        measured = {level.batch_size for level in visits}
        return min(set(search.batches) - measured, default=None)
    if not visits:
        return 1
    return None if search.seconds_left(visits) <= 0 else wanted_batch_size(pooled(visits), search)


def wanted_batch_size(levels: Sequence[Level], search: Search) -> int | None:
    """Returns the adaptive search's next level, ignoring the time limit."""
    if found := crossing(levels, search.budgets):
        return _too_brief(found, search) if are_neighbours(found) else _next_between(found)
    top, _ = bracket(levels, search.budgets)
    if top is None or top.batch_size >= search.max_batch_size:
        return None
    wanted = _as_the_like_model(levels, search) or _next_above(top, levels, search)
    return min(wanted, search.max_batch_size)


def are_neighbours(found: Crossing) -> bool:
    below, above, budget = found.below, found.above, found.budget
    return above.batch_size == below.batch_size + 1 or (
        above.batch_size <= below.batch_size * (1 + NEIGHBOURS)
        and not (above.failed and found.share == 0)
        and seconds_of(above, budget) <= seconds_of(below, budget) * (1 + NEIGHBOURS_LATENCY)
    )


def effective_requests(found: Crossing) -> float:
    """Returns how many requests at the crossing itself its two levels are worth."""
    return 1 / sum(weight**2 / (level.requests or 1) for level, weight in found.weighted)


def _too_brief(found: Crossing, search: Search) -> int | None:
    """Returns a level to return to. Each return costs a warm-up, so a small lack does not count."""
    if search.samples or found.above.failed:
        return None
    error = 1 if found.error is None else found.error
    wanted = search.requests_wanted(found.in_flight, found.budget, error)
    if effective_requests(found) >= 0.65 * wanted and error <= 1.5 * search.precision:
        return None
    level, _ = max(found.weighted, key=lambda each: each[1] / (each[0].requests or 1))
    return level.batch_size if level.visits < MAX_VISITS else None


def _as_the_like_model(levels: Sequence[Level], search: Search) -> int | None:
    """Returns the like model's crossing as the second level, if their first ones are alike."""
    if len(levels) > 1 or not search.like:
        return None
    lightest = in_order(search.like)[0]
    if (
        lightest.batch_size == 1
        and not 2 / 3 < lightest.latency_mean / levels[0].latency_mean < 1.5
    ):
        return None
    found, (top, _) = crossing(search.like, search.budgets), bracket(search.like, search.budgets)
    size = round(found.in_flight) if found else top.batch_size if top else 1
    return size if size > levels[0].batch_size else None


def _next_above(top: Level, levels: Sequence[Level], search: Search) -> int:
    """Returns the projected crossing, or a level just past it, but short of twice any budget."""
    size, wanted = top.batch_size, list[float]()
    for budget in search.budgets:
        if seconds := seconds_of(top, budget):
            # Latency grows at most in proportion to the load, until a queue forms.
            proportional = size * budget.seconds / seconds
            slope = wide_slope(top, levels, budget) or 0
            projected = size + (budget.seconds - seconds) / slope if slope > 0 else 2 * proportional
            wanted.append(min(projected, 2 * proportional))
    # Late in the search, falling short again would leave no figure at all.
    overshoot = 1 if search.seconds_left(levels) > search.max_seconds * 0.7 else 1.3
    aim = round(min([*wanted, MAX_GROWTH * size]) * overshoot)
    return max(aim, size + 1, floor(size * (1 + NEIGHBOURS)))


def _next_between(found: Crossing) -> int:
    low, high, centre = found.below.batch_size, found.above.batch_size, found.in_flight
    ratio = high / low
    if found.above.failed or ratio <= 1 + NEIGHBOURS:
        # The curve has a cliff here, so interpolating is meaningless.
        wanted = round(low * sqrt(ratio))
    elif centre <= low * (1 + NEIGHBOURS / 2):
        wanted = floor(low * (1 + NEIGHBOURS))
    elif centre >= high / (1 + NEIGHBOURS / 2):
        wanted = ceil(high / (1 + NEIGHBOURS))
    else:
        wanted = round(centre)
    if ratio > 2:
        # On a bent curve, interpolation alone creeps up from one side.
        wanted = max(wanted, round(low * ratio**0.25))
    return min(max(wanted, low + 1), high - 1)
