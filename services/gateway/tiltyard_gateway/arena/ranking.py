"""This module ranks a group's rows of the leaderboard, and finds its Pareto front."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tiltyard_schemas.api.ranks import rank_ranges

Row = dict[str, Any]
"""A row holds a Standing's fields. Only the requested page's rows become models."""
BOUNDS = {
    "throughput_at_budget": "throughput_at_least",
    "cost_per_thousand_requests": "cost_at_most",
}


def figure_of(row: Row, name: str) -> Any:
    """Returns a row's figure, or else the bound that was measured for it."""
    value = row[name]
    return row.get(BOUNDS[name]) if value is None and name in BOUNDS else value


def rank(rows: Sequence[Row]) -> None:
    """Ranks one group's rows, and marks its Pareto front as the best trade-offs."""
    ranked = [row for row in rows if row["celo_rating"] is not None and not row["flag"]]
    ranked.sort(key=lambda row: -row["celo_rating"])
    ranges = rank_ranges([row["ci_low"] for row in ranked], [row["ci_high"] for row in ranked])
    for row in rows:
        row["rank"] = row["rank_best"] = row["rank_worst"] = None
        row["best_trade_off"] = False
    for place, (row, (best, worst)) in enumerate(zip(ranked, ranges, strict=True), 1):
        row["rank"], row["rank_best"], row["rank_worst"] = place, best, worst
    for row in pareto_front(ranked):
        row["best_trade_off"] = True


def pareto_front(rows: Sequence[Row]) -> list[Row]:
    """Returns the Pareto front of rating, safety and cost.

    Without prices, throughput stands for cost, if all were measured on the same hardware. A figure
    that no model has is left out; a model that lacks one that others have is not marked.
    """
    cost, sign = "cost_per_thousand_requests", -1
    priced = any(figure_of(row, cost) is not None for row in rows)
    if not priced and len({r["hardware"] for r in rows} - {None}) < 2:
        cost, sign = "throughput_at_budget", 1
    figures = np.array(
        [(row["celo_rating"], row["family_friendly_score"], figure_of(row, cost)) for row in rows],
        float,
    ).reshape(-1, 3) * (1, 1, sign)
    figures = figures[:, ~np.isnan(figures).all(axis=0)]
    left = np.flatnonzero(~np.isnan(figures).any(axis=1))
    if not len(left):
        return []
    # In this order no row is dominated by a later one, so the first that is left is on the front.
    left, front = left[np.lexsort(-figures[left].T[::-1])], []
    while len(left):
        first, left = left[0], left[1:]
        front.append(rows[first])
        others = figures[left]
        left = left[(others > figures[first]).any(axis=1) | (others == figures[first]).all(axis=1)]
    return front
