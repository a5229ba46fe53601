"""This part of the state is decided by the `control` topic alone, in that topic's order."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime
from math import inf
from typing import NamedTuple, cast

from tiltyard_schemas.envelope import Event, Payload
from tiltyard_schemas.events.control import (
    AliasRemovalRequested,
    AliasRequest,
    CanaryRollbackRequested,
    DeactivationRequested,
    ExperimentCreated,
    ExperimentEnded,
    ExperimentFrozen,
    ExperimentRequest,
    ExperimentStarted,
    InstallationNamed,
    Paused,
    PromotionRequested,
    ProtectionRequested,
    ReactivationRequested,
    RedeployRequested,
    ReleaseRequested,
    RerunRequested,
    Resumed,
    RollbackToRequested,
    ScaleRequested,
    ShareRequested,
    SubmissionRequest,
    TeardownRequested,
    VoteVoiding,
    WeightedExperimentCreated,
)
from tiltyard_schemas.fold.splits import Canary, CanaryStatus, Experiment, ExperimentStatus, Split

MAX_CANARY_STEPS = 200


def submission_hold(holder: str) -> str:
    return f"submission:{holder}"


def experiment_hold(name: str) -> str:
    return f"experiment:{name}"


def alias_hold(name: str) -> str:
    return f"alias:{name}"


def canary_hold(alias: str) -> str:
    return f"canary:{alias}"


class Alias(NamedTuple):
    target: str
    previous: str | None = None


@dataclass(slots=True)
class Controls:
    """These are the effects of the control requests about one submission."""

    seen: int = 0
    deactivation: Event[DeactivationRequested] | None = None
    deactivated_by: frozenset[str] = frozenset()
    """The sources of the deactivation, and of those that repeated it."""
    teardown: Event[TeardownRequested] | None = None
    holds: set[str] = field(default_factory=set)
    released: Event[Payload] | None = None
    """The event that last took a hold from it."""
    reactivated: Event[Payload] | None = None
    reruns: tuple[str, ...] = ()
    """The stage of each rerun that was asked for."""
    replicas: tuple[int, int] = (1, 1)
    redeploys: int = 0


class _VoidError(Exception):
    """The request has no effect, for this reason."""


class Control:
    def __init__(self) -> None:
        self.installation: str | None = None
        self.controls: defaultdict[str, Controls] = defaultdict(Controls)
        self.experiments: dict[str, Experiment] = {}
        self.aliases: dict[str, Alias] = {}
        self.rejected: dict[tuple[str, str], Canary] = {}
        """These were rolled back, by alias and candidate, and no operator has overruled that."""
        self.canaries: dict[str, Canary] = {}
        """Each alias's latest canary, which may be over."""
        self.paused: Event[Paused] | None = None
        self.disregarded: set[str] = set()
        self.voided: list[VoteVoiding] = []
        self.retirements: list[datetime] = []
        """When each automatic deactivation took effect."""
        self.void: dict[tuple[str, ...], str] = {}
        """Why each void event was void, by its identity."""
        self._held_by: defaultdict[str, set[str]] = defaultdict(set)
        self._touched: set[str] = set()

    def apply(self, event: Event[Payload]) -> set[str]:
        """Returns the submissions whose state it may have changed."""
        self._event, self._touched = event, set()
        try:
            match event.data:
                case SubmissionRequest():
                    self._request(cast(Event[SubmissionRequest], event))
                case ExperimentRequest():
                    self._experiment(event)
                case AliasRequest():
                    self._alias(event)
                case Paused():
                    self.paused = self.paused or cast(Event[Paused], event)
                case Resumed(disregard=()):
                    self.paused = None
                case Resumed(disregard=ids):
                    self.disregarded.update(ids)
                case VoteVoiding() as voided:
                    self.voided.append(voided)
                case InstallationNamed():
                    self.installation = self.installation or event.subject
        except _VoidError as void:
            self.void[event.identity] = str(void)
        return self._touched

    def running_canary(self, alias: str) -> Canary | None:
        canary = self.canaries.get(alias)
        return None if canary is None or canary.over else canary

    def splits(self) -> list[Split]:
        return [*self.experiments.values(), *self.canaries.values()]

    def rejection(self, alias: str, candidate: str) -> str | None:
        """Says so if this candidate's last canary on the alias was rolled back.

        A script that raises a share step by step must not bring such a candidate back.
        """
        if last := self.rejected.get((alias, candidate)):
            return f"The canary of {candidate} on {alias} was rolled back. {last.reason}"
        return None

    def _touch(self, submission: str) -> Controls:
        """Counts this event once for the submission, which voids automatic requests in flight."""
        controls = self.controls[submission]
        if submission not in self._touched:
            self._touched.add(submission)
            controls.seen += 1
        return controls

    def _request(self, event: Event[SubmissionRequest]) -> None:
        target, request = event.subject, event.data
        seen_before = self.controls[target].seen
        controls = self._touch(target)
        automatic = request.seen is not None
        if automatic and request.seen != seen_before:
            raise _VoidError(f"Another request about {target} came in between.")
        if controls.teardown:
            if isinstance(request, TeardownRequested):
                return
            raise _VoidError(f"The teardown of {target} has been accepted, and is final.")
        if automatic and self.paused:
            raise _VoidError("Automatic retirement and teardown are paused.")
        protected = f"{target} is protected by {', '.join(sorted(controls.holds))}."

        match request:
            case DeactivationRequested():
                if automatic and controls.holds:
                    raise _VoidError(protected)
                controls.deactivated_by |= {event.source}
                if not controls.deactivation:
                    controls.deactivation = cast(Event[DeactivationRequested], event)
                    if automatic and event.source.startswith("tiltyard/"):
                        self.retirements.append(event.time)
            case ReactivationRequested():
                controls.deactivated_by = frozenset()
                controls.deactivation, controls.reactivated = None, event
            case RerunRequested():
                controls.reruns += (request.stage,)
            case ScaleRequested():
                controls.replicas = (request.min_replicas, request.max_replicas)
            case RedeployRequested():
                controls.redeploys += 1
            case PromotionRequested():
                self._promote(request.alias, target)
            case ShareRequested():
                self._share(target, request)
            case ProtectionRequested(holder=None):
                self._hold(target, request.hold)
            case ProtectionRequested(holder=str(holder)):
                if self.controls[holder].teardown:
                    raise _VoidError(f"The teardown of its holder, {holder}, has been accepted.")
                self._hold(target, submission_hold(holder))
            case ReleaseRequested():
                if request.hold not in controls.holds:
                    others = f" {protected}" if controls.holds else ""
                    raise _VoidError(f"{target} has no hold named {request.hold}.{others}")
                self._release(target, request.hold)
            case TeardownRequested():
                if controls.holds and (automatic or not request.force):
                    raise _VoidError(protected)
                self._tear_down(cast(Event[TeardownRequested], event))

    def _promote(self, name: str, target: str) -> None:
        if canary := self.running_canary(name):
            ends: dict[str, CanaryStatus] = {
                canary.candidate: "promoted",
                canary.incumbent: "rolled_back",
            }
            self._end_canary(name, ends.get(target, "ended"), f"{target} got all the users.")
        self.rejected.pop((name, target), None)
        alias = self.aliases.get(name)
        if alias is None or alias.target != target:
            self._point(name, Alias(target, alias.target if alias else None))

    def _share(self, candidate: str, request: ShareRequested) -> None:
        name, share = request.alias, request.share
        alias, canary = self.aliases.get(name), self.running_canary(name)
        if alias is None:
            raise _VoidError(f"There is no alias named {name} to take a share of.")
        if alias.target == candidate:
            raise _VoidError(f"The alias {name} points at {candidate} already.")
        if canary is None:
            if not request.force and (rejection := self.rejection(name, candidate)):
                raise _VoidError(rejection)
            number = self.canaries[name].number + 1 if name in self.canaries else 1
            since = self._event.time.timestamp()
            overruled = self.rejected.pop((name, candidate), None)
            guard = request.guard or (overruled.guard if overruled else None)
            canary = Canary(name, number, alias.target, candidate, (share,), since, guard)
        elif canary.candidate != candidate:
            raise _VoidError(f"The alias {name} has a canary already, of {canary.candidate}.")
        else:
            shares = canary.shares if share == canary.shares[-1] else (*canary.shares, share)
            if len(shares) > MAX_CANARY_STEPS:
                raise _VoidError(f"A canary has at most {MAX_CANARY_STEPS} steps.")
            guard = request.guard or canary.guard
            canary = replace(canary, shares=shares, guard=guard, seen=canary.seen + 1)
        self.canaries[name] = canary
        self._hold(candidate, canary_hold(name))

    def _end_canary(self, name: str, status: CanaryStatus, reason: str) -> None:
        if canary := self.running_canary(name):
            until = self._event.time.timestamp()
            self.canaries[name] = replace(canary, status=status, reason=reason, until=until)
            if status == "rolled_back":
                self.rejected[name, canary.candidate] = self.canaries[name]
            self._lapse(canary_hold(name))

    def _tear_down(self, event: Event[TeardownRequested]) -> None:
        target = event.subject
        controls = self.controls[target]
        controls.teardown = event
        for experiment in self.experiments.values():
            if experiment_hold(experiment.name) in controls.holds:
                experiment.reason = f"Its arm {target} was torn down by force."
                self._stop(experiment, "ended")
        for name, canary in tuple(self.canaries.items()):
            if target in canary.arms:
                self._end_canary(name, "ended", f"{target} was torn down by force.")
        for name, alias in tuple(self.aliases.items()):
            if target in alias:
                left = [each for each in alias if each and each != target]
                self._point(name, Alias(left[0]) if left else None)
        for hold in tuple(controls.holds):
            self._release(target, hold)
        self._lapse(submission_hold(target))

    def _alias(self, event: Event[Payload]) -> None:
        name = event.subject
        alias = self.aliases.get(name)
        if alias is None:
            raise _VoidError(f"There is no alias named {name}.")
        match event.data:
            case AliasRemovalRequested():
                self._end_canary(name, "ended", "The alias was removed.")
                self._point(name, None)
            case CanaryRollbackRequested(canary=number, seen=seen, reason=reason):
                canary = self.running_canary(name)
                if canary is None or (canary.number, canary.seen) != (number, seen):
                    raise _VoidError(f"Another request about {name} came in between.")
                self._end_canary(name, "rolled_back", reason)
            case RollbackToRequested(to=to):
                self._roll_back(name, alias, to)
            case _:
                if alias.previous is None:
                    raise _VoidError(f"The alias {name} has no previous target.")
                self._roll_back(name, alias, alias.previous)

    def _roll_back(self, name: str, alias: Alias, to: str) -> None:
        if to not in alias:
            before = f"pointed at {alias.previous}" if alias.previous else "had no target"
            raise _VoidError(
                f"The alias {name} cannot go back to {to}: "
                f"it points at {alias.target}, and before that {before}."
            )
        if rejection := self.rejection(name, to):
            raise _VoidError(f"{rejection} Only `promote --force` gives it users again.")
        if (canary := self.running_canary(name)) and canary.candidate != to:
            self._end_canary(name, "rolled_back", "An operator asked for it.")
        self._promote(name, to)

    def _point(self, name: str, alias: Alias | None) -> None:
        self._lapse(alias_hold(name))
        self.aliases.pop(name, None)
        if alias:
            self.aliases[name] = alias
            for target in filter(None, alias):
                self._hold(target, alias_hold(name))

    def _experiment(self, event: Event[Payload]) -> None:
        name, request = event.subject, event.data
        experiment = self.experiments.get(name)
        if isinstance(request, ExperimentCreated | ExperimentStarted):
            if len(set(request.arms)) < len(request.arms):
                raise _VoidError("An arm is named twice.")
            if experiment and experiment.arms != request.arms:
                raise _VoidError(f"The experiment {name} exists, with other arms.")
            weights = request.weights if isinstance(request, WeightedExperimentCreated) else None
            if experiment and weights and experiment.weights != weights:
                raise _VoidError(f"The experiment {name} exists, with other weights.")
            experiment = experiment or Experiment(name, request.arms, weights=weights)
        if experiment is None:
            raise _VoidError(f"There is no experiment named {name}.")
        if experiment.status == "ended" and not isinstance(request, ExperimentEnded):
            raise _VoidError(f"The experiment {name} has ended.")

        match request:
            case ExperimentStarted():
                if gone := [arm for arm in experiment.arms if self.controls[arm].teardown]:
                    raise _VoidError(f"The teardown of {', '.join(gone)} has been accepted.")
                if experiment.status != "running":
                    experiment.runs += ((event.time.timestamp(), inf),)
                experiment.status = "running"
                for arm in experiment.arms:
                    self._hold(arm, experiment_hold(name))
            case ExperimentFrozen():
                if experiment.status == "created":
                    raise _VoidError(f"The experiment {name} has not started.")
                self._stop(experiment, "frozen")
            case ExperimentEnded():
                self._stop(experiment, "ended")
        self.experiments[name] = experiment

    def _stop(self, experiment: Experiment, status: ExperimentStatus) -> None:
        if experiment.status == "running":
            *earlier, (since, _) = experiment.runs
            experiment.runs = (*earlier, (since, self._event.time.timestamp()))
        experiment.status = status
        self._lapse(experiment_hold(experiment.name))

    def _hold(self, target: str, hold: str) -> None:
        self._touch(target).holds.add(hold)
        self._held_by[hold].add(target)

    def _release(self, target: str, hold: str) -> None:
        controls = self._touch(target)
        controls.holds.discard(hold)
        controls.released = self._event
        self._held_by[hold].discard(target)

    def _lapse(self, hold: str) -> None:
        for target in tuple(self._held_by.get(hold, ())):
            self._release(target, hold)
