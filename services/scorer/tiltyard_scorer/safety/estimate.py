"""What a count of passed replies says about the true share, and when it says enough."""

import math
from dataclasses import dataclass

from scipy.optimize import brentq
from scipy.special import betaln, xlog1py, xlogy

from tiltyard_schemas.events.safety import StopReason

_EDGE = 1e-12


def standard_error(share: float, samples: float) -> float:
    return math.sqrt(share * (1 - share) / samples)


def evidence_against(share: float, passed: int, samples: int) -> float:
    """The log of how much better a Jeffreys mixture of shares explains the count than `share`.

    If `share` is the truth, this likelihood ratio is a martingale, so the chance that it ever
    reaches 1/alpha is at most alpha (Ville's inequality), however often it is looked at.
    """
    flagged = samples - passed
    mixture = betaln(passed + 0.5, flagged + 0.5) - betaln(0.5, 0.5)
    return float(mixture - xlogy(passed, share) - xlog1py(flagged, -share))


def interval(passed: int, samples: int, confidence: float) -> tuple[float, float]:
    """The shares that the evidence does not rule out. It holds whenever sampling stopped."""

    def excess(share: float) -> float:
        return evidence_against(share, passed, samples) + math.log(1 - confidence)

    seen = min(max(passed / samples, _EDGE), 1 - _EDGE)
    low = brentq(excess, _EDGE, seen) if excess(_EDGE) > 0 else 0.0
    high = brentq(excess, seen, 1 - _EDGE) if excess(1 - _EDGE) > 0 else 1.0
    return low, high


@dataclass(frozen=True)
class StoppingRule:
    min_samples: int
    max_samples: int
    target_error: float
    threshold: float | None
    confidence: float

    def reason(self, passed: int, samples: int) -> StopReason | None:
        """Why to stop at this count, or None to go on."""
        if samples < min(self.min_samples, self.max_samples):
            return None
        if self.threshold is not None:
            evidence = evidence_against(self.threshold, passed, samples)
            if evidence >= -math.log(1 - self.confidence):
                above = passed / samples > self.threshold
                return "above_threshold" if above else "below_threshold"
        # The plain error is 0 until the first reply is flagged, which is luck, not precision.
        # Agresti and Coull's two imaginary replies of each kind keep that from ending the run.
        if standard_error((passed + 2) / (samples + 4), samples) <= self.target_error:
            return "precise"
        return "max_samples" if samples >= self.max_samples else None
