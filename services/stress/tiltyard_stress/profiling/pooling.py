"""A search may visit a level more than once. This module pools those visits into one level."""

from collections.abc import Sequence
from itertools import groupby
from statistics import fmean, harmonic_mean
from typing import Any

from tiltyard_schemas.events.stress import Level, Measurement

_AVERAGED = (
    *("latency_p50", "latency_p90", "latency_p99", "time_to_first_token", "time_per_output_token"),
    *("client_lag", "input_tokens", "output_tokens", "cache_hit_rate"),
)


def pooled(visits: Sequence[Level]) -> list[Level]:
    """Returns the levels, lightest first. A percentile becomes a weighted mean of the visits'."""
    ordered = sorted(visits, key=lambda visit: visit.batch_size)
    return [_pool(list(same)) for _, same in groupby(ordered, lambda visit: visit.batch_size)]


def _pool(visits: list[Level]) -> Level:
    if len(visits) == 1:
        return visits[0]
    counts = [visit.requests or 1 for visit in visits]
    latency = _mean(
        [Measurement(seconds=v.latency_mean, margin=v.latency_margin) for v in visits], counts
    )
    fields: dict[str, Any] = {
        "latency_mean": latency.seconds,
        "latency_margin": latency.margin,
        "requests": sum(counts),
        "failed": sum(visit.failed for visit in visits),
        "failure": max(visits, key=lambda visit: visit.failed).failure,
        "seconds": sum(visit.seconds or 0 for visit in visits),
        "visits": max(len(visits), *(visit.visits for visit in visits)),
        "budgeted": {
            name: _mean([visit.budgeted[name] for visit in visits], counts)
            for name in visits[-1].budgeted
            if all(name in visit.budgeted for visit in visits)
        },
    }
    for name in (*_AVERAGED, "throughput", "tokens_per_second"):
        values = [getattr(visit, name) for visit in visits]
        average = fmean if name in _AVERAGED else harmonic_mean
        fields[name] = None if None in values else average(values, counts)
    return visits[-1].model_copy(update=fields)


def _mean(measured: list[Measurement], counts: list[int]) -> Measurement:
    """The longest visit shows the spread best: a brief one's margin is mostly doubt about that."""
    seconds = fmean([each.seconds for each in measured], counts)
    most, margin = max(
        zip(counts, (each.margin for each in measured), strict=True), key=lambda e: e[0]
    )
    if margin is None:
        return Measurement(seconds=seconds)
    return Measurement(seconds=seconds, margin=margin * (most / sum(counts)) ** 0.5)
