"""These functions estimate a mean or a percentile of latencies, with its 95% margin."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import fdtrc, stdtrit

from tiltyard_schemas.events.stress import Measurement

MAX_BLOCKS = 20
CHANCE = 0.002


def percentiles(seconds: Sequence[float], ranks: Sequence[float]) -> list[float]:
    """Returns percentiles, by linear interpolation between order statistics."""
    return [float(value) for value in np.percentile(seconds, ranks)]


def estimate_mean(seconds: ArrayLike, in_flight: int, *, cautious: bool = True) -> Measurement:
    """Estimates the mean of latencies that were sent in this order, `in_flight` at a time.

    Concurrent requests are correlated, and the server's speed drifts, so 600 latencies may hold no
    more evidence than 10. The margin therefore comes from the means of a few long blocks of whole
    rounds (batch means), and it needs two rounds. It is at least that of independent samples.

    That margin is itself noisy. So unless `cautious`, the samples count as independent while their
    blocks differ no more than chance allows.
    """
    values = np.asarray(seconds, dtype=float)
    count, mean, rounds = len(values), float(values.mean()), len(values) // in_flight
    if rounds < 2:
        return Measurement(seconds=mean)
    blocks = min(rounds, MAX_BLOCKS)
    starts = np.arange(blocks) * rounds // blocks * in_flight
    sizes = np.diff(starts, append=count)
    means = np.add.reduceat(values, starts) / sizes
    variance, freedom = max(means.var(ddof=1) / blocks, values.var(ddof=1) / count), blocks - 1
    within = ((values - np.repeat(means, sizes)) ** 2).sum()
    if not cautious and within > 0:
        ratio = (sizes * (means - mean) ** 2).sum() / freedom / (within / (count - blocks))
        if fdtrc(freedom, count - blocks, ratio) > CHANCE:
            variance, freedom = values.var(ddof=1) / count, count - 1
    return Measurement(seconds=mean, margin=float(stdtrit(freedom, 0.975) * np.sqrt(variance)))


def estimate_percentile(
    seconds: Sequence[float], rank: float, in_flight: int, *, cautious: bool = True
) -> Measurement:
    """The margin of the share of requests below the percentile is read off in seconds (Woodruff).

    With too few requests beyond it, the slowest says little, so the margin is twice the spread that
    was seen below.
    """
    values = np.asarray(seconds)
    value = float(np.percentile(values, rank))
    counted = estimate_mean(values < value, in_flight, cautious=cautious).margin
    if counted is None:
        return Measurement(seconds=value)
    reach = 100 * max(counted, 1.96 * np.sqrt(rank * (100 - rank) / len(values)) / 100)
    low, high = np.percentile(values, [max(rank - reach, 0), min(rank + reach, 100)])
    margin = max(value - low, high - value) if rank + reach < 100 else 2 * (value - low)
    return Measurement(seconds=value, margin=float(margin))
