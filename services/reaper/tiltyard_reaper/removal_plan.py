"""The reaper decides what to delete in pure functions of the state and of what was listed.

A teardown goes in this order: the submission leaves its engine, its deployments go, it gives up its
shared artifacts, and its own folder goes. What it was the last to use is released and deleted
before the next step.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from tiltyard_chassis.capacity.resource_names import artifact_folder, wanted_names
from tiltyard_chassis.cluster import Observed
from tiltyard_schemas.fold.claims import SharedArtifact, SharedEngine, SharedResource
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import STAGES

Owners = list[Submission]
"""A deletion that is refused is reported on these submissions' records."""


@dataclass
class Remains:
    """These are the resources that a submission has, and no longer wants."""

    deployments: set[str] = field(default_factory=set)
    artifact: bool = False
    claims: list[tuple[SharedResource, int]] = field(default_factory=list)
    """Each is listed with the attempt that claimed it."""
    unused: list[SharedResource] = field(default_factory=list)
    """It has used these, which nobody claims any more, and which are not yet gone."""


@dataclass
class RemovalPlan:
    end_claims: list[tuple[SharedResource, Submission, int]] = field(default_factory=list)
    await_unloading: list[tuple[SharedEngine, Submission]] = field(default_factory=list)
    """The deployer ends these claims, once it has unloaded the submission's adapter."""
    delete_deployments: list[tuple[Observed, Owners]] = field(default_factory=list)
    delete_artifacts: list[tuple[str, Owners]] = field(default_factory=list)
    report_removed: list[tuple[str, Submission]] = field(default_factory=list)
    """The listing confirmed that these deployments are gone."""
    report_engines_removed: list[str] = field(default_factory=list)
    unmatched: set[str] = field(default_factory=set)
    """These match nothing in the state, so they are reported and never deleted."""


def remains_in(installation: str, state: State) -> dict[Submission, Remains]:
    remains = defaultdict[Submission, Remains](Remains)
    for each in state.live():
        unwanted = each.allocations.keys() - wanted_names(installation, each)
        if unwanted or each.ended:
            remains[each] = Remains(unwanted, artifact=each.ended)
    for resource in state.claims.resources():
        # A reaper of 0.1.0 reports a submission torn down, and leaves its claims.
        for submission, attempt in state.left_behind(resource):
            remains[submission].claims.append((resource, attempt))
        if not resource.claims:
            for submission in last_users(state, resource):
                remains[submission].unused.append(resource)
    return dict(remains)


def last_users(state: State, resource: SharedResource) -> Owners:
    users = map(state.get, sorted({name for name, _ in resource.ended}))
    return [each for each in users if each and not each.torn_down]


def is_winding_down(submission: Submission) -> bool:
    """Says whether a cancelled job has not yet stopped, and could still create something."""
    return any(
        facts.open and not facts.outcome
        for stage, facts in submission.every_run()
        if STAGES[stage].creates_resources
        and not (submission.due(stage) and facts is submission.facts(stage))
    )


def plan_cluster(
    installation: str,
    state: State,
    listed: Iterable[Observed],
    idle: Mapping[Submission, Remains],
    released: Collection[SharedResource],
) -> RemovalPlan:
    """`idle` and `released` must be older than the listing, and the state newer. Whatever the jobs
    of an idle submission created is then in the listing, and all that is listed has its owner in
    the state."""
    plan, present, names = RemovalPlan(), defaultdict[str, set[str]](set), set()
    for observed in listed:
        names.add(observed.name)
        if owner := state.get(observed.submission_id or ""):
            if observed.name not in wanted_names(installation, owner):
                present[owner.id].add(observed.name)
                plan.delete_deployments.append((observed, [owner]))
        elif engine := state.claims.engines.get(observed.name):
            if engine.released:
                plan.delete_deployments.append((observed, last_users(state, engine)))
        elif observed.name in state.claims.removed:
            plan.delete_deployments.append((observed, []))
        else:
            plan.unmatched.add(observed.name)
    # A placement that came late can keep an engine after the last claim on its artifact.
    loaded = {engine.artifact for engine in state.claims.engines.values()}
    for resource in released:
        if isinstance(resource, SharedArtifact):
            # Another installation's folder is never deleted, whatever an event says.
            if resource.id.startswith(f"{installation}/") and resource.id not in loaded:
                plan.delete_artifacts.append((resource.id, last_users(state, resource)))
        elif resource.id not in names:
            plan.report_engines_removed.append(resource.id)
    for owner, remains in idle.items():
        # The older view may have had an allocation, and not yet the event that made it wanted.
        gone = sorted(remains.deployments - present[owner.id] - wanted_names(installation, owner))
        plan.report_removed += [(name, owner) for name in gone]
        shared = [*(resource for resource, _ in remains.claims), *remains.unused]
        runs = present[owner.id] or any(isinstance(each, SharedEngine) for each in shared)
        for resource, attempt in remains.claims:
            if isinstance(resource, SharedEngine) and _keeps_adapter(state, resource, owner):
                plan.await_unloading.append((resource, owner))
            elif isinstance(resource, SharedEngine) or not runs:
                plan.end_claims.append((resource, owner, attempt))
        if remains.artifact and not runs and not shared:
            plan.delete_artifacts.append((artifact_folder(installation, owner.id), [owner]))
    return plan


def _keeps_adapter(state: State, engine: SharedEngine, leaving: Submission) -> bool:
    """Says whether an engine that stays up may have an adapter that only this submission needed."""
    artifact, staying = leaving.artifact, state.placed_on(engine)
    if not (artifact and artifact.base and leaving.placement == engine.id):
        return False
    runs = any(each.deployed() for each in staying) and not engine.reported_fault(engine.id)
    return runs and all(e.artifact and e.artifact.folder != artifact.folder for e in staying)


def plan_store(installation: str, state: State, folders: Collection[str]) -> RemovalPlan:
    """Finds the files that a very late job wrote after their folder was deleted."""
    plan, owners = RemovalPlan(), {artifact_folder(installation, each.id): each for each in state}
    for folder in folders:
        if folder in state.claims.removed:
            plan.delete_artifacts.append((folder, []))
        elif folder in owners and owners[folder].torn_down:
            plan.delete_artifacts.append((folder, [owners[folder]]))
        elif folder not in owners and folder not in state.claims.artifacts:
            plan.unmatched.add(folder)
    return plan
