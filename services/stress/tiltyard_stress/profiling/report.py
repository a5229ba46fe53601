"""This module formats a profile as a headline, an ASCII plot or CSV."""

import csv
import io
from collections.abc import Sequence

import numpy as np

from tiltyard_schemas.events.stress import Level, Profiled

WIDTH, HEIGHT = 60, 12
# The failure's text comes from the server, and a spreadsheet could run it as a formula.
CSV_COLUMNS = tuple(name for name in Level.model_fields if name not in ("failure", "budgeted"))


def as_csv(levels: Sequence[Level]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(CSV_COLUMNS)
    writer.writerows([getattr(level, name) for name in CSV_COLUMNS] for level in levels)
    return text.getvalue()


def draw_curve(levels: Sequence[Level], budget: float) -> str:
    """Plots mean latency against load, in ASCII so that any terminal or log can show it."""
    loads = [level.rate or level.batch_size for level in levels]
    means = [level.latency_mean for level in levels]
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
    for column, level in zip(columns, levels, strict=True):
        grid[row_of(level.latency_mean)][column] = "x" if level.failed else "o"

    unit = "in flight" if levels[0].rate is None else "requests a second"
    return "\n".join(
        [
            "  mean latency, s",
            *(
                f"{labels.get(row, ''):>8} |{''.join(grid[row])}".rstrip()
                for row in range(HEIGHT, -1, -1)
            ),
            f"{'':8} +{'-' * WIDTH}",
            f"{'':8}  0{unit:^{WIDTH - 9}}{max(loads):>8g}",
        ]
    )


def headline(result: Profiled) -> str:
    budget = f"Throughput at {result.budget_seconds:g} s"
    if result.throughput_at_least:
        return f"{budget}: at least {result.throughput_at_least:.4g} a second. {result.reason}"
    if result.throughput_at_budget is None:
        return f"{budget}: not measured. {result.reason}"
    line = f"{budget}: {result.throughput_at_budget:.4g} requests a second ({_interval(result)})."
    if result.cost_per_thousand_requests is not None:
        line += f" A thousand requests cost {result.cost_per_thousand_requests:.3g}."
    return line


def _interval(result: Profiled) -> str:
    """An end of the interval is missing if it lies beyond the loads that were measured."""
    low, high = result.ci_low, result.ci_high
    if low is None and high is None:
        return "too few samples for an interval"
    if low is None or high is None:
        return f"95% interval: {f'at least {low:.4g}' if high is None else f'at most {high:.4g}'}"
    return f"95% interval: {low:.4g} to {high:.4g}"
