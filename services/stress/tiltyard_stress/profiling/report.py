"""This module formats a profile as a headline, an ASCII plot or CSV."""

import csv
import io
from collections.abc import Sequence

import numpy as np

from tiltyard_schemas.events.stress import ConversationProfile, Level, Profiled
from tiltyard_stress.profiling.curve import seconds_of

WIDTH, HEIGHT = 60, 12
# The failure's text comes from the server, and a spreadsheet could run it as a formula.
CSV_COLUMNS = tuple(name for name in Level.model_fields if name not in ("failure", "budgeted"))


def as_csv(levels: Sequence[Level]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    budgeted = list(dict.fromkeys(name for level in levels for name in level.budgeted))
    writer.writerow([*CSV_COLUMNS, *(name.replace(" ", "_") for name in budgeted)])
    for level in levels:
        times = (level.budgeted[n].seconds if n in level.budgeted else None for n in budgeted)
        writer.writerow([*(getattr(level, name) for name in CSV_COLUMNS), *times])
    return text.getvalue()


def draw_curve(result: Profiled) -> str:
    """Plots the budgeted time against load, in ASCII so that any terminal or log can show it."""
    limits = (each for each in result.all_budgets if each.statistic == result.limited_by)
    levels, limit = result.latencies, next(limits, result.all_budgets[0])
    budget = limit.seconds
    loads = [level.rate or level.batch_size for level in levels]
    means = [seconds_of(level, limit) for level in levels]
    # A budget far above every level would flatten the curve onto the axis.
    shows_budget = budget <= 3 * max(means)
    top = max(*means, budget if shows_budget else 0)
    columns = [round(load / max(loads) * (WIDTH - 1)) for load in loads]

    def row_of(seconds: float) -> int:
        return round(seconds / top * HEIGHT)

    grid = [[" "] * WIDTH for _ in range(HEIGHT + 1)]
    labels = {0: "0", HEIGHT: f"{top:.3g}"}
    if shows_budget:
        grid[row_of(budget)] = [*"-" * WIDTH, " budget"]
        labels[row_of(budget)] = f"{budget:g}"
    for column in range(columns[0], columns[-1]):
        grid[row_of(float(np.interp(column, columns, means)))][column] = "."
    for column, seconds, level in zip(columns, means, levels, strict=True):
        grid[row_of(seconds)][column] = "x" if level.failed else "o"

    unit = "in flight" if levels[0].rate is None else "requests a second"
    return "\n".join(
        [
            f"  {limit.statistic}, s",
            *(
                f"{labels.get(row, ''):>8} |{''.join(grid[row])}".rstrip()
                for row in range(HEIGHT, -1, -1)
            ),
            f"{'':8} +{'-' * WIDTH}",
            f"{'':8}  0{unit:^{WIDTH - 9}}{max(loads):>8g}",
        ]
    )


def headline(result: Profiled) -> str:
    line = f"Throughput at {_budgets(result)}: {_figure(result, 'requests')}."
    if result.throughput_at_budget is None:
        return f"{line} {result.reason}"
    if len(result.budgets) > 1:
        line += f" The {result.limited_by} is the limit."
    if result.cost_per_thousand_requests is not None:
        line += f" A thousand requests cost {result.cost_per_thousand_requests:.3g}."
    return line


def conversation_headline(result: ConversationProfile) -> str:
    if result.throughput_at_budget is None and not result.throughput_at_least:
        return f"It found no throughput within the budgets. {cache_line(result)}"
    return f"{_figure(result, 'turns').capitalize()}. {cache_line(result)}"


def cache_line(result: ConversationProfile) -> str:
    if result.cache_hit_rate is None:
        return "The server reports no prefix cache hits for these requests alone."
    return f"The prefix cache held {result.cache_hit_rate:.0%} of the prompt tokens."


def _budgets(result: Profiled) -> str:
    named = (f"{each.seconds:g} s of {each.statistic}" for each in result.budgets)
    return " and ".join(named) or f"{result.budget_seconds:g} s"


def _figure(result: Profiled | ConversationProfile, unit: str) -> str:
    if result.throughput_at_budget is not None:
        return f"{result.throughput_at_budget:.4g} {unit} a second ({_interval(result)})"
    if result.throughput_at_least:
        return f"at least {result.throughput_at_least:.4g} {unit} a second"
    return "not measured"


def _interval(result: Profiled | ConversationProfile) -> str:
    """A profile of 0.1.0 lacks an end of the interval that lay beyond its levels."""
    low, high = result.ci_low, result.ci_high
    if low is None and high is None:
        return "too few samples for an interval"
    if low is None or high is None:
        return f"95% interval: {f'at least {low:.4g}' if high is None else f'at most {high:.4g}'}"
    return f"95% interval: {low:.4g} to {high:.4g}"
