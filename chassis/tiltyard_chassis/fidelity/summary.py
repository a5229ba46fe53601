"""This module turns two models' predictions into a record's `fidelity`."""

from math import exp, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiltyard_chassis.fidelity import UnmeasurableError
from tiltyard_chassis.fidelity.divergence import Floats, divergences
from tiltyard_chassis.fidelity.predictions import Predictions, repeated_tokens
from tiltyard_schemas.events.fidelity import Fidelity, FidelityFlag

USUAL_LIMITS = {
    "none": 0.01,
    "w8a8": 0.15,
    "fp8": 0.15,
    "w8a8-calibrated": 0.06,
    "w4a16": 1.0,
    "w4a16-calibrated": 0.4,
}
"""A model is flagged above these. Each is several times what the profile costs a model of 135M
parameters, and larger models lose less."""
_ADAPTER_MARGIN = 1.1
"""Rounding can undo part of a weak adapter by chance, so the base must be clearly the closer."""
_STRONG_ADAPTER = 0.25
"""A strong adapter moves predictions by this share of the engine's distance from the base."""


class _Mean(NamedTuple):
    value: float
    margin: float
    """Half the width of its 95% interval."""


def compare(
    original: Predictions,
    served: Predictions,
    *,
    profile: str,
    text: str,
    base: Predictions | None = None,
) -> Fidelity:
    """All three are of the same sequences. `base` is the original without its adapter."""
    conversation = conversations_of(served.sequences)
    count = len(np.unique(conversation[conversation >= 0]))
    if count < 2:
        raise UnmeasurableError(
            "The engine's window is too short to tell the conversations apart.",
            "Raise max_input_tokens.",
        )
    each = divergences(original, served)
    kl = _mean(each, conversation)
    same = _mean((original.tokens[:, 0] == served.tokens[:, 0]).astype(float), conversation)
    flag: FidelityFlag | None = "damaged" if kl.value > USUAL_LIMITS.get(profile, np.inf) else None
    base_kl = None
    if base is not None:
        from_base = divergences(base, served)
        base_kl = _mean(from_base, conversation).value
        effect = _mean(divergences(original, base), conversation).value
        if effect > _STRONG_ADAPTER * base_kl:
            # The right adapter brings the engine closer than the base by about its whole effect.
            excess = _mean(each - from_base + effect / 4, conversation)
        else:
            excess = _mean(each - _ADAPTER_MARGIN * from_base, conversation)
        flag = "wrong_adapter" if excess.value > max(excess.margin, 1e-4) else flag
    # A divergence is positive and skewed, so its interval is symmetric in its logarithm.
    factor = exp(kl.margin / kl.value) if kl.value else 1
    tokens = int((conversation >= 0).sum())
    return Fidelity(
        kl=kl.value,
        kl_ci_low=kl.value / factor,
        kl_ci_high=kl.value * factor,
        top1_agreement=same.value,
        # Where every token agrees there is no spread, and the rule of three applies.
        top1_ci_low=max(same.value - max(same.margin, 3 / tokens), 0),
        top1_ci_high=min(same.value + max(same.margin, 3 / tokens), 1),
        tokens=tokens,
        conversations=count,
        text=text,
        base_kl=base_kl,
        flag=flag,
    )


def conversations_of(sequences: list[list[int]]) -> NDArray[np.int64]:
    """Returns each position's conversation, or -1 if it repeats an earlier one's position."""
    return np.concatenate(
        [
            np.where(np.arange(1, len(each)) > repeated_tokens(each, sequences[:index]), index, -1)
            for index, each in enumerate(sequences)
        ]
    )


def _mean(values: Floats, conversation: NDArray[np.int64]) -> _Mean:
    """Tokens of one conversation err together, so the jackknife leaves out whole conversations."""
    from scipy.special import stdtrit

    counted = conversation >= 0
    _, groups = np.unique(conversation[counted], return_inverse=True)
    sums, sizes = np.bincount(groups, values[counted]), np.bincount(groups)
    without = (sums.sum() - sums) / (sizes.sum() - sizes)
    error = sqrt((len(sums) - 1) * without.var())
    return _Mean(float(sums.sum() / sizes.sum()), error * float(stdtrit(len(sums) - 1, 0.975)))
