"""This module turns a profile's levels into its result, with warnings about its accuracy."""

from collections.abc import Iterator, Sequence

from tiltyard_schemas.events.stress import (
    REFERENCE_SECONDS,
    Budget,
    ConversationProfile,
    Level,
    Profiled,
    heaviest_within,
)
from tiltyard_stress.profiling.curve import (
    bracket,
    crossing,
    seconds_of,
    throughput_at_budget,
    tightest,
)
from tiltyard_stress.profiling.pooling import pooled
from tiltyard_stress.profiling.search import Search, wanted_batch_size
from tiltyard_stress.profiling.workload import Workload

TOLERABLE_LAG = 0.05
"""Client lag above this share of a level's mean latency gets a warning."""


def profile_result(
    visits: Sequence[Level],
    search: Search,
    workload: Workload,
    *,
    hardware: str,
    price_per_hour: float | None,
) -> Profiled:
    curve, budgets = _curve(visits), search.budgets
    found = crossing(curve, budgets)
    throughput = found.throughput if found else None
    low, high = found.interval if found else (None, None)
    usual = budgets == (Budget(seconds=search.budget),)
    return Profiled(
        latencies=tuple(_with_cost(level, price_per_hour) for level in curve or visits),
        hardware=hardware,
        budget_seconds=search.budget,
        budgets=() if usual else budgets,
        limited_by=found.budget.statistic if found else None,
        throughput_at_budget=throughput,
        ci_low=low,
        ci_high=high,
        reason=None if found else _why_not_measured(curve, budgets),
        throughput_3p7s=throughput_at_budget(curve, REFERENCE_SECONDS),
        cost_per_thousand_requests=cost_per_thousand(price_per_hour, throughput),
        input_tokens=workload.input_tokens,
        output_tokens=workload.output_tokens,
        best_of=workload.best_of,
        warnings=(
            *level_warnings(curve or visits),
            *_search_warnings(curve, search),
            *_budget_warnings(budgets, workload.best_of),
        ),
    )


def conversation_result(
    visits: Sequence[Level], search: Search, source: str, cache_hit_rate: float | None
) -> ConversationProfile:
    curve = _curve(visits)
    found, within = (
        crossing(curve, search.budgets),
        heaviest_within(curve or visits, search.budgets),
    )
    low, high = found.interval if found else (None, None)
    return ConversationProfile(
        source=source,
        latencies=tuple(curve or visits),
        throughput_at_budget=found.throughput if found else None,
        ci_low=low,
        ci_high=high,
        throughput_at_least=within.throughput if within and not found else None,
        cache_hit_rate=cache_hit_rate,
    )


def deciding_level(visits: Sequence[Level], search: Search) -> Level:
    """Returns the level that weighs most in the figure, or else the lightest."""
    levels = _curve(visits) or visits
    found = crossing(_curve(visits), search.budgets)
    return found.nearest if found else heaviest_within(levels, search.budgets) or levels[0]


def cost_per_thousand(price_per_hour: float | None, throughput: float | None) -> float | None:
    if price_per_hour is None or not throughput:
        return None
    return price_per_hour / 3600 / throughput * 1000


def describe(level: Level) -> str:
    """Returns a one-line summary for the log."""
    failed = f", {level.failed} failed" if level.failed else ""
    return (
        f"{_load(level)}: mean latency {level.latency_mean:.3g} s, "
        f"{level.throughput:.3g} requests a second, from {level.requests} requests{failed}"
    )


def level_warnings(levels: Sequence[Level]) -> Iterator[str]:
    for level in levels:
        if level.failed:
            yield (
                f"With {_load(level)}, {level.failed} of {level.requests} requests failed. "
                f"{level.failure}"
            )
        if level.client_lag and level.client_lag > TOLERABLE_LAG * level.latency_mean:
            yield (
                f"With {_load(level)}, the client is a bottleneck: it ran "
                f"{level.client_lag * 1000:.1f} ms late, so the server is faster than shown. "
                "Give the client a core of its own."
            )


def _budget_warnings(budgets: Sequence[Budget], best_of: int) -> Iterator[str]:
    if best_of > 1 and any(each.metric != "latency" for each in budgets):
        yield (
            f"With best_of {best_of}, a user sees nothing until the best reply is picked. The "
            "budgets on tokens hold for the server's stream, and only latency says what users wait."
        )


def _curve(visits: Sequence[Level]) -> list[Level]:
    """Past its capacity an open loop has no steady state, so no curve runs through its levels."""
    return pooled([level for level in visits if level.rate is None])


def _load(level: Level) -> str:
    return f"{level.batch_size} in flight" if level.rate is None else f"{level.rate:g} a second"


def _with_cost(level: Level, price_per_hour: float | None) -> Level:
    cost = cost_per_thousand(price_per_hour, level.throughput)
    return level.model_copy(update={"cost_per_thousand_requests": cost})


def _why_not_measured(curve: Sequence[Level], budgets: Sequence[Budget]) -> str:
    below, above = bracket(curve, budgets)
    if (level := above or below) is None:
        return "An open loop measures the rates that it is given, and does not look for the budget."
    budget = tightest(level, budgets)
    seconds, limit = f"{seconds_of(level, budget):.3g} s", f"the budget of {budget.seconds:g} s"
    if above is None:
        return (
            f"The {budget.statistic} is still {seconds} with {_load(level)}, the heaviest load "
            f"measured, which is under {limit}."
        )
    if level.failed:
        return f"Requests fail even with {_load(level)}, the lightest load measured."
    load = "One request alone takes" if level.batch_size == 1 else f"{_load(level)} take"
    named = "" if budget.on_mean_latency else f" ({budget.statistic})"
    return f"{load} {seconds}{named}, which is over {limit}."


def _search_warnings(curve: Sequence[Level], search: Search) -> Iterator[str]:
    if curve and not search.batches and (wanted := wanted_batch_size(curve, search)):
        yield (
            f"The search ended before it could measure {wanted} in flight as it meant to, so its "
            "result is coarser than was asked for."
        )
    for budget in search.budgets:
        if curve and not any(level.measurement(budget) for level in curve):
            yield f"These replies have no {budget.statistic}, so that budget was not applied."
