"""These events carry an app's own metrics, who was assigned to which arm, and what they show."""

from datetime import datetime
from typing import Annotated

from pydantic import Field, StringConstraints

from tiltyard_schemas.envelope import Lenient, Payload
from tiltyard_schemas.events.control import Direction, MetricName
from tiltyard_schemas.topics import Topic

MetricValue = Annotated[float, Field(ge=-1e15, le=1e15)]
Unit = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]


class FeedbackGiven(Payload, topic=Topic.FEEDBACK):
    """An app gives a named number. The subject is a completion's id, or a user's pseudonym.

    Only a completion's first value of each metric counts.
    """

    metric: MetricName
    value: MetricValue


class UsersAssigned(Payload, topic=Topic.FEEDBACK):
    """A gateway assigned these users to one arm. The subject is the experiment's or canary's key.

    Gateways may repeat a user, who still counts once.
    """

    step: int = Field(ge=0)
    arm: int = Field(ge=0)
    units: tuple[Unit, ...]
    """The first half of each user's pseudonym."""
    fell_back: bool = False
    """Whether the baseline answered one of these users' requests, because their arm could not."""


class ArmFigures(Lenient):
    users: int = 0
    """How many users the figures rest on."""
    mean: float | None = None
    """The mean over users of each user's own mean."""
    difference: float | None = None
    """The arm's mean minus the baseline's."""
    ci_low: float | None = None
    ci_high: float | None = None
    """The difference's 95% confidence sequence. It is null while there are too few users."""

    @property
    def direction(self) -> Direction | None:
        """Says which way the arm is shown to differ from the baseline, if it is."""
        if self.ci_low is None or self.ci_high is None:
            return None
        return "higher" if self.ci_low > 0 else "lower" if self.ci_high < 0 else None


class MetricFigures(Lenient):
    """Both ways to read a metric are worked out, with figures for each arm in order."""

    reporters: tuple[ArmFigures, ...]
    """These leave out the users who have no value."""
    everyone: tuple[ArmFigures, ...]
    """These count such users as 0."""
    uneven: bool = False
    """Whether one arm's users are clearly likelier to have a value than another's."""

    def arms(self, zero_if_missing: bool) -> tuple[ArmFigures, ...]:
        return self.everyone if zero_if_missing else self.reporters


class MetricsMeasured(Payload, topic=Topic.RATING_DETAILS):
    """This is what feedback shows of an experiment or a canary, under `metrics:` and its id."""

    users: tuple[tuple[int, ...], ...] = ()
    """How many users each arm had, at each step."""
    mismatched: bool = False
    """Whether those numbers clearly differ from the arms' weights."""
    metrics: dict[str, MetricFigures] = Field(default_factory=dict)
    fell_back: int = 0
    """How many users had a request that the baseline answered for their arm."""
    full: bool = False
    """Whether the latest step has as many users as are kept."""
    too_many_metrics: bool = False
    final: bool = False
    """Whether it is over, so that nothing will change these figures."""
    offset: int = 0
    """The figures rest on the records of `feedback` before this offset."""
    measured_at: datetime | None = None


class MetricTraced(Payload, topic=Topic.RATING_DETAILS):
    """These are a metric's past figures, under the subject of the latest ones, `/` and its name."""

    points: tuple[tuple[datetime, MetricFigures], ...] = ()


def metrics_subject(split_id: str) -> str:
    return f"metrics:{split_id}"


def trace_subject(split_id: str, metric: str) -> str:
    return f"{metrics_subject(split_id)}/{metric}"
