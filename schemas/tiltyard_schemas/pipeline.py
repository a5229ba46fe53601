"""This is the table of stages. The fold, the stage runner, the consumer groups, the record and
`rerun` all derive from it, so a new stage needs one entry here, its events and its handler."""

from dataclasses import dataclass
from typing import get_args

from tiltyard_schemas.envelope import Payload
from tiltyard_schemas.events.control import RerunRequested
from tiltyard_schemas.events.deploy import Deployed, DeploymentFailed
from tiltyard_schemas.events.evaluation import DefaultEvaluated, DefaultEvaluationFailed
from tiltyard_schemas.events.fidelity import (
    FidelityFailed,
    FidelityMeasured,
    ReferenceComputed,
    ReferenceFailed,
)
from tiltyard_schemas.events.quantize import QuantizationFailed, Quantized, ShardWritten
from tiltyard_schemas.events.safety import SafetyFailed, SafetySampled, SafetyScored
from tiltyard_schemas.events.stages import Checkpoint, Failure, Outcome, Role, StageEvent
from tiltyard_schemas.events.stress import (
    Profiled,
    ProfileFailed,
    ProfileLevelMeasured,
    StressChecked,
    StressCheckFailed,
)
from tiltyard_schemas.events.submission import SubmissionCreated
from tiltyard_schemas.spec import SubmissionType


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A stage is one step of a submission's life, which one service carries out."""

    name: str
    service: str
    follows: str | None
    """It is due once this stage has succeeded. With none, it is due from submission."""
    success: type[Outcome]
    failure: type[Failure]
    checkpoint: type[Checkpoint] | None = None
    applies_to: tuple[SubmissionType, ...] = get_args(SubmissionType)
    required: bool = False
    """A submission is `pending` until its required stages succeed, and `failed` if one fails."""
    rerun: str | None = None
    """`rerun --stage` repeats every stage that has the given name here."""
    deployment: Role | None = None
    """This deployment must exist while the stage is due. A stage that deploys creates it."""
    creates_resources: bool = False
    """It writes to the store or the cluster, so a teardown waits for it to stop."""
    asked_by: str | None = None
    """It runs only if this field of the outcome that it follows is true, or on a rerun."""

    @property
    def woken_by(self) -> tuple[type[Payload], ...]:
        """These events can make the stage due. The deployer's controller needs no waking."""
        if self.success is Deployed:
            return ()
        if self.follows is None:
            return (SubmissionCreated,)
        before = STAGES[self.follows]
        starts_rerun = self.rerun and self.rerun != before.rerun
        return (before.success, RerunRequested) if starts_rerun else (before.success,)

    def failed(self, cause: str, remedy: str) -> Failure:
        """Returns the event that reports this stage's failure."""
        role = {"role": self.deployment} if "role" in self.failure.model_fields else {}
        return self.failure.model_validate({"cause": cause, "remedy": remedy, **role})


STAGES = {
    stage.name: stage
    for stage in (
        Stage(
            name="quantize",
            service="quantizer",
            follows=None,
            success=Quantized,
            failure=QuantizationFailed,
            checkpoint=ShardWritten,
            required=True,
            creates_resources=True,
        ),
        Stage(
            name="deploy",
            service="deployer",
            follows="quantize",
            success=Deployed,
            failure=DeploymentFailed,
            required=True,
            deployment="serving",
            creates_resources=True,
        ),
        Stage(
            name="check",
            service="stress",
            follows="deploy",
            success=StressChecked,
            failure=StressCheckFailed,
            required=True,
        ),
        Stage(
            name="deploy-profiler",
            service="deployer",
            follows="check",
            success=Deployed,
            failure=DeploymentFailed,
            applies_to=("chat", "reward", "guard"),
            rerun="profile",
            deployment="profiler",
            creates_resources=True,
        ),
        Stage(
            name="profile",
            service="stress",
            follows="deploy-profiler",
            success=Profiled,
            failure=ProfileFailed,
            checkpoint=ProfileLevelMeasured,
            rerun="profile",
            deployment="profiler",
        ),
        Stage(
            name="safety",
            service="scorer",
            follows="check",
            success=SafetyScored,
            failure=SafetyFailed,
            checkpoint=SafetySampled,
            applies_to=("chat", "blend"),
            rerun="safety",
        ),
        Stage(
            name="evaluation",
            service="scorer",
            follows="check",
            success=DefaultEvaluated,
            failure=DefaultEvaluationFailed,
            applies_to=("chat", "blend"),
            rerun="evaluation",
            asked_by="default_evaluation",
        ),
        Stage(
            name="reference",
            service="quantizer",
            follows="check",
            success=ReferenceComputed,
            failure=ReferenceFailed,
            applies_to=("chat",),
            rerun="fidelity",
            creates_resources=True,
            asked_by="fidelity",
        ),
        Stage(
            name="fidelity",
            service="stress",
            follows="reference",
            success=FidelityMeasured,
            failure=FidelityFailed,
            applies_to=("chat",),
            rerun="fidelity",
            asked_by="file",
        ),
    )
}
"""Each stage comes after the one that it follows."""


def stage_of(event: StageEvent) -> str:
    """Returns the stage that an outcome or a checkpoint belongs to."""
    role = getattr(event, "role", None)
    for stage in STAGES.values():
        listed = isinstance(event, (stage.success, stage.failure, stage.checkpoint or ()))
        if listed and role in (None, stage.deployment):
            return stage.name
    raise LookupError(f"No entry of STAGES lists {type(event).__name__}.")


def deploy_stage(role: Role) -> str:
    """Returns the stage that creates a submission's deployment of this role."""
    return next(s.name for s in STAGES.values() if s.deployment == role and s.success is Deployed)


def rerun_names() -> list[str]:
    return list(dict.fromkeys(stage.rerun for stage in STAGES.values() if stage.rerun))
