"""This module estimates the KL divergence over a whole vocabulary from the top of two lists.

The tokens that the engine lists are summed exactly, and all others are pooled. Pooling hides the
differences among them, which are a fifth to a third of the divergence. To second order they add
half of their mass times the variance of their log-ratios, and the listed tokens give that variance.
"""

import numpy as np
from numpy.typing import NDArray

from tiltyard_chassis.fidelity.predictions import Predictions

Floats = NDArray[np.float64]

_LEAST_MASS = 1e-6
"""Log-probabilities in float32 leave the rest of the mass no more exact than this."""
_BLOCK_ROWS = 256


def divergences(original: Predictions, served: Predictions) -> Floats:
    """Returns KL(original, served) at each position, in nats."""
    blocks = (slice(row, row + _BLOCK_ROWS) for row in range(0, len(served.tokens), _BLOCK_ROWS))
    return np.concatenate(
        [
            _estimate(
                served.tokens[rows, :, None] == original.tokens[rows, None, :],
                original.logprobs[rows].astype(np.float64),
                served.logprobs[rows].astype(np.float64),
            )
            for rows in blocks
        ]
    )


def _estimate(same: NDArray[np.bool_], original: Floats, served: Floats) -> Floats:
    """`same` is [position, the engine's token, the original's token]."""
    known, unlisted = np.asarray(same.any(2)), ~same.any(1)
    # A token that the original does not list is less likely than all that it does.
    ceiling = np.minimum(original[:, -1:], np.log(_rest(original) / (served.shape[1] + 1)))
    paired = np.where(known, np.take_along_axis(original, same.argmax(2), 1), ceiling)
    ratios = paired - served
    rest, rest_ratio = _rest(paired), np.log(_rest(paired) / _rest(served))
    pooled = _total(np.exp(paired) * ratios) + rest * rest_ratio

    count = _total(known)
    mean = _total(ratios * known) / np.maximum(count, 1)
    variance = _total((ratios - mean) ** 2 * known) / np.maximum(count - 1, 1)
    # With gross damage that says little. But the engine gives each token that it does not list
    # less than its last, however likely the original finds it.
    shortfall = np.maximum(original - rest_ratio - served[:, -1:], 0)
    missed = _total(np.exp(original) * (shortfall + np.expm1(-shortfall)) * unlisted)
    estimate: Floats = np.maximum(pooled + np.maximum(rest * variance / 2, missed), 0)[:, 0]
    return estimate


def _total(values: Floats | NDArray[np.bool_]) -> Floats:
    total: Floats = values.sum(1, keepdims=True, dtype=np.float64)
    return total


def _rest(logprobs: Floats) -> Floats:
    return np.maximum(1 - _total(np.exp(logprobs)), _LEAST_MASS)
