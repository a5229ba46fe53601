"""One submission's facts, and what follows from them: its attempt, status and due stages."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar, cast

from tiltyard_schemas.envelope import Event, Payload
from tiltyard_schemas.events.deploy import DEPLOY_STAGES, Deployed
from tiltyard_schemas.events.quantize import Artifact, Quantized
from tiltyard_schemas.events.stages import (
    Checkpoint,
    Failure,
    Outcome,
    Role,
    StageInterrupted,
    StageName,
    StageStarted,
)
from tiltyard_schemas.events.submission import SubmissionCreated
from tiltyard_schemas.events.teardown import TeardownBlocked, TornDown
from tiltyard_schemas.fold.control import Controls
from tiltyard_schemas.record import Status
from tiltyard_schemas.spec import SubmissionSpec

OutcomeT = TypeVar("OutcomeT", bound=Outcome)

FOLLOWS: dict[StageName, StageName | None] = {
    "quantize": None,
    "deploy": "quantize",
    "check": "deploy",
    "deploy-profiler": "check",
    "profile": "deploy-profiler",
    "safety": "check",
}
"""The stage whose success makes each stage due."""

ESSENTIAL: tuple[StageName, ...] = ("quantize", "deploy", "check")
"""A submission is `pending` until these have passed, and `failed` if one does not."""


@dataclass(slots=True)
class StageFacts:
    """One stage of one attempt."""

    outcome: Event[Outcome] | None = None
    started: datetime | None = None
    last_started: datetime | None = None
    starts: int = 0
    open: bool = False
    """The last start was not put down cleanly: it is running, or it crashed."""
    unclean: int = 0
    """Starts since the last checkpoint that were not put down cleanly."""
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)


_NOT_BEGUN = StageFacts()


class Submission:
    """Live: it changes as the state takes in events. Events may arrive before its creation does."""

    def __init__(self, submission_id: str, controls: Controls) -> None:
        self.id = submission_id
        self.controls = controls
        self.spec: SubmissionSpec
        self.submitted: datetime
        self.exists = False
        self.blocked: TeardownBlocked | None = None
        self.torn_down = False
        self._retries: set[tuple[int, str | None]] = set()
        self._stages: dict[tuple[int, StageName], StageFacts] = {}

    def apply(self, event: Event[Payload]) -> None:
        match event.data:
            case SubmissionCreated(attempt=1) as created:
                if not self.exists:
                    self.spec, self.submitted, self.exists = created.spec, event.time, True
            case SubmissionCreated() as retry:
                if self.exists and retry.spec == self.spec:
                    self._retries.add((retry.attempt, retry.retry_token))
            case StageStarted() as start:
                facts = self._facts(start.attempt, start.stage)
                if start.start > facts.starts:
                    facts.starts, facts.open = start.start, True
                    facts.unclean += 1
                    facts.started, facts.last_started = facts.started or event.time, event.time
            case StageInterrupted() as end:
                facts = self._facts(end.attempt, end.stage)
                if facts.open and end.start == facts.starts:
                    facts.open, facts.unclean = False, max(0, facts.unclean - 1)
            case Checkpoint() as checkpoint:
                facts = self._facts(checkpoint.attempt, checkpoint.stage)
                if checkpoint.key not in facts.checkpoints:
                    facts.checkpoints[checkpoint.key] = checkpoint
                    facts.unclean = 0
            case Outcome() as outcome:
                facts = self._facts(outcome.attempt, outcome.stage)
                facts.outcome = facts.outcome or cast(Event[Outcome], event)
            case TeardownBlocked() as blocked:
                self.blocked = blocked
            case TornDown():
                self.torn_down = True

    def _facts(self, attempt: int, stage: StageName) -> StageFacts:
        return self._stages.setdefault((attempt, stage), StageFacts())

    def facts(self, stage: StageName, attempt: int | None = None) -> StageFacts:
        """Of the current attempt, unless another is named. To be read, not changed."""
        return self._stages.get((attempt or self.attempt, stage), _NOT_BEGUN)

    @property
    def attempt(self) -> int:
        attempt = 1
        while self._retries and (failure := self._failure(attempt)):
            if (attempt + 1, failure.token) not in self._retries:
                break
            attempt += 1
        return attempt

    def _failure(self, attempt: int) -> Failure | None:
        for stage in ESSENTIAL:
            outcome = self.facts(stage, attempt).outcome
            if outcome is None:
                return None
            if isinstance(outcome.data, Failure):
                return outcome.data
        return None

    @property
    def failure(self) -> Failure | None:
        """What failed the current attempt."""
        return self._failure(self.attempt)

    def outcome(self, stage: StageName) -> Outcome | None:
        event = self.facts(stage).outcome
        return event.data if event else None

    def result(self, stage: StageName, kind: type[OutcomeT]) -> OutcomeT | None:
        """The stage's outcome, if it is of this kind."""
        outcome = self.outcome(stage)
        return outcome if isinstance(outcome, kind) else None

    def reached(self, stage: StageName) -> bool:
        """Whether the stage applies to this submission, and all that it follows has passed."""
        if stage == "safety" and not self.spec.chats:
            return False
        if stage == "deploy-profiler" and self.spec.submission_type == "blend":
            return False
        before = FOLLOWS[stage]
        return before is None or self.passed(before)

    def passed(self, stage: StageName) -> bool:
        outcome = self.outcome(stage)
        return outcome is not None and not isinstance(outcome, Failure) and self.reached(stage)

    def due(self, stage: StageName) -> bool:
        """Whether there is work to do on the stage. Accepting a teardown cancels all work."""
        return not self.controls.teardown and self.reached(stage) and self.outcome(stage) is None

    @property
    def status(self) -> Status:
        if self.controls.teardown:
            return "torndown" if self.torn_down else "tearing_down"
        if self.failure:
            return "failed"
        if not self.passed("check"):
            return "pending"
        if self.controls.holds:
            return "protected"
        return "inactive" if self.controls.deactivation else "deployed"

    @property
    def serving(self) -> bool:
        """Whether it answers chat, or scores for others."""
        return self.status in ("deployed", "inactive", "protected")

    @property
    def quantized(self) -> Quantized | None:
        return self.result("quantize", Quantized)

    @property
    def artifact(self) -> Artifact | None:
        quantized = self.quantized
        return quantized.artifact if quantized else None

    def deployed(self, role: Role = "serving") -> Deployed | None:
        return self.result(DEPLOY_STAGES[role], Deployed)

    @property
    def needs(self) -> tuple[str, ...]:
        """The submissions that must be serving before this one can be checked and scored."""
        quantized = self.quantized
        named = (quantized.reward_model, quantized.guard_model) if quantized else ()
        return (*self.spec.members, *filter(None, named))

    @property
    def wanted_roles(self) -> tuple[Role, ...]:
        """The deployments that should exist now. Any other is deleted."""
        if self.controls.teardown or self.failure or self.artifact is None:
            return ()
        if self.due("deploy-profiler") or self.due("profile"):
            return ("serving", "profiler")
        return ("serving",)

    @property
    def idle_since(self) -> datetime | None:
        """When the grace period before teardown began: once deactivated, and held by nobody."""
        controls = self.controls
        if controls.teardown or controls.holds or not controls.deactivation:
            return None
        return max(filter(None, (controls.deactivation.time, controls.released)))
