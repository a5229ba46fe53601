"""The scorer's ratings."""

from tiltyard_schemas.envelope import Payload
from tiltyard_schemas.topics import Topic


class Rated(Payload, topic=Topic.RATINGS):
    """The latest rating of the submission that is the subject."""

    celo_rating: float
    ci_low: float
    ci_high: float
    num_battles: int
    num_wins: float
    num_simulated: int = 0
    """How many of its battles had a simulated vote."""

    @property
    def win_ratio(self) -> float | None:
        return self.num_wins / self.num_battles if self.num_battles else None
