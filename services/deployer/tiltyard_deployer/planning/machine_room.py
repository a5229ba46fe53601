"""This module decides, with no I/O, which local engines the machine has room for."""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from tiltyard_chassis.capacity.deployments import held_deployments, wanted_deployments
from tiltyard_chassis.capacity.machine import Machine
from tiltyard_chassis.capacity.sizing import GB, USABLE
from tiltyard_chassis.errors import PermanentError
from tiltyard_chassis.settings import Settings
from tiltyard_deployer.planning.budget import Claim, Turn
from tiltyard_schemas.events.deploy import Footprint, Shortage
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import deploy_stage

RESERVE_SHARE, LARGEST_RESERVE = 0.1, 2 * GB
"""This much memory stays free, for the services and other programs to grow into."""
PROFILER_PATIENCE = timedelta(minutes=2)
"""A profiler waits this long for other programs to free memory, if no engine is going to."""

_NOTHING = Footprint()


class Wait(NamedTuple):
    reason: str
    shortage: Shortage


class MachineRoom:
    """This is the ledger of one plan. An engine counts as its estimate, or as what it is measured
    to take if that is more, so one that is still loading already has its room."""

    def __init__(
        self,
        machine: Machine,
        settings: Settings,
        state: State,
        footprints: Mapping[str, Footprint],
        admitted: Collection[str],
        now: datetime,
    ) -> None:
        """`footprints` has one replica's estimate for each wanted deployment. Those that are
        `admitted` have room already, whether or not they are running."""
        self._settings, self._footprints, self._now = settings, footprints, now
        self._wanted = wanted_deployments(state)
        self._admitted = {*admitted, *machine.engines}
        self._taken = dict(machine.engines)
        self._serving: dict[str, list[Submission]] = {}
        """These submissions need each serving deployment that has room."""
        self._closed_by: str | None = None
        self.refusals: dict[str, Wait | PermanentError] = {}
        """This says why each refused deployment waits, or can never start."""
        for held, _, submissions in held_deployments(state):
            if self.has_admitted(name := held.deployment):
                each = footprints.get(name, held.footprint or _NOTHING)
                self._record(name, each * held.min_replicas, submissions, held.role == "serving")

        total, available = machine.memory
        most = min(total, (settings.engine_memory_gb or total) * GB)
        reserve = min(RESERVE_SHARE * total, LARGEST_RESERVE)
        usable = available + _sum(machine.engines.values()).memory_bytes - reserve
        shared = machine.gpus[0].memory_bytes if len(machine.gpus) == 1 else None
        gpus = Footprint(gpus=len(machine.gpus), gpu_memory_bytes=round(USABLE * (shared or 0)))
        self._capacity = gpus + Footprint(memory_bytes=round(most))
        self._size = gpus + Footprint(memory_bytes=round(min(most, usable)))
        # The room that was kept for a profiler must survive a little growth of the services.
        self._profiler_size = gpus + Footprint(memory_bytes=round(min(most, usable + reserve / 4)))

    def has_admitted(self, name: str) -> bool:
        return name in self._admitted

    def take(self, claim: Claim) -> bool:
        """Gives the claim its room, or else records why not in `refusals`."""
        allocation, name = claim.allocation, claim.allocation.deployment
        submissions, serves = self._wanted[name].submissions, allocation.role == "serving"
        each = self._footprints.get(name, allocation.footprint or _NOTHING)
        whole = each * allocation.min_replicas
        need = _larger(whole - self._taken.get(name, _NOTHING), _NOTHING)
        refuse = self._refuse_serving if serves else self._refuse_profiler
        if refusal := refuse(claim, submissions, need):
            self.refusals[name] = refusal
        else:
            self._record(name, whole, submissions, serves)
        return not refusal

    def _record(self, name: str, amount: Footprint, users: list[Submission], serves: bool) -> None:
        self._taken[name] = _larger(self._taken.get(name, _NOTHING), amount)
        if serves:
            self._serving[name] = users

    def _refuse_serving(
        self, claim: Claim, submissions: list[Submission], need: Footprint
    ) -> Wait | PermanentError | None:
        is_new = claim.turn is Turn.NEW_SERVING
        if is_new and (short := need.exceeds(self._capacity)):
            return PermanentError(
                f"Its engine needs {_amount(need, short[0])}, and this machine has "
                f"{_amount(self._capacity, short[0])} for all engines.",
                "Submit a smaller model, lower its token limits, or use a larger machine.",
            )
        kept = self._kept_for_profiler(claim, submissions)
        profilers = _sum(each for name, each in self._taken.items() if name not in self._serving)
        left = self._size - _sum(self._taken.values()) - _larger(kept - profilers, _NOTHING)
        shortage, short = Shortage(need=need, room=self._size - kept), need.exceeds(left)
        if not short:
            behind = f"room on this machine, after {self._closed_by}"
            return Wait(behind, shortage) if is_new and self._closed_by else None
        # Nobody new passes one that waits, or small models would starve a large one.
        if claim.turn is not Turn.CHANGE and not need.exceeds(shortage.room):
            self._closed_by = self._closed_by or claim.submission_id
        return Wait(self._reason(need, left, short[0], kept), shortage)

    def _kept_for_profiler(self, claim: Claim, claimants: list[Submission]) -> Footprint:
        """Returns the room that lets each unprofiled model have its profiler in turn."""
        kept, served = _NOTHING, dict(self._serving)
        if claim.turn < Turn.CHANGE or not self._settings.keep_room_for_profiler:
            return kept
        for name, users in (served | {claim.allocation.deployment: claimants}).items():
            if name in self._footprints and (unprofiled := list(filter(_is_unprofiled, users))):
                own, needs = self._footprints[name], {n for e in unprofiled for n in e.needs}
                needed = (
                    self._taken[other]
                    for other, its_users in served.items()
                    if other != name and any(each.id in needs for each in its_users)
                )
                if not (own * 2 + _sum(needed)).exceeds(self._size):
                    kept = _larger(kept, own)
        return kept

    def _refuse_profiler(
        self, claim: Claim, submissions: list[Submission], need: Footprint
    ) -> Wait | PermanentError | None:
        (submission,) = submissions
        alone = self._taken.keys() == self._serving.keys()
        left = (self._profiler_size if alone else self._size) - _sum(self._taken.values())
        if not (short := need.exceeds(left)):
            return None
        staying = _sum(
            self._taken[name]
            for name, users in self._serving.items()
            if any(each is submission or not each.idle_since for each in users)
        )
        queued = submission.facts(deploy_stage("profiler")).queued
        waited = queued and queued.data.shortage and self._now - queued.time > PROFILER_PATIENCE
        hopeless = need.exceeds((self._profiler_size if waited else self._capacity) - staying)
        if hopeless and submission.due(deploy_stage("profiler")):
            return PermanentError(
                f"Its profiler needs {_amount(need, hopeless[0])}, which this machine does not "
                "have beside its serving engines.",
                f"Make room, then run `tiltyard rerun {submission.id} --stage profile`.",
            )
        shortage = Shortage(need=need, room=self._profiler_size)
        return Wait(self._reason(need, left, short[0], _NOTHING), shortage)

    def _reason(self, need: Footprint, left: Footprint, field: str, kept: Footprint) -> str:
        free = _amount(_larger(left, _NOTHING), field)
        profiler = ", and room for a profiler" if getattr(kept, field) else ""
        return (
            f"{_amount(need, field)}: this machine has {free} left, "
            f"after its {len(self._taken)} deployments{profiler}"
        )


def _is_unprofiled(submission: Submission) -> bool:
    stage = deploy_stage("profiler")
    deploys = submission.outcome(stage) is None or submission.passed(stage)
    return deploys and submission.outcome("profile") is None and not submission.skips("profile")


def _sum(footprints: Iterable[Footprint]) -> Footprint:
    return sum(footprints, _NOTHING)


def _larger(one: Footprint, other: Footprint) -> Footprint:
    return Footprint(**{name: max(amount, getattr(other, name)) for name, amount in one})


def _amount(footprint: Footprint, field: str) -> str:
    amount = getattr(footprint, field)
    if field == "gpus":
        return {0: "no GPU", 1: "a GPU"}.get(amount, f"{amount} GPUs")
    return f"{amount / GB:.2f} GB of {'memory' if field == 'memory_bytes' else 'GPU memory'}"
