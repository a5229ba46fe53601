"""This module decides when a running level of the adaptive search has enough requests.

A level's weight in the figure falls with its distance from the crossing, and it gets that share of
the requests. So nearly all of the server's time goes to the two levels beside the crossing.
"""

from collections.abc import Sequence
from math import ceil, sqrt

from tiltyard_schemas.events.stress import Budget, Level
from tiltyard_stress.profiling.curve import (
    FLATTEST,
    crossing,
    margin_of,
    seconds_of,
    throughput_shift,
    tightest,
    wide_slope,
)
from tiltyard_stress.profiling.pooling import pooled
from tiltyard_stress.profiling.search import NEIGHBOURS, Search, are_neighbours, effective_requests

FAR_ROUNDS, NEAR_ROUNDS, FULL_ROUNDS = 2, 3, 8
"""Requests in flight together share their luck, so a level needs rounds as well as requests."""
BRIEF_SECONDS = 2
"""A level that costs less than this goes on for its full rounds."""
FAR_OVER = 1.5


def has_enough(visit: Level, visits: Sequence[Level], search: Search) -> bool:
    """Tells whether a running visit to a level can stop, given the visits before it."""
    size, elapsed = visit.batch_size, visit.seconds or 0
    levels = pooled([*visits, visit])
    level = next(each for each in levels if each.batch_size == size)
    budget = tightest(level, search.budgets)
    seconds, margin = seconds_of(level, budget), margin_of(level, budget)
    gap, rounds = abs(budget.seconds - seconds), (visit.requests or 0) // size

    # Other levels may follow, so only one that may be the crossing gets most of the time left.
    share = 0.2 if margin is not None and gap > 4 * margin else 0.7
    if elapsed >= share * search.seconds_left(visits):
        return True
    # A percentile allows one failure in a hundred, and a short level cannot tell if it had more.
    is_unclear = level.failed in (1, 2) and (level.requests or 0) < 100 * level.failed
    if is_unclear and any(each.percentile for each in search.budgets):
        return False
    # One failure alone can put a short level's mean far over.
    if size > 1 and seconds > FAR_OVER * budget.seconds and level.failed not in (1, 2):
        return True
    # If the heaviest level allowed is within the budgets, it is the result.
    is_brief, is_last = elapsed < BRIEF_SECONDS, size == search.max_batch_size
    if margin is None or rounds < (FULL_ROUNDS if is_brief or is_last else FAR_ROUNDS):
        return False
    if len(levels) == 1 and seconds < 0.9 * budget.seconds:
        return True
    if size == 1 and seconds >= budget.seconds and gap > margin:
        return rounds >= NEAR_ROUNDS
    return _has_its_share(level, levels, budget, search)


def _has_its_share(level: Level, levels: Sequence[Level], budget: Budget, search: Search) -> bool:
    size, requests = level.batch_size, level.requests or 0
    seconds, margin = seconds_of(level, budget), margin_of(level, budget) or 0
    found = crossing(levels, search.budgets)
    if found and are_neighbours(found) and level in (found.below, found.above):
        budget, centre, slope = found.budget, found.in_flight, found.slope(margins=1)
        margin = margin_of(level, budget) or 0
        weight = found.share if level == found.above else 1 - found.share
        # It makes up for what its neighbour lacks, but past a point a return there is cheaper.
        worth = max(effective_requests(found), requests / max(weight, 1e-9) / 1.2)
    else:
        gap, spacing = abs(budget.seconds - seconds), max(1, NEIGHBOURS * size)
        slope = max(wide_slope(level, levels, budget) or seconds / size, FLATTEST * seconds / size)
        centre = max(1, size + (budget.seconds - seconds) / slope)
        # A few requests can make a level look further from the crossing than it is.
        possible = min(1 - (gap - margin) / slope / spacing, 0.5 if gap < margin else 0.2)
        weight = max(1 - gap / slope / spacing, possible, 0)
        if weight == 0:
            return True
        worth = requests / weight

    error = margin / slope / centre if slope > 0 else 0
    if not budget.on_mean_latency:
        error *= throughput_shift(level, levels)
        error += (level.latency_margin or 0) / level.latency_mean
    # The weights of the two levels sum to one, so if each meets this, the squares of their weighted
    # errors sum to no more than the square of the precision.
    error *= sqrt(weight)
    # A level is measured in whole rounds, so the nearest count will do.
    worth += size / 2
    return (
        requests // size >= max(NEAR_ROUNDS, ceil(FULL_ROUNDS * weight))
        and error * sqrt(search.evidence_wanted(centre)) <= search.precision
        and worth >= search.requests_wanted(centre, budget, error)
    )
