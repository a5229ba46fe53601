"""A submission's attempt, status and due stages are derived from the facts in its events."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from math import inf
from typing import TypeVar, cast

from tiltyard_schemas.envelope import Event, Payload
from tiltyard_schemas.events.checks import MAX_CHECKS, CheckRecord, CheckReported
from tiltyard_schemas.events.deploy import Allocated, Deployed, HealthChanged, Queued
from tiltyard_schemas.events.quantize import Artifact, Quantized
from tiltyard_schemas.events.ratings import RetirementAdvised
from tiltyard_schemas.events.safety import SafetyScored
from tiltyard_schemas.events.stages import (
    Checkpoint,
    Failure,
    Outcome,
    Role,
    StageEvent,
    StageInterrupted,
    StageStarted,
)
from tiltyard_schemas.events.stress import Profiled
from tiltyard_schemas.events.submission import SubmissionCreated
from tiltyard_schemas.events.teardown import (
    DeploymentRemoved,
    RequestObserved,
    TeardownBlocked,
    TornDown,
)
from tiltyard_schemas.fold.allocations import DeploymentOwner
from tiltyard_schemas.fold.claims import Claims, SharedEngine
from tiltyard_schemas.fold.control import Controls
from tiltyard_schemas.fold.summary import Span, Summary
from tiltyard_schemas.pipeline import STAGES, deploy_stage
from tiltyard_schemas.record import Status
from tiltyard_schemas.spec import SubmissionSpec

OutcomeT = TypeVar("OutcomeT", bound=Outcome)


@dataclass(slots=True)
class StageFacts:
    """These facts describe one run of one stage of one attempt."""

    outcome: Event[Outcome] | None = None
    started: datetime | None = None
    last_started: datetime | None = None
    starts: int = 0
    open: bool = False
    """The last start has not ended cleanly: it is running, or it crashed."""
    unclean: tuple[int, ...] = ()
    """These starts came after the last checkpoint, and did not end cleanly."""
    queued: Event[Queued] | None = None
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)


_NOT_BEGUN = StageFacts()


class Submission(DeploymentOwner):
    """A submission changes in place as events are applied. They may arrive before its creation."""

    def __init__(
        self,
        submission_id: str,
        controls: Controls,
        find: Callable[[str], "Submission | None"] = lambda _: None,
        claims: Claims | None = None,
    ) -> None:
        super().__init__(submission_id)
        self.find = find
        """This looks up another submission by its id."""
        self.claims = claims or Claims()
        self.controls = controls
        self.spec: SubmissionSpec
        self.submitted: datetime
        self.exists = False
        self.blocked: TeardownBlocked | None = None
        self.blocked_remedies: tuple[str, ...] = ()
        """The remedy of each report that its teardown was blocked."""
        self.torn_down = False
        self.advice: RetirementAdvised | None = None
        self.checks: dict[str, CheckRecord] = {}
        self._observed: dict[str, datetime] = {}
        self._retries: set[tuple[int, str | None]] = set()
        self._stages: dict[tuple[int, str, int], StageFacts] = {}

    def apply(self, event: Event[Payload]) -> None:
        match event.data:
            case SubmissionCreated(attempt=1) as created:
                if not self.exists:
                    self.spec, self.submitted, self.exists = created.spec, event.time, True
            case SubmissionCreated() as retry:
                if self.exists and retry.spec == self.spec:
                    self._retries.add((retry.attempt, retry.retry_token))
            case StageStarted() as start:
                facts = self._facts(start, start.stage)
                if start.start > facts.starts:
                    facts.starts, facts.open = start.start, True
                    facts.unclean += (start.start,)
                    facts.started, facts.last_started = facts.started or event.time, event.time
            case StageInterrupted() as end:
                facts = self._facts(end, end.stage)
                facts.open = facts.open and end.start != facts.starts
                facts.unclean = tuple(each for each in facts.unclean if each != end.start)
            case Checkpoint() as checkpoint:
                facts = self._facts(checkpoint, checkpoint.stage)
                if checkpoint.key not in facts.checkpoints:
                    facts.checkpoints[checkpoint.key] = checkpoint
                    facts.unclean = ()
            case Outcome() as outcome:
                facts = self._facts(outcome, outcome.stage)
                facts.outcome = facts.outcome or cast(Event[Outcome], event)
            case Queued() as queued:
                facts = self._facts(queued, deploy_stage(queued.role))
                # One that waited for the budget may go on to wait for the machine.
                if not facts.queued or (queued.shortage and not facts.queued.data.shortage):
                    facts.queued = cast(Event[Queued], event)
            case Allocated() as allocation if not self.torn_down:
                self.allocate(allocation, event.time)
            case DeploymentRemoved() as removed:
                self.end_allocation(removed.deployment, event.time)
            case HealthChanged() as health:
                self.change_health(health)
            case RetirementAdvised() as advice:
                self.advice = advice if advice.reason else None
            case CheckReported(check=name) as report if not self.refuses_check(name):
                self.checks[name] = CheckRecord(
                    **dict(report), source=event.source, time=event.time
                )
            case RequestObserved(request=request):
                self._observed.setdefault(request, event.time)
            case TeardownBlocked() as blocked:
                self.blocked = blocked
                self.blocked_remedies += (blocked.remedy,)
            case TornDown():
                self.torn_down = True
                for period in self.periods:
                    period.until = period.until or event.time
                for facts in self._stages.values():
                    facts.checkpoints.clear()

    def refuses_check(self, name: str) -> tuple[str, str] | None:
        """Returns a cause and a remedy, if a report of this outside check would have no effect."""
        if name in self.checks or len(self.checks) < MAX_CHECKS:
            return None
        return f"{self.id} has {MAX_CHECKS} checks already.", "Add the figures to one of those."

    def _facts(self, event: StageEvent, stage: str) -> StageFacts:
        return self._stages.setdefault((event.attempt, stage, event.run), StageFacts())

    def facts(self, stage: str, attempt: int | None = None, run: int | None = None) -> StageFacts:
        """Returns read-only facts, by default of the stage's current attempt and run."""
        key = (attempt or self.attempt, stage, run or self.run(stage))
        return self._stages.get(key, _NOT_BEGUN)

    def every_run(self) -> list[tuple[str, StageFacts]]:
        """Returns the facts of every stage, attempt and run."""
        return [(stage, facts) for (_, stage, _), facts in self._stages.items()]

    def run(self, stage: str) -> int:
        return 1 + self.controls.reruns.count(STAGES[stage].rerun)

    @property
    def attempt(self) -> int:
        attempt = 1
        while self._retries and (failure := self._failure(attempt)):
            if (attempt + 1, failure.token) not in self._retries:
                break
            attempt += 1
        return attempt

    def _first_unpassed(self, attempt: int) -> StageFacts | None:
        """Returns the facts of the first required stage that is unfinished or has failed."""
        for stage in STAGES.values():
            if stage.required and self.spec.submission_type in stage.applies_to:
                facts = self.facts(stage.name, attempt)
                if facts.outcome is None or isinstance(facts.outcome.data, Failure):
                    return facts
        return None

    def _failure(self, attempt: int) -> Failure | None:
        facts = self._first_unpassed(attempt)
        return cast(Failure, facts.outcome.data) if facts and facts.outcome else None

    @property
    def failure(self) -> Failure | None:
        """This is the failure that ended the current attempt, if any."""
        return self._failure(self.attempt)

    def outcome(self, stage: str) -> Outcome | None:
        event = self.facts(stage).outcome
        return event.data if event else None

    def result(self, stage: str, kind: type[OutcomeT]) -> OutcomeT | None:
        """Returns the stage's outcome of this kind, from the latest run that has one."""
        for run in range(self.run(stage), 0, -1):
            event = self.facts(stage, run=run).outcome
            if event and isinstance(event.data, kind):
                return event.data
        return None

    def reached(self, stage: str) -> bool:
        """A stage is reached if it applies to this submission, and all before it have passed."""
        entry = STAGES[stage]
        applies = self.spec.submission_type in entry.applies_to and not self.skips(stage)
        return applies and (entry.follows is None or self.passed(entry.follows))

    def skips(self, stage: str) -> bool:
        """A stage that is skipped, or that nothing asked for, applies once a rerun asks for it."""
        entry = STAGES[stage]
        if entry.rerun in self.controls.reruns:
            return False
        if entry.rerun in self.spec.skipped:
            return True
        if entry.asked_by and entry.follows:
            return not getattr(self.outcome(entry.follows), entry.asked_by, False)
        return False

    def passed(self, stage: str) -> bool:
        outcome = self.outcome(stage)
        return outcome is not None and not isinstance(outcome, Failure) and self.reached(stage)

    def due(self, stage: str) -> bool:
        """A stage is due from when it is reached until its outcome, or a teardown."""
        return not self.ended and self.reached(stage) and self.outcome(stage) is None

    @property
    def ended(self) -> bool:
        """Its teardown was accepted. TornDown is final even where releases disagree on that."""
        return self.torn_down or self.controls.teardown is not None

    @property
    def status(self) -> Status:
        if self.ended:
            return "torndown" if self.torn_down else "tearing_down"
        if unpassed := self._first_unpassed(self.attempt):
            return "failed" if unpassed.outcome else "pending"
        if self.controls.holds:
            return "protected"
        return "inactive" if self.controls.deactivation else "deployed"

    @property
    def serving(self) -> bool:
        """Says whether it answers chat requests, or scores for other submissions."""
        return self.status in ("deployed", "inactive", "protected")

    @property
    def serves_or_will(self) -> bool:
        return self.serving or self.status == "pending"

    @property
    def unhealthy(self) -> str | None:
        """Says why its serving deployment does not answer, if it should be answering."""
        if self.ended:
            return None
        engine = self.engine
        if not (self.health or (engine and engine.health)):
            return None
        if not (deployed := self.deployed()) or self.failure:
            return None
        # On a shared engine, its own reports are about its adapter.
        own = self.reported_fault(self.spec.endpoint or deployed.deployment)
        return (engine and engine.reported_fault(engine.id)) or own

    @property
    def outage(self) -> str | None:
        """Says why its turns may fail: its own engine, or a model that it needs, does not answer.

        Only `unhealthy` calls for a repair of its engine.
        """
        if self.unhealthy or not self.serving:
            return self.unhealthy
        if fault := self._reward_fault():
            return f"Its {fault}."
        for member in filter(None, map(self.find, self.members)):
            if fault := member._fault():
                return f"Its member {member.id} is {fault}."
            if fault := member._reward_fault():
                return f"Its member {member.id}'s {fault}."
        return None

    def _fault(self) -> str | None:
        if not self.serving:
            return self.status
        return f"unhealthy: {self.unhealthy.removesuffix('.')}" if self.unhealthy else None

    def _reward_fault(self) -> str | None:
        quantized = self.quantized
        reward = self.find(quantized.reward_model) if quantized and quantized.reward_model else None
        fault = reward._fault() if reward else None
        return f"reward model {reward.id} is {fault}" if reward and fault else None

    @property
    def quantized(self) -> Quantized | None:
        return self.result("quantize", Quantized)

    @property
    def artifact(self) -> Artifact | None:
        quantized = self.quantized
        return quantized.artifact if quantized else None

    def deployed(self, role: Role = "serving") -> Deployed | None:
        return self.result(deploy_stage(role), Deployed)

    @property
    def placement(self) -> str | None:
        """This names the shared engine of this attempt, if it was placed on one."""
        name = self.claims.placement(self.id, self.attempt)
        # A deployer of 0.1.0 that led at the same moment gave it an engine of its own.
        if name and (deployed := self.deployed()) and deployed.deployment != name:
            return None
        return name

    @property
    def engine(self) -> SharedEngine | None:
        name = self.placement
        return self.claims.engines.get(name) if name else None

    @property
    def serving_allocation(self) -> Allocated | None:
        """This is what its serving engine holds now, whether that is shared or its own."""
        held = (self.engine or self).allocations.values()
        return next((each for each in held if each.role == "serving"), None)

    def spans(self, *, ended_shares_only: bool = False) -> tuple[Span, ...]:
        """Returns all the GPU time that it pays for."""
        return (*self.summary.spans, *self.claims.spans(self.id, ended_only=ended_shares_only))

    @property
    def needs(self) -> tuple[str, ...]:
        """These submissions must be serving before this one can be checked and scored."""
        quantized = self.quantized
        named = (quantized.reward_model, quantized.guard_model) if quantized else ()
        return (*self.members, *filter(None, named))

    @property
    def members(self) -> tuple[str, ...]:
        """These are the ids of a blend's members."""
        return (self.quantized and self.quantized.members) or self.spec.members

    @property
    def wanted_roles(self) -> tuple[Role, ...]:
        """The deployments of these roles should exist now. Any other is deleted."""
        if self.ended or self.failure or self.artifact is None:
            return ()
        in_use = (s.deployment for s in STAGES.values() if s.deployment and self.due(s.name))
        roles: list[Role] = ["serving", *in_use]
        return tuple(dict.fromkeys(roles))

    @property
    def timer_requests(self) -> list[Event[Payload]]:
        """Each of these requests restarted the time after which the submission expires."""
        controls = self.controls
        return [e for e in (controls.deactivation, controls.reactivated, controls.released) if e]

    def observed_at(self, request: Event[Payload]) -> float:
        """Returns the POSIX time at which the reaper first saw it; infinity until it has."""
        time = self._observed.get(request.digest.hex())
        return time.timestamp() if time else inf

    @property
    def idle_since(self) -> float | None:
        """The grace period began at this POSIX time, once it was deactivated and held by nobody."""
        if self.ended or self.controls.holds or not self.controls.deactivation:
            return None
        return max(map(self.observed_at, self.timer_requests))

    @property
    def group(self) -> str:
        return self.spec.group

    @property
    def chats(self) -> bool:
        return self.spec.chats

    @property
    def summary(self) -> Summary:
        spec, artifact = self.spec, self.artifact
        safety, profile = self.result("safety", SafetyScored), self.result("profile", Profiled)
        return Summary(
            self.submitted,
            spec.submission_type,
            spec.group,
            spec.model_name,
            spec.developer_uid,
            spec.labels,
            tuple(period.span for period in self.periods),
            artifact.num_parameters if artifact else None,
            safety.shown if safety else None,
            profile.throughput_3p7s if profile else None,
            profile.throughput_at_budget if profile else None,
            profile.hardware if profile else None,
            profile.cost_per_thousand_requests if profile else None,
            profile.throughput_3p7s_at_least if profile else None,
            profile.throughput_at_least if profile else None,
            profile.cost_at_most if profile else None,
        )
