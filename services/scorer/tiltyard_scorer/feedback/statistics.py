"""These tests compare arms with the user as the unit, and may be read after every new value.

The interval is an asymptotic confidence sequence: the usual standard error, times Robbins's normal
mixture boundary in place of 1.96. It assumes no bound on the values.
"""

from collections.abc import Sequence
from math import lgamma, log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiltyard_schemas.events.feedback import ArmFigures

ALPHA = 0.05
MIXTURE_USERS = 100
"""The boundary is tightest at about 1,600 users in each of two arms, and wide under 100."""
MIN_USERS = 20
"""With fewer in either arm, a variance says too little for an interval."""
MISMATCH_ODDS = 1000
"""Arms whose sizes are as they should be are ever called mismatched once in this many splits."""
_MISMATCH_PRIOR = 100
_ROUNDING = 1e-12

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


class Sample(NamedTuple):
    """A sample has one row for each user in each step that the user was seen in."""

    user: Integers
    step: Integers
    arm: Integers
    value: Floats

    def where(self, kept: NDArray[np.bool_]) -> "Sample":
        return Sample(self.user[kept], self.step[kept], self.arm[kept], self.value[kept])

    def per_cell(self, steps: int, arms: int, weights: Floats | None = None) -> Floats:
        """Counts the rows of each step and arm, or sums their weights."""
        sums = np.bincount(self.step * arms + self.arm, weights, steps * arms)
        return sums.reshape(steps, arms).astype(np.float64)


def compare(sample: Sample, steps: int, arms: int) -> tuple[ArmFigures, ...]:
    """Compares each arm with the first. The risk of error is divided among the comparisons.

    Arms are compared within each step and the differences are averaged, since a plain mean would
    set the candidate's late users against the incumbent's early ones.
    """
    sizes = sample.per_cell(steps, arms)
    means = sample.per_cell(steps, arms, sample.value) / np.maximum(sizes, 1)
    residuals = sample.value - means[sample.step, sample.arm]
    squares = sample.per_cell(steps, arms, residuals**2)
    if steps == 1:
        users = sizes[0]
    else:
        users = np.bincount(np.unique(sample.user * arms + sample.arm) % arms, minlength=arms)
    plain = (sizes * means).sum(axis=0) / np.maximum(sizes.sum(axis=0), 1)
    found = [
        {"users": int(n), "mean": mean if n else None} for n, mean in zip(users, plain, strict=True)
    ]
    for arm in range(1, arms):
        pair = [0, arm]
        n, mean, square = sizes[:, pair], means[:, pair], squares[:, pair]
        information = n.prod(axis=1) / np.maximum(n.sum(axis=1), 1)
        if not (total := information.sum()):
            continue
        weights = information / total
        found[0]["mean"], found[arm]["mean"] = baseline, own = weights @ mean
        found[arm]["difference"] = difference = own - baseline
        variance = _variance(weights, n, mean, square)
        if steps > 1:
            variance *= _design_effect(sample, residuals, arm, weights, sizes)
        compared = np.minimum(n[information > 0].sum(axis=0), users[pair])
        if compared.min() >= MIN_USERS and sqrt(variance) > _ROUNDING * np.abs(mean).max():
            radius = sqrt(variance) * boundary(total, ALPHA / (arms - 1))
            found[arm] |= {"ci_low": difference - radius, "ci_high": difference + radius}
    return tuple(map(ArmFigures.model_validate, found))


def boundary(information: float, alpha: float) -> float:
    """Returns how many standard errors a mean of this many values ever strays, but for `alpha`."""
    ratio = information / MIXTURE_USERS
    return sqrt((1 + 1 / ratio) * (log(1 + ratio) - 2 * log(alpha)))


def _variance(weights: Floats, n: Floats, mean: Floats, square: Floats) -> float:
    """Returns the larger of Welch's variance and the one that holds if the arms are equal.

    With skewed values, a small arm that has drawn none from the tail fools the first, and one
    that has drawn an outlier fools the second.
    """
    size = np.maximum(n, 1)
    both = size.sum(axis=1)
    between = size.prod(axis=1) / both * (mean[:, 1] - mean[:, 0]) ** 2
    pooled = (square.sum(axis=1) + between) / (both - 1) * (1 / size).sum(axis=1)
    welch = (square / np.maximum(size - 1, 1) / size).sum(axis=1)
    return float(max(weights**2 @ pooled, weights**2 @ welch))


def _design_effect(
    sample: Sample, residuals: Floats, arm: int, weights: Floats, sizes: Floats
) -> float:
    """Returns the factor by which users who are in several steps raise the variance."""
    sign = (sample.arm == arm).astype(np.float64) - (sample.arm == 0)
    influence = sign * residuals * weights[sample.step] / sizes[sample.step, sample.arm]
    apart = influence @ influence
    by_user = np.bincount(sample.user, influence)
    return float(max(by_user @ by_user / apart, 1)) if apart else 1


def mismatched(counts: Sequence[Sequence[float]], shares: Sequence[Sequence[float]]) -> bool:
    """Says whether any step's counts are clearly not drawn with its shares.

    This is the Dirichlet-multinomial Bayes factor, a martingale while the shares are right.
    """
    limit = log(MISMATCH_ODDS * len(counts)) if counts else 0
    return any(_log_odds(*step) > limit for step in zip(counts, shares, strict=False))


def _log_odds(counts: Sequence[float], weights: Sequence[float]) -> float:
    total = sum(weights)
    odds = lgamma(_MISMATCH_PRIOR) - lgamma(_MISMATCH_PRIOR + sum(counts))
    for count, weight in zip(counts, weights, strict=True):
        if count:
            prior = _MISMATCH_PRIOR * weight / total
            odds += lgamma(prior + count) - lgamma(prior) - count * log(weight / total)
    return odds
