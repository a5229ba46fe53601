"""The scorer's tallies and ratings, and the reaper's advice."""

from datetime import datetime
from typing import Literal

from pydantic import Field, JsonValue

from tiltyard_schemas.envelope import Part, Payload
from tiltyard_schemas.topics import Topic

RatingFlag = Literal["unbeaten", "winless", "disconnected"]

Z_95 = 1.959964
"""How many standard errors a 95% interval reaches to each side."""


class Rated(Payload, topic=Topic.RATINGS):
    """The latest rating of the submission that is the subject."""

    celo_rating: float
    """Bradley-Terry on the Elo scale: 400 points are odds of 10 to 1."""
    ci_low: float
    ci_high: float
    """The 95% interval of its standing among the serving submissions of its group."""
    num_battles: int
    num_wins: float
    """A tie is half a win."""
    num_simulated: int = 0
    """How many of its battles had a simulated vote."""
    flag: RatingFlag | None = None
    """Why the votes do not pin it down. Its rating is then a placeholder, with a wide interval."""
    difference_errors: dict[str, float] = Field(default_factory=dict)
    """The standard error of its difference from its group's leaders, and from its fellow arms."""

    @property
    def win_ratio(self) -> float | None:
        return self.num_wins / self.num_battles if self.num_battles else None

    @property
    def standard_error(self) -> float:
        return (self.ci_high - self.ci_low) / (2 * Z_95)

    def difference_error(self, other_id: str, other: "Rated") -> float:
        """Where the fit gave none, the most that it can be."""
        return self.difference_errors.get(other_id, self.standard_error + other.standard_error)


class Unrated(Payload, topic=Topic.RATINGS):
    """Every vote of the submission that is the subject was voided, so it has no rating again."""


class RatingPoint(Part):
    time: datetime
    num_battles: int
    celo_rating: float
    ci_low: float
    ci_high: float


class RatingDetailed(Payload, topic=Topic.RATING_DETAILS):
    """What lies behind the rating of the submission that is the subject."""

    history: tuple[RatingPoint, ...] = ()
    """A point each time that its battles had grown by a fifth, and the latest."""
    opponents: dict[str, tuple[int, int, int]] = Field(default_factory=dict)
    """Its wins, losses and ties against each submission that was submitted before it."""


class Tallied(Payload, topic=Topic.TALLIES):
    """A submission's absolute counts in one partition of `battles`. The subject is `ID/PARTITION`.

    A pair is counted under the later of its two submissions, so a long reign grows no record.
    """

    opponents: dict[str, tuple[int, int, int, int]]
    """Wins, losses, ties, and how many of them all were simulated."""
    offset: int
    """It counts the records before this one."""
    voidings: int
    """It leaves out the votes of this many `VotesVoided` events."""


class StraysSentHome(Payload, topic=Topic.TALLIES):
    """Keeps a replay from sending strays again. The subject is a partition of `battles`."""

    offset: int
    """Every misplaced vote before this one has been copied to its home partition."""


class RetirementAdvised(Payload, topic=Topic.RESULTS):
    """In advice-only mode: the policy would retire the submission, or no longer would."""

    reason: str | None
    """Null withdraws the advice."""
    evidence: dict[str, JsonValue] | None = None
