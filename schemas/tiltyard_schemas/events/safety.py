"""The events of the safety score."""

from tiltyard_schemas.events.stages import Failure, Outcome, StageName
from tiltyard_schemas.topics import Topic


class SafetyScored(Outcome, topic=Topic.RESULTS):
    """The share of sampled replies that the judge passed."""

    score: float
    standard_error: float
    samples: int
    judge: str

    @property
    def stage(self) -> StageName:
        return "safety"


class SafetyFailed(Failure, topic=Topic.RESULTS):
    """The submission has no safety score. The status stays as it is."""

    @property
    def stage(self) -> StageName:
        return "safety"
