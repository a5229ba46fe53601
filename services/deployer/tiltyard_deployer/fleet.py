"""The deployer's controller observes the fleet, plans, and carries the plan out."""

import asyncio
from typing import NamedTuple

from tiltyard_chassis.capacity.deployments import Wanted, wanted_deployments
from tiltyard_chassis.capacity.machine import Machine
from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.controller import control
from tiltyard_chassis.runtime.tasks import task_group
from tiltyard_chassis.telemetry.logs import log_retry
from tiltyard_chassis.telemetry.submission_log import note
from tiltyard_deployer.planning.allocations import Sized, first_allocation, held_footprint
from tiltyard_deployer.planning.machine_room import MachineRoom
from tiltyard_deployer.planning.plan import FleetPlan, plan_fleet
from tiltyard_deployer.planning.profile_reuse import (
    conditions,
    may_reuse,
    measured_like,
    torn_down_with_profile,
)
from tiltyard_deployer.reports import note_all, publish_allocation, publish_health
from tiltyard_deployer.stage import conclude
from tiltyard_deployer.supervision.supervisor import DeploymentSupervisor
from tiltyard_schemas.events.deploy import Footprint
from tiltyard_schemas.events.stress import Profiled
from tiltyard_schemas.fold.claims import SharedEngine

RECHECK_SECONDS = 5


class Supervised(NamedTuple):
    deployment: Wanted
    task: asyncio.Task[None]
    supervisor: DeploymentSupervisor


class Fleet:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._supervised: dict[str, Supervised] = {}
        """A deployment stays here after its supervisor has stopped, until it is seen gone."""
        self._concluding: dict[str, asyncio.Task[None]] = {}
        self._sized: dict[str, Sized | Profiled | PermanentError] = {}
        self._footprints: dict[str, Footprint] = {}
        self._admitted: set[str] = set()
        """This leader has given these deployments room on the machine."""
        self._noted_scales: set[str] = set()

    async def run(self) -> None:
        async with task_group() as self._tasks:
            await control(self._context, self.reconcile)

    async def reconcile(self) -> float | None:
        context = self._context
        await context.view.catch_up()
        machine = await context.cluster.machine()
        all_sized = await self._size_new_deployments(machine)
        await self._forget_stopped_supervisors()
        room = machine and await self._measure_room(machine)
        supervised = {name: each.deployment for name, each in self._supervised.items()}
        self._concluding = {n: task for n, task in self._concluding.items() if not task.done()}
        rollouts = {name: e.supervisor.rollouts.result for name, e in self._supervised.items()}
        applied = {n: v for n, e in self._supervised.items() if (v := e.supervisor.applied_version)}
        state, settings = context.view.state, context.settings
        plan = plan_fleet(
            state, settings, supervised, self._concluding, self._sized, room, rollouts, applied
        )
        await self._carry_out(plan)
        stopping = plan.stop or any(each.task.cancelling() for each in self._supervised.values())
        unsettled = stopping or self._concluding or plan.waits_for_machine or not all_sized
        return RECHECK_SECONDS if unsettled or plan.rolls_out else None

    async def _size_new_deployments(self, machine: Machine | None) -> bool:
        """Returns False if the store's outage left one unsized."""
        wanted, all_sized = wanted_deployments(self._context.view.state), True
        self._sized = {name: sized for name, sized in self._sized.items() if name in wanted}
        for name, each in wanted.items():
            if isinstance(each.owner, SharedEngine) or not each.owner.artifact:
                continue
            try:
                if name not in self._sized and not each.held:
                    self._sized[name] = await self._size(each, machine)
            except PermanentError as error:
                self._sized[name] = error
            except TransientError as error:
                log_retry(error)
                all_sized = False
        return all_sized

    async def _size(self, wanted: Wanted, machine: Machine | None) -> Sized | Profiled:
        """History is searched for a like profile only here, once, and the live in every plan."""
        context, (submission,) = self._context, wanted.submissions
        sized = await first_allocation(context, submission, wanted.role, wanted.name, machine)
        if wanted.role != "profiler" or not may_reuse(context.settings, submission):
            return sized
        state = context.view.state
        known = (*reversed(state.live()), *torn_down_with_profile(state, submission))
        return measured_like(known, conditions(submission, sized.need), context.settings) or sized

    async def _measure_room(self, machine: Machine) -> MachineRoom:
        context, state = self._context, self._context.view.state
        wanted = wanted_deployments(state)
        known = {name: each for name, each in self._footprints.items() if name in wanted}
        for name, each in wanted.items():
            if name in known:
                continue
            if held := each.held:
                known[name] = await held_footprint(context, each.submissions[0], held, machine)
            elif isinstance(each.owner, SharedEngine) and each.owner.allocation.footprint:
                known[name] = each.owner.allocation.footprint
            elif isinstance(sized := self._sized.get(name), Sized) and sized.need.footprint:
                known[name] = sized.need.footprint
        self._footprints = known
        self._admitted &= wanted.keys() | self._supervised.keys()
        # Sizing may have taken a while.
        machine = await context.cluster.machine() or machine
        admitted, now = self._admitted | self._supervised.keys(), context.clock.now()
        return MachineRoom(machine, context.settings, state, known, admitted, now)

    async def _forget_stopped_supervisors(self) -> None:
        cluster, wanted = self._context.cluster, wanted_deployments(self._context.view.state)
        for name, (deployment, task, _) in list(self._supervised.items()):
            if not task.done() or (deployment.held and name not in wanted):
                continue
            try:
                # A placement that came before its release makes a shared engine wanted again.
                if name in wanted or not await cluster.observe(name):
                    del self._supervised[name]
            except TransientError as error:
                # The pass goes on, since other supervisors may have to be started or stopped.
                log_retry(error)

    async def _carry_out(self, plan: FleetPlan) -> None:
        context = self._context
        for task in (self._supervised[name].task for name in plan.stop):
            if not task.cancelling():
                task.cancel()
        for wanted in plan.supervise:
            supervisor = DeploymentSupervisor(context, wanted)
            task = self._tasks.create_task(supervisor.run())
            self._supervised[wanted.name] = Supervised(wanted, task, supervisor)
        for wanted, conclusion in plan.conclude:
            concluding = conclude(context, wanted, conclusion)
            self._concluding[wanted.name] = self._tasks.create_task(concluding)
        await context.publish_all(
            [
                context.event(
                    e.allocation.deployment, e, id=f"{e.submission_id}/{e.attempt}/placed"
                )
                for e in plan.place
            ]
        )
        for wanted, allocation in plan.allocate:
            await publish_allocation(context, wanted.owner, allocation)
            self._admitted.add(wanted.name)
        for name, submission, queued in plan.queue:
            event_id = f"{name}/{queued.attempt}/queued" + ("/machine" if queued.shortage else "")
            await context.publish(submission.id, queued, id=event_id)
            await note(context, submission.id, f"Waiting for {queued.reason}.")
        for wanted, health in plan.report_down:
            await publish_health(context, wanted.owner, health)
            await note_all(context, wanted.submissions, f"It is down: {health.cause}.", "warning")
        for name, (wanted, reason) in plan.scales_waiting.items():
            if name not in self._noted_scales:
                await note_all(context, wanted.submissions, f"Its new replicas wait for {reason}.")
        self._noted_scales = set(plan.scales_waiting)
