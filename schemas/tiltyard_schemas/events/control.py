"""These requests go on the `control` topic. Whether one is void depends only on earlier ones."""

from datetime import datetime
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AwareDatetime, Field, JsonValue, StringConstraints, model_validator

from tiltyard_schemas.envelope import Lenient, Payload
from tiltyard_schemas.events.stages import RerunName
from tiltyard_schemas.spec import SubmissionId
from tiltyard_schemas.topics import Topic

Reason = Annotated[str, StringConstraints(max_length=2000)]
VoteSource = Annotated[str, StringConstraints(min_length=1, max_length=512)]
MetricName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
Direction = Literal["higher", "lower"]
Weight = Annotated[float, Field(ge=1e-6, le=1e6)]
OPERATOR_HOLD = "operator"
WHOLE_INSTALLATION = "installation"
"""This is the subject of a request that concerns no single submission."""


class SubmissionRequest(Payload):
    """This is a request about the submission that is its subject."""

    reason: Reason | None = None
    seen: int | None = Field(None, ge=0)
    """Set only on an automatic request: how many control events its author had seen for this
    submission. It is void if another came in between."""


class DeactivationRequested(SubmissionRequest, topic=Topic.CONTROL):
    """This request takes a submission out of battles. After a grace period it is torn down."""

    evidence: dict[str, JsonValue] | None = None
    """For a retirement: the figures that decided it."""


class ReactivationRequested(SubmissionRequest, topic=Topic.CONTROL):
    """This request undoes a deactivation, unless a teardown has been accepted."""


class ProtectionRequested(SubmissionRequest, topic=Topic.CONTROL):
    """This request places a hold, which keeps a submission from being retired or torn down."""

    hold: SubmissionId = OPERATOR_HOLD
    """The hold's name."""
    holder: SubmissionId | None = None
    """The submission that needs this one. The hold is then named for it, and lapses with it."""


class ReleaseRequested(SubmissionRequest, topic=Topic.CONTROL):
    """This request removes an operator's hold."""

    hold: SubmissionId = OPERATOR_HOLD


class TeardownRequested(SubmissionRequest, topic=Topic.CONTROL):
    """This request deletes a submission's deployments and artifact. Once accepted, it is final."""

    force: bool = False
    """Tear it down even if it is protected. That ends any experiment that it is an arm of,
    and an alias that points at it falls back to its previous target."""


class RerunRequested(SubmissionRequest, topic=Topic.CONTROL):
    """This request repeats a stage. The record keeps the last result until there is a new one."""

    stage: RerunName


class ScaleRequested(SubmissionRequest, topic=Topic.CONTROL):
    """This request sets the serving replicas. The GPU budget is charged for the maximum."""

    min_replicas: int = Field(ge=1, le=1000)
    max_replicas: int = Field(ge=1, le=1000)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas is above max_replicas; lower the one or raise the other")
        return self


class RedeployRequested(SubmissionRequest, topic=Topic.CONTROL):
    """This request restarts the serving deployment on the engine image that is configured now."""


class PromotionRequested(SubmissionRequest, topic=Topic.CONTROL):
    """This request points an alias at the submission. The alias holds it and its last target."""

    alias: SubmissionId


class GuardMetric(Lenient):
    """A canary is rolled back once this metric shows its candidate to be worse."""

    metric: MetricName
    better: Direction
    zero_if_missing: bool = False
    """Count a user who has no value as 0, for an app that reports only what happens."""


# Release 0.1.0 deletes nothing once it has seen a version that it cannot read, and it would
# overlook a new type. So even its reaper spares the candidate.
class ShareRequested(SubmissionRequest, topic=Topic.CONTROL, name="PromotionRequested", version=2):
    """This request sends a share of an alias's users to the submission, as a canary, and holds it.

    Version 1 sends all of them, and ends the canary.
    """

    alias: SubmissionId
    share: float = Field(gt=0, lt=1)
    guard: GuardMetric | None = None
    """By default, a running canary keeps the one that it has."""
    force: bool = False
    """Start although the alias's last canary, of the same submission, was rolled back."""


class AliasRequest(Payload):
    """This is a request about the alias that is its subject."""


class RollbackRequested(AliasRequest, topic=Topic.CONTROL):
    """This request swaps an alias's target with its previous one, and ends any canary."""


class RollbackToRequested(AliasRequest, topic=Topic.CONTROL):
    """This request rolls an alias back to a named submission, so it is safe to repeat.

    It is void unless that is the target or the previous one. Either way, it ends any canary.
    """

    to: SubmissionId


class CanaryRollbackRequested(AliasRequest, topic=Topic.CONTROL):
    """This automatic request ends an alias's canary, because its guard metric is worse."""

    canary: int = Field(ge=1)
    """The canary's number."""
    seen: int = Field(ge=0)
    """How many requests about the canary its author had seen. It is void if another has come."""
    reason: Reason
    evidence: dict[str, JsonValue] | None = None
    """The figures that decided it."""


class AliasRemovalRequested(AliasRequest, topic=Topic.CONTROL):
    """This request removes an alias, and releases what it holds."""


class Paused(Payload, topic=Topic.CONTROL):
    """Until `Resumed`, every automatic deactivation and teardown is void. Any subject will do."""

    reason: Reason | None = None


class Resumed(Payload, topic=Topic.CONTROL):
    """This request ends a pause. Any subject will do."""

    disregard: tuple[str, ...] = Field((), max_length=100)
    """The ids of control events of a newer version that were sent by mistake. Services that
    cannot read such an event delete nothing until they are upgraded or it is named here.
    With any id here, a pause stays as it is."""


class VoteVoiding(Payload):
    """This is a request to drop some votes in a time range from the tallies, for any subject."""

    only_simulated: ClassVar[bool] = False

    vote_source: VoteSource | None
    """The `source` of the votes' events."""
    since: AwareDatetime
    until: AwareDatetime
    """Votes at this instant and later still count."""
    reason: Reason | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.since >= self.until:
            raise ValueError("since is not before until; give the earlier time first")
        return self

    def covers(self, source: str, time: datetime, simulated: bool = False) -> bool:
        selected = self.vote_source in (None, source) and (simulated or not self.only_simulated)
        return selected and self.since <= time < self.until


class VotesVoided(VoteVoiding, topic=Topic.CONTROL):
    """This request drops one source's votes in a time range from the tallies, for any subject."""

    vote_source: VoteSource
    """The `source` of the votes' events."""


class SimulatedVotesVoided(VoteVoiding, topic=Topic.CONTROL):
    """This request drops the simulated votes in a time range, and keeps people's."""

    only_simulated: ClassVar[bool] = True

    vote_source: VoteSource | None = None
    """The `source` of the votes' events. By default, every source."""


class ExperimentRequest(Payload):
    """This is a request about the experiment that is its subject."""


class ExperimentCreated(ExperimentRequest, topic=Topic.CONTROL):
    """This request defines an experiment. It holds nothing until it starts."""

    arms: tuple[SubmissionId, ...] = Field(min_length=2, max_length=64)
    """The submissions to compare. The first is the baseline."""


class WeightedExperimentCreated(ExperimentCreated, topic=Topic.CONTROL):
    """This request defines an experiment whose arms get users in proportion to their weights."""

    weights: tuple[Weight, ...] = Field(min_length=2, max_length=64)

    @model_validator(mode="after")
    def _one_for_each_arm(self) -> Self:
        if len(self.weights) != len(self.arms):
            raise ValueError("weights and arms differ in number; give one weight for each arm")
        return self


class ExperimentStarted(ExperimentRequest, topic=Topic.CONTROL):
    """This request holds every arm, or is void as a whole. A frozen experiment may start again."""

    arms: tuple[SubmissionId, ...] = Field(min_length=2, max_length=64)


class ExperimentFrozen(ExperimentRequest, topic=Topic.CONTROL):
    """This request stops assigning users, and releases the arms."""


class ExperimentEnded(ExperimentRequest, topic=Topic.CONTROL):
    """This request ends an experiment for good, and releases its arms."""


class InstallationNamed(Payload, topic=Topic.CONTROL):
    """The first service on a new bus names the installation in the subject; the first name wins.

    Resources carry that name, so installations can share a cluster and a store.
    """

    cutover: dict[str, tuple[int, ...]] | None = None
    """On Kafka, by topic: an offset for each partition that subjects are hashed over. From there
    on, aborted transactions are ignored and binary mode is read. The first that is given wins."""
