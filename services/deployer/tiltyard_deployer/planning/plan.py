"""The deployer decides what to do in one pure function of the state, which `fleet` carries out."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tiltyard_chassis.capacity.deployments import (
    Held,
    Owner,
    Wanted,
    held_deployments,
    wanted_deployments,
)
from tiltyard_chassis.capacity.hardware import hardware_of
from tiltyard_chassis.capacity.lora import must_avoid_adapters
from tiltyard_chassis.capacity.placement import fitting_engine, is_dedicated, new_engine
from tiltyard_chassis.capacity.pools import Pool, in_use
from tiltyard_chassis.errors import PermanentError
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.state.named_models import pending_dependency
from tiltyard_deployer.planning.allocations import Sized
from tiltyard_deployer.planning.budget import Claim, Turn, admit, waiting_reason
from tiltyard_deployer.planning.changes import RolloutResult, next_allocations
from tiltyard_deployer.planning.machine_room import MachineRoom, Wait
from tiltyard_deployer.planning.profile_reuse import (
    being_profiled,
    conditions,
    may_reuse,
    measured_like,
)
from tiltyard_schemas.events.claims import Placed
from tiltyard_schemas.events.deploy import Allocated, HealthChanged, Queued, Shortage
from tiltyard_schemas.events.stress import Profiled
from tiltyard_schemas.fold.claims import SharedEngine
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import STAGES, deploy_stage

Conclusion = PermanentError | Profiled | None
"""A stage that deploys nothing ends with an error, a reused profile, or neither."""


@dataclass
class FleetPlan:
    stop: list[str] = field(default_factory=list)
    """The supervisors of these deployments are cancelled."""
    supervise: list[Wanted] = field(default_factory=list)
    conclude: list[tuple[Wanted, Conclusion]] = field(default_factory=list)
    place: list[Placed] = field(default_factory=list)
    allocate: list[tuple[Wanted, Allocated]] = field(default_factory=list)
    queue: list[tuple[str, Submission, Queued]] = field(default_factory=list)
    """Each is listed with the name of the deployment that it waits for."""
    report_down: list[tuple[Wanted, HealthChanged]] = field(default_factory=list)
    """These were serving, and wait for room on the machine to start again."""
    scales_waiting: dict[str, tuple[Wanted, str]] = field(default_factory=dict)
    """These deployments' new replicas wait for room on the machine, for this reason."""
    waits_for_machine: bool = False
    """No event tells of freed memory, so the plan must be made again soon."""
    rolls_out: bool = False
    """Nor does one tell that a redeploy has answered or failed, or that replicas have left."""


def plan_fleet(
    state: State,
    settings: Settings,
    supervised: Mapping[str, Wanted],
    concluding: Collection[str],
    sized: Mapping[str, Sized | Profiled | PermanentError],
    room: MachineRoom | None = None,
    rollouts: Mapping[str, RolloutResult | None] = {},
    applied: Mapping[str, int] = {},
) -> FleetPlan:
    """`sized` has the first allocation of each new deployment, or the profile that makes it
    needless, or why it can have none. Local engines must also fit the machine's `room`.
    `rollouts` says how each deployment's last redeploy ended, and `applied` which version of its
    allocation the cluster is known to have."""
    wanted = wanted_deployments(state)
    plan, claims = FleetPlan(stop=sorted(supervised.keys() - wanted.keys())), []
    held_now = held_deployments(state)
    leaving = _places_leaving(held_now, applied, room)
    for name, each in wanted.items():
        if name in concluding:
            continue
        if held := each.held:
            change, *lesser = next_allocations(state, each, settings, rollouts.get(name)) or [held]
            if room and not room.has_admitted(name):
                # Its engines are gone, as after a restart of the machine, so it needs room again.
                smaller = change if change.min_replicas < held.min_replicas else held
                claims.append(_claim(each, smaller, _restart_turn(each), held.places))
                continue
            if name not in supervised:
                plan.supervise.append(each)
            if change.spare_replicas and leaving[Pool.of(held)]:
                # A GPU is about to be free, so a redeploy waits for it rather than go down.
                lesser = [other for other in lesser if other.spare_replicas]
            if change != held:
                changing = _claim(each, change, Turn.CHANGE, held.places)
                claims.append(changing._replace(lesser=tuple(lesser)))
            plan.rolls_out |= bool(held.fallback)
        elif isinstance(each.owner, SharedEngine):
            claims.append(_claim(each, each.owner.allocation, Turn.NEW_SERVING))
        elif name not in supervised and (
            claim := _plan_new(plan, state, settings, each, sized.get(name))
        ):
            claims.append(claim)
    claims = _one_profiler_of_each_kind(state, settings, wanted, claims)
    used = in_use(held_now)
    # A call that was in flight when a deployment was removed can create it again. The reaper's
    # sweep deletes such an orphan, and until then its GPUs must not be given to another.
    for name in plan.stop:
        if not supervised[name].held and (last := supervised[name].owner.last_allocation(name)):
            used[Pool.of(last)] += last.places
    used += leaving
    plan.rolls_out |= bool(leaving)
    take_room = room.take if room else lambda _: True
    granted, waiting = admit(claims, used, lambda pool: pool.size(settings), take_room)
    for claim in claims:
        name = claim.allocation.deployment
        if room and name in room.refusals:
            _plan_refusal(plan, wanted[name], claim, room.refusals[name])
    for claim in granted:
        each = wanted[claim.allocation.deployment]
        if claim.allocation == each.held:
            plan.supervise.append(each)
        else:
            plan.allocate.append((each, claim.allocation))
    holders: list[tuple[Allocated, Sequence[Owner]]] = [
        (each.allocation, each.submissions or [each.owner]) for each in held_now
    ]
    holders += [(new, each.submissions) for each, new in plan.allocate if not each.held]
    for claim in waiting:
        reason = waiting_reason(settings, claim.allocation, holders)
        _plan_queue(plan, wanted[claim.allocation.deployment], claim, reason)
    return plan


def _places_leaving(
    held: Sequence[Held], applied: Mapping[str, int], room: MachineRoom | None
) -> Counter[Pool]:
    """A scale down frees its GPUs only once the cluster has been told of it. Until a deployment
    has been looked at, the cluster may have any of its versions."""
    leaving: Counter[Pool] = Counter()
    for allocation, owner, _ in held:
        name = allocation.deployment
        if room and not room.has_admitted(name):
            continue
        versions = (each.allocation for each in owner.periods if each.allocation.deployment == name)
        places = (each.places for each in versions if each.version >= applied.get(name, 0))
        if more := max(places, default=allocation.places) - allocation.places:
            leaving[Pool.of(allocation)] += more
    return leaving


def _plan_new(
    plan: FleetPlan,
    state: State,
    settings: Settings,
    wanted: Wanted,
    sized: Sized | Profiled | PermanentError | None,
) -> Claim | None:
    """Returns the claim for a deployment of the submission's own, if it is to have one."""
    (submission,) = wanted.submissions
    artifact = submission.artifact
    if wanted.role == "profiler" and submission.outcome("profile"):
        # The deployer was stopped between reusing a profile and saying so.
        plan.conclude.append((wanted, None))
        return None
    try:
        if pending_dependency(state, submission):
            return None
    except PermanentError as error:
        sized = error
    if not isinstance(sized, Sized):
        if sized or artifact is None:
            plan.conclude.append((wanted, sized))
        return None
    assert artifact
    if wanted.role == "profiler":
        like = conditions(submission, sized.need)
        if may_reuse(settings, submission) and (
            profile := measured_like(reversed(state.live()), like, settings)
        ):
            plan.conclude.append((wanted, profile))
            return None
        return _claim(wanted, sized.need, Turn.NEW_PROFILER)
    folder = artifact.weights.folder
    if is_dedicated(settings, submission.spec) or folder not in state.claims.artifacts:
        return _claim(wanted, sized.need, Turn.NEW_SERVING)
    avoids = must_avoid_adapters(settings, hardware_of(settings, submission.spec), artifact)
    engine = fitting_engine(state, folder, sized.need, avoids_adapters=avoids)
    placed = Placed(
        submission_id=submission.id,
        attempt=submission.attempt,
        artifact=folder,
        allocation=engine.allocation if engine else new_engine(state, folder, sized.shared),
        redeploys=submission.controls.redeploys,
    )
    plan.place.append(placed)
    return None


def _one_profiler_of_each_kind(
    state: State, settings: Settings, wanted: Mapping[str, Wanted], claims: list[Claim]
) -> list[Claim]:
    """Leaves out the profilers that would measure what another is about to."""
    kept, under_way = [], being_profiled(state)
    for claim in sorted(claims, key=Claim.order):
        if claim.turn is Turn.NEW_PROFILER:
            (submission,) = wanted[claim.allocation.deployment].submissions
            like = conditions(submission, claim.allocation)
            if like in under_way and may_reuse(settings, submission):
                continue
            under_way.add(like)
        kept.append(claim)
    return kept


def _restart_turn(wanted: Wanted) -> Turn:
    turns = {"protected": Turn.RESTART_PROTECTED, "inactive": Turn.RESTART_INACTIVE}
    return min(turns.get(each.status, Turn.RESTART) for each in wanted.submissions)


def _claim(wanted: Wanted, allocation: Allocated, turn: Turn, held: int = 0) -> Claim:
    """A shared engine takes the place in the queue of its most urgent submission."""
    claims = []
    for submission in wanted.submissions:
        before = submission.facts(str(STAGES[deploy_stage(wanted.role)].follows)).outcome
        assert before
        priority = submission.spec.priority
        claims.append(Claim(submission.id, allocation, priority, before.time, turn, held))
    return min(claims, key=Claim.order)


def _plan_refusal(
    plan: FleetPlan, wanted: Wanted, claim: Claim, refusal: Wait | PermanentError
) -> None:
    """Adds to the plan how a claim that the machine refused is to be reported."""
    if isinstance(refusal, PermanentError):
        plan.conclude.append((wanted, refusal))
        return
    plan.waits_for_machine = True
    if claim.turn is Turn.CHANGE:
        assert wanted.held
        plan.scales_waiting[wanted.name] = (wanted, refusal.reason)
        unscaled = [each for each in claim.lesser if each.replicas == wanted.held.replicas]
        plan.allocate += [(wanted, redeploy) for redeploy in unscaled[-1:]]
        return
    _plan_queue(plan, wanted, claim, *refusal)
    health = wanted.owner.health
    served = wanted.role == "serving" and any(each.passed("deploy") for each in wanted.submissions)
    if served and not (health and health.shortage):
        cause, shortage = f"its engine waits for {refusal.reason}", refusal.shortage
        down = HealthChanged(deployment=wanted.name, healthy=False, cause=cause, shortage=shortage)
        plan.report_down.append((wanted, down))


def _plan_queue(
    plan: FleetPlan, wanted: Wanted, claim: Claim, reason: str, shortage: Shortage | None = None
) -> None:
    """Each submission is told once that it waits for the budget, and once for the machine."""
    stage, allocation = deploy_stage(wanted.role), claim.allocation
    for submission in wanted.submissions:
        told = submission.facts(stage).queued
        if submission.due(stage) and (not told or (shortage and not told.data.shortage)):
            queued = Queued(
                attempt=submission.attempt,
                run=submission.run(stage),
                role=wanted.role,
                hardware_class=allocation.hardware_class,
                places=allocation.places,
                reason=reason,
                shortage=shortage,
            )
            plan.queue.append((wanted.name, submission, queued))
