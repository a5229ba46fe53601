"""The part of the state that the `control` topic alone decides, in that topic's order."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, cast

from tiltyard_schemas.envelope import Event, Payload
from tiltyard_schemas.events.control import (
    DeactivationRequested,
    ExperimentCreated,
    ExperimentEnded,
    ExperimentFrozen,
    ExperimentRequest,
    ExperimentStarted,
    InstallationNamed,
    ProtectionRequested,
    ReactivationRequested,
    ReleaseRequested,
    Request,
    TeardownRequested,
)

ExperimentStatus = Literal["created", "running", "frozen", "ended"]


def submission_hold(holder: str) -> str:
    return f"submission:{holder}"


def experiment_hold(name: str) -> str:
    return f"experiment:{name}"


@dataclass(slots=True)
class Controls:
    """What has been asked of one submission."""

    seen: int = 0
    deactivation: Event[DeactivationRequested] | None = None
    teardown: Event[TeardownRequested] | None = None
    holds: set[str] = field(default_factory=set)
    released: datetime | None = None
    """When it last lost a hold."""


@dataclass(slots=True)
class Experiment:
    name: str
    arms: tuple[str, ...]
    status: ExperimentStatus = "created"
    reason: str | None = None
    """Why it ended, if nobody asked."""


class _VoidError(Exception):
    """The request has no effect, for this reason."""


class Control:
    def __init__(self) -> None:
        self.installation: str | None = None
        self.controls: defaultdict[str, Controls] = defaultdict(Controls)
        self.experiments: dict[str, Experiment] = {}
        self.void: dict[tuple[str, ...], str] = {}
        """Why each void event was void, by its identity."""
        self._held_by: defaultdict[str, set[str]] = defaultdict(set)
        self._touched: set[str] = set()

    def apply(self, event: Event[Payload]) -> set[str]:
        """Returns the submissions whose state it may have changed."""
        self._touched = set()
        try:
            if isinstance(event.data, Request):
                self._request(cast(Event[Request], event))
            elif isinstance(event.data, ExperimentRequest):
                self._experiment(event)
            elif isinstance(event.data, InstallationNamed):
                self.installation = self.installation or event.subject
        except _VoidError as void:
            self.void[event.identity] = str(void)
        return self._touched

    def _touch(self, submission: str) -> Controls:
        """Counts this event once for the submission, which voids automatic requests in flight."""
        controls = self.controls[submission]
        if submission not in self._touched:
            self._touched.add(submission)
            controls.seen += 1
        return controls

    def _request(self, event: Event[Request]) -> None:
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
        protected = f"{target} is protected by {', '.join(sorted(controls.holds))}."

        match request:
            case DeactivationRequested():
                if automatic and controls.holds:
                    raise _VoidError(protected)
                if not controls.deactivation:
                    controls.deactivation = cast(Event[DeactivationRequested], event)
            case ReactivationRequested():
                controls.deactivation = None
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
                self._release(target, request.hold, event.time)
            case TeardownRequested():
                if controls.holds and (automatic or not request.force):
                    raise _VoidError(protected)
                self._tear_down(cast(Event[TeardownRequested], event))

    def _tear_down(self, event: Event[TeardownRequested]) -> None:
        target = event.subject
        controls = self.controls[target]
        controls.teardown = event
        for experiment in self.experiments.values():
            if experiment_hold(experiment.name) in controls.holds:
                experiment.reason = f"Its arm {target} was torn down by force."
                self._stop(experiment, "ended", event.time)
        for hold in tuple(controls.holds):
            self._release(target, hold, event.time)
        self._lapse(submission_hold(target), event.time)

    def _experiment(self, event: Event[Payload]) -> None:
        name, request = event.subject, event.data
        experiment = self.experiments.get(name)
        if isinstance(request, ExperimentCreated | ExperimentStarted):
            if len(set(request.arms)) < len(request.arms):
                raise _VoidError("An arm is named twice.")
            if experiment and experiment.arms != request.arms:
                raise _VoidError(f"The experiment {name} exists, with other arms.")
            experiment = experiment or Experiment(name, request.arms)
        if experiment is None:
            raise _VoidError(f"There is no experiment named {name}.")
        if experiment.status == "ended" and not isinstance(request, ExperimentEnded):
            raise _VoidError(f"The experiment {name} has ended.")

        match request:
            case ExperimentStarted():
                if gone := [arm for arm in experiment.arms if self.controls[arm].teardown]:
                    raise _VoidError(f"The teardown of {', '.join(gone)} has been accepted.")
                experiment.status = "running"
                for arm in experiment.arms:
                    self._hold(arm, experiment_hold(name))
            case ExperimentFrozen():
                if experiment.status == "created":
                    raise _VoidError(f"The experiment {name} has not started.")
                self._stop(experiment, "frozen", event.time)
            case ExperimentEnded():
                self._stop(experiment, "ended", event.time)
        self.experiments[name] = experiment

    def _stop(self, experiment: Experiment, status: ExperimentStatus, time: datetime) -> None:
        experiment.status = status
        self._lapse(experiment_hold(experiment.name), time)

    def _hold(self, target: str, hold: str) -> None:
        self._touch(target).holds.add(hold)
        self._held_by[hold].add(target)

    def _release(self, target: str, hold: str, time: datetime) -> None:
        controls = self._touch(target)
        controls.holds.discard(hold)
        controls.released = time
        self._held_by[hold].discard(target)

    def _lapse(self, hold: str, time: datetime) -> None:
        for target in tuple(self._held_by.get(hold, ())):
            self._release(target, hold, time)
