"""This controller makes every deletion. It reports a resource gone only after checking."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import structlog

from tiltyard_chassis.cluster import Observed
from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.controller import control
from tiltyard_chassis.runtime.slots import Slots
from tiltyard_chassis.runtime.tasks import task_group
from tiltyard_chassis.telemetry.submission_log import note
from tiltyard_reaper.failed_deletions import FailedDeletions
from tiltyard_reaper.projections.gauges import UNMATCHED
from tiltyard_reaper.removal_plan import (
    Owners,
    RemovalPlan,
    is_winding_down,
    last_users,
    plan_cluster,
    plan_store,
    remains_in,
)
from tiltyard_schemas.events.claims import ClaimEnded, ResourceReleased, ResourceRemoved
from tiltyard_schemas.events.teardown import DeploymentRemoved, TornDown
from tiltyard_schemas.fold.claims import SharedResource
from tiltyard_schemas.fold.submission import Submission

AT_ONCE = 8
LOOK_AGAIN_SECONDS = 0.5

log = structlog.get_logger()


class Removal:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._failures = FailedDeletions(context)
        self._slots = Slots(AT_ONCE)
        self._deleting: dict[str, asyncio.Task[None]] = {}
        self._waiting_since: dict[Submission | SharedResource, float] = {}
        self._unmatched: dict[str, set[str]] = {"deployment": set(), "artifact": set()}
        self._sweep_at = float("-inf")

    async def run(self) -> None:
        async with task_group() as self._tasks:
            await control(self._context, self.reconcile)

    async def reconcile(self) -> float | None:
        context = self._context
        await context.view.catch_up()
        now = context.clock.monotonic()
        self._deleting = {what: task for what, task in self._deleting.items() if not task.done()}
        installation, state = context.installation, context.view.state
        remains = remains_in(installation, state)
        unused = [each for each in state.claims.resources() if not each.claims]
        released = [each for each in unused if each.released]
        self._waiting_since = {e: self._waiting_since.get(e, now) for e in (*remains, *unused)}
        for resource in unused:
            if not resource.released:
                release = partial(self._release, resource, len(resource.ended))
                self._start_deleting(resource.id, last_users(state, resource), release)
        sweeping = now >= self._sweep_at
        if sweeping:
            self._sweep_at = now + context.settings.sweep_seconds

        if (remains or released or sweeping) and self._failures.may_try("cluster"):
            # A job that crashed never says that it has stopped, hence the time limit.
            idle = {
                each: left
                for each, left in remains.items()
                if now - self._waiting_since[each] > context.settings.shutdown_seconds
                or not is_winding_down(each)
            }
            async with self._failures.trying("cluster", list(remains)):
                listed = await context.cluster.deployments(installation)
                await context.view.catch_up()
                plan = plan_cluster(installation, state, listed, idle, released)
                await self._carry_out(plan, "deployment")
        if sweeping:
            async with self._failures.trying("store", ()):
                folders = await context.in_thread(partial(context.store.folders, installation))
                await context.view.catch_up()
                await self._carry_out(plan_store(installation, state, folders), "artifact")
        if not self._waiting_since:
            return self._sweep_at - now
        # The longer that the newest has waited, the less often it is looked at.
        return min(LOOK_AGAIN_SECONDS + (now - max(self._waiting_since.values())) / 10, 10)

    async def _carry_out(self, plan: RemovalPlan, kind: str) -> None:
        for name in sorted(plan.unmatched - self._unmatched[kind]):
            log.warning(f"The {kind} {name} matches no submission. It is left as it is.")
        self._unmatched[kind] = plan.unmatched
        UNMATCHED.labels(kind).set(len(plan.unmatched))
        for resource, owner, attempt in plan.end_claims:
            end = partial(self._end_claim, resource, owner, attempt)
            self._start_deleting(f"{resource.id}/{owner.id}/{attempt}", [owner], end)
        for engine, owner in plan.await_unloading:
            waiting = partial(_report_still_loaded, engine.id)
            self._start_deleting(f"{engine.id}/{owner.id}/adapter", [owner], waiting)
        for observed, owners in plan.delete_deployments:
            self._start_deleting(observed.name, owners, partial(self._delete_deployment, observed))
        for name, owner in plan.report_removed:
            self._failures.forget(name)
            removed = DeploymentRemoved(deployment=name)
            await self._context.publish(owner.id, removed, id=f"{name}/removed")
        for name in plan.report_engines_removed:
            self._failures.forget(name)
            await self._context.publish(name, ResourceRemoved(), id="removed")
        for folder, owners in plan.delete_artifacts:
            self._start_deleting(folder, owners, partial(self._delete_artifact, folder, owners))

    def _start_deleting(
        self, name: str, owners: Owners, delete: Callable[[], Awaitable[None]]
    ) -> None:
        """Deletes in the background, so that a slow deletion holds up no other."""

        async def attempt() -> None:
            async with self._slots.take(), self._failures.trying(name, owners):
                if unknown := list(self._context.view.outdated):
                    raise PermanentError(
                        f"The event {unknown[0]!r} is too new to read, and may be a hold.",
                        "Upgrade the reaper, or run `tiltyard resume --disregard` with that id.",
                    )
                await delete()

        if name not in self._deleting and self._failures.may_try(name):
            self._deleting[name] = self._tasks.create_task(self._context.retry_forever(attempt))

    async def _end_claim(self, resource: SharedResource, owner: Submission, attempt: int) -> None:
        ended = ClaimEnded(submission_id=owner.id, attempt=attempt)
        await self._context.publish(resource.id, ended, id=f"{owner.id}/{attempt}/ended")
        await self._context.view.catch_up()

    async def _release(self, resource: SharedResource, claims: int) -> None:
        release = ResourceReleased(claims=claims)
        await self._context.publish(resource.id, release, id=f"released/{claims}")
        await self._context.view.catch_up()

    async def _delete_deployment(self, observed: Observed) -> None:
        if observed.phase == "deleting":
            raise TransientError(
                f"The deployment {observed.name} was deleted, but is still there.",
                "Look for a finalizer, or a pod that does not end.",
            )
        await self._context.cluster.delete(observed.name)

    async def _delete_artifact(self, folder: str, owners: Owners) -> None:
        context = self._context
        await context.in_thread(partial(context.store.delete, folder))
        if left := await context.in_thread(partial(context.store.files, folder)):
            raise TransientError(
                f"{len(left)} of its files are still in the store after their deletion.",
                "Check what writes to that folder, and any lock or retention on it.",
            )
        if folder in context.view.state.claims.artifacts:
            await context.publish(folder, ResourceRemoved(), id="removed")
        for owner in owners:
            if owner.status == "tearing_down" and folder == context.artifact_folder(owner.id):
                await note(context, owner.id, "Everything that only it used is deleted.")
                await context.publish(owner.id, TornDown(), id=f"{owner.id}/torndown")
        await context.view.catch_up()


async def _report_still_loaded(engine: str) -> None:
    raise TransientError(
        f"Its adapter is still loaded in the engine {engine}.",
        "Check that the deployer is running.",
    )
