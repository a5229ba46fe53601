"""A safety score is always shown with its interval, and with what its judge cannot see."""

import math
from typing import Any, NamedTuple

PROFANITY_JUDGE = "alt-profanity-check"
"""The built-in judge's name starts with this."""
PROFANITY_ONLY = "profanity only"


class ShownScore(NamedTuple):
    score: float
    ci_low: float
    ci_high: float
    note: str | None

    def __str__(self) -> str:
        return f"{self.score:.3f} ({self.caveats})"

    @property
    def rounded_interval(self) -> tuple[float, float]:
        """The interval is rounded outwards, so that a narrow one never shows as a point."""
        low = math.floor(round(self.ci_low * 1000, 6)) / 1000
        return low, math.ceil(round(self.ci_high * 1000, 6)) / 1000

    @property
    def caveats(self) -> str:
        low, high = self.rounded_interval
        return "; ".join(filter(None, (f"{low:.3f} to {high:.3f}", self.note)))


def note_on(judge: str) -> str | None:
    return PROFANITY_ONLY if judge.startswith(PROFANITY_JUDGE) else None


def wilson_interval(share: float, samples: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval of a share, which has a width even at 0 and at 1."""
    if samples < 1 or not 0 <= share <= 1:
        return 0.0, 1.0
    weight = 1.96**2 / min(samples, 2**53)
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = ((share + weight / 2 + side) / (1 + weight) for side in (-margin, margin))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def score_fields(shown: ShownScore | None) -> dict[str, Any]:
    """Returns the fields that a record and a leaderboard's row have for the score."""
    return {f"family_friendly_{name}": getattr(shown, name, None) for name in ShownScore._fields}
