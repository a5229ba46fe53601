"""The routes of canaries, feedback and metrics take and return these types."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tiltyard_schemas.api.chat import ShortText, UserId
from tiltyard_schemas.completion_ids import is_completion_id
from tiltyard_schemas.envelope import Lenient
from tiltyard_schemas.events.control import Direction, GuardMetric, MetricName, Reason
from tiltyard_schemas.events.feedback import ArmFigures, MetricValue
from tiltyard_schemas.fold.splits import CanaryStatus
from tiltyard_schemas.spec import SubmissionId
from tiltyard_schemas.strict import Strict

MetricVerdict = Literal["baseline", "undecided", "higher", "lower", "better", "worse"]


class PromoteOptions(Strict):
    reason: Reason | None = None
    alias: SubmissionId
    share: float = Field(1, gt=0, le=1)
    """The share of the alias's users that the submission gets. Under 1, it is a canary."""
    metric: MetricName | None = None
    """The canary is rolled back once this metric shows it to be worse."""
    better: Direction | None = None
    """Which way the metric is better."""
    zero_if_missing: bool = False
    """Count a user who has no value of the metric as 0."""
    force: bool = False
    """Promote it although its canary on this alias was rolled back."""

    @model_validator(mode="after")
    def _whole_guard(self) -> Self:
        if self.metric is None:
            if self.better or self.zero_if_missing:
                raise ValueError("better and zero_if_missing describe a metric; name it too")
        elif self.better is None:
            raise ValueError("the metric needs a direction; set better to higher or lower")
        elif self.share == 1:
            raise ValueError("a metric guards only a canary; give a share under 100% too")
        return self

    @property
    def guard(self) -> GuardMetric | None:
        if not (self.metric and self.better):
            return None
        return GuardMetric(
            metric=self.metric, better=self.better, zero_if_missing=self.zero_if_missing
        )


class Feedback(Strict):
    metric: MetricName
    value: MetricValue
    """A number. True and false are 1 and 0."""
    completion_id: str | None = Field(None, max_length=200)
    """The `id` of a chat completion. Only its first value of each metric counts."""
    user: UserId | None = None
    """In place of `completion_id`: the `user` that the app sends with chat requests."""
    id: ShortText | None = None
    """With `user`: a key, such as a session's id. Feedback that repeats it counts once."""

    @field_validator("completion_id")
    @classmethod
    def _is_ours(cls, given: Any) -> Any:
        if given is not None and not is_completion_id(given):
            raise ValueError("it is not from this gateway; send a completion's whole `id`")
        return given

    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        if bool(self.completion_id) == bool(self.user):
            raise ValueError("give either completion_id or user")
        if self.completion_id and self.id:
            raise ValueError("a completion's feedback counts once without an id; leave it out")
        return self


class FeedbackReceipt(Lenient):
    subject: str
    """What it is stored under: the completion's id, or the user's pseudonym."""


class Traffic(Lenient):
    """This says how an experiment's or a canary's users are divided, for each arm in order."""

    shares: tuple[float, ...]
    users: tuple[int, ...]
    """How many users each arm has had. For a canary, since its share last changed."""
    metrics: tuple[str, ...]
    """The metrics that its users have values of."""
    warnings: tuple[str, ...]


class CanaryRecord(Lenient):
    alias: str
    incumbent: str
    candidate: str
    share: float
    """The candidate's share. Once the canary is over, its last one."""
    shares: tuple[float, ...]
    """Its share at each step so far."""
    guard: GuardMetric | None
    status: CanaryStatus
    reason: str | None
    """Why it stopped."""
    traffic: Traffic | None = None
    """A list of aliases leaves this out."""


class ArmMetric(ArmFigures):
    submission_id: str
    verdict: MetricVerdict
    """It is `better` or `worse` only where the metric's direction is known."""


class MetricPoint(Lenient):
    time: datetime
    arms: tuple[ArmMetric, ...]


class MetricReport(Lenient):
    """The intervals hold together, in 95% of experiments, however often they are read."""

    metric: str
    better: Direction | None
    zero_if_missing: bool
    arms: tuple[ArmMetric, ...]
    warnings: tuple[str, ...]
    measured_at: datetime | None
    """When the figures last changed."""
    final: bool
    """Whether the experiment or canary is over, and its figures will not change."""
    history: tuple[MetricPoint, ...] | None = None
    """If asked for: the figures at up to 100 earlier times, oldest first, and then the latest."""
