"""A supervisor runs the deploy stage of each submission on one deployment, probes the deployment's
health, and repairs it."""

import asyncio
from contextlib import suppress

import structlog

from tiltyard_chassis.capacity.deployments import Wanted
from tiltyard_chassis.cluster import Observed
from tiltyard_chassis.errors import PermanentError, TiltyardError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.job import Job
from tiltyard_chassis.runtime.tasks import task_group
from tiltyard_chassis.store.integrity import DamagedArtifactError
from tiltyard_deployer.reports import note_all, publish_health
from tiltyard_deployer.stage import run_stage
from tiltyard_deployer.supervision.adapters import AdapterSupervisor, adapter_of
from tiltyard_deployer.supervision.deployment import SupervisedDeployment
from tiltyard_deployer.supervision.probes import MISSES, repair_pause
from tiltyard_deployer.supervision.replicas import ReplicaSupervisor
from tiltyard_deployer.supervision.rollouts import Rollouts
from tiltyard_deployer.supervision.startup import AllocationChangedError, EngineFailedError, Startup
from tiltyard_schemas.events.deploy import Deployed, HealthChanged
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import deploy_stage

log = structlog.get_logger()


class DeploymentSupervisor:
    def __init__(self, context: Context, wanted: Wanted) -> None:
        self._context, self._name = context, wanted.name
        self._deployment = SupervisedDeployment(context, wanted)
        self._adapters = AdapterSupervisor(self._deployment)
        self._startup = Startup(self._deployment, self._adapters)
        self._replicas = ReplicaSupervisor(self._deployment, self._adapters)
        self.rollouts = Rollouts(self._deployment, self._startup)
        self._starting = asyncio.Lock()
        self._started = asyncio.Event()
        self._start_failure: PermanentError | None = None

    @property
    def applied_version(self) -> int | None:
        return self._deployment.applied_version

    async def run(self) -> None:
        """Runs until it is cancelled."""
        context, stage = self._context, deploy_stage(self._deployment.role)
        jobs: set[tuple[str, int]] = set()
        async with task_group() as tasks:
            tasks.create_task(self._monitor(tasks))
            with context.view.changes() as changes:
                while True:
                    submissions = self._deployment.submissions
                    if any(each.passed(stage) for each in submissions):
                        self._started.set()
                    for each in submissions:
                        if each.due(stage) and (each.id, each.attempt) not in jobs:
                            jobs.add((each.id, each.attempt))
                            tasks.create_task(run_stage(Job(context, each, stage), self._deploy))
                    await changes.next()

    async def _deploy(self, job: Job) -> Deployed:
        observed = await self._start_once()
        if observed is None or adapter_of(job.submission):
            observed = await self._startup.join(job.submission)
        if others := len(self._deployment.submissions) - 1:
            job.log(f"It shares the engine {self._name} with {others} more.")
        allocation = self._deployment.allocation
        return Deployed(
            role=allocation.role,
            deployment=self._name,
            engine=observed.engine,
            hardware=observed.hardware,
            gpu_counts={allocation.gpu: allocation.gpus} if allocation.gpu else {},
        )

    async def _start_once(self) -> Observed | None:
        """The first job starts the engine, and its failure is that of all. For the others, this
        returns None."""
        async with self._starting:
            if self._started.is_set():
                return None
            if self._start_failure:
                raise self._start_failure
            try:
                try:
                    observed = await self._startup.start()
                except EngineFailedError as failure:
                    if failure.retried:
                        raise
                    # Once more: what ended it may have had nothing to do with the model.
                    observed = await self._startup.start(restart=True)
            except PermanentError as error:
                self._start_failure = error
                raise
            self._started.set()
            return observed

    async def _monitor(self, tasks: asyncio.TaskGroup) -> None:
        """Probes until it is cancelled. The cluster's own errors never count against the engine."""
        await self._started.wait()
        if self._deployment.allocation.max_lora_rank:
            tasks.create_task(self._adapters.run())
        misses, repairs = 0, 0
        while True:
            version = self._deployment.allocation.version
            try:
                if self._deployment.allocation.fallback:
                    answered = await self.rollouts.follow(self._watch_rollout)
                    # If going back fails too, only a restart is left to try.
                    misses, repairs = 0, int(not answered)
                    await self._pause(0, version)
                    continue
                try:
                    cause, misses = await self._probe(misses)
                    if cause or self._reported_unhealthy:
                        await self._report(cause or self._reported_unhealthy)
                        repairs += 1
                        restart = misses >= MISSES or repairs > 1
                        await self._startup.start(restart=restart, repairs=True)
                        if not self._own_adapter_fault:
                            await self._report(None)
                            misses = repairs = 0
                except DamagedArtifactError as error:
                    repairs += 1
                    await self._report(str(error), replaces_cause=True)
            except AllocationChangedError:
                misses = repairs = 0
                continue
            except TiltyardError as error:
                log.warning(f"Cannot supervise {self._name}. {error}")
            await self._pause(repairs, version)

    async def _watch_rollout(self) -> None:
        """Reports the engine's health during a redeploy, and repairs nothing."""
        context, misses = self._context, 0
        while True:
            await context.clock.sleep(context.settings.probe_seconds)
            with suppress(TiltyardError):
                misses = 0 if await self._healthy() else misses + 1
                # With a spare, a miss is most likely the moment at which the replicas change over.
                if misses >= (MISSES if self._deployment.allocation.spare_replicas else 1):
                    await self._report("no replica answers while it is redeployed")

    async def _pause(self, repairs: int, version: int) -> None:
        """Backs off, until the allocation changes: a redeploy may be what repairs it."""
        clock, step = self._context.clock, self._context.settings.probe_seconds
        left = repair_pause(step, repairs)
        while left > 0:
            await clock.sleep(min(step, left))
            left = left - step if self._deployment.allocation.version == version else 0

    async def _probe(self, misses: int) -> tuple[str | None, int]:
        """Returns why it needs repair, if it does, and how many probes in a row it has missed."""
        allocation = self._deployment.allocation
        observed = await self._context.cluster.observe(self._name)
        if observed is None:
            return "its deployment is gone", 0
        self._deployment.applied_version = observed.version
        several = len(observed.replicas) > 1
        answers = several and await self._replicas.supervise(observed.replicas)
        if observed.phase == "failed" and not answers:
            return observed.reason or "its deployment has failed", 0
        # A full disk or a kill can have left it with too few replicas.
        too_few = several and len(observed.replicas) < allocation.min_replicas
        if answers or (not several and await self._healthy()):
            # Only an engine that answers is changed here: waiting for one that has hung would
            # delay its repair, and the repair applies the new allocation too.
            if (observed.version < allocation.version or too_few) and not self._reported_unhealthy:
                await self._startup.start(only=allocation)
                return None, 0
            return self._own_adapter_fault, 0
        if observed.phase == "starting" and not observed.replicas:
            # Kubernetes is starting it again, and a restart would only download the weights again.
            return observed.reason or "its replicas are starting", 0
        # A profiler is overloaded on purpose, so it is given longer.
        missed, most = misses + 1, MISSES * (2 if allocation.role == "profiler" else 1)
        return (f"it missed {most} health probes" if missed >= most else None), missed

    async def _healthy(self) -> bool:
        url = await self._context.cluster.address(self._name)
        return url is not None and await self._context.chat.engines.healthy(url)

    @property
    def _own_adapter_fault(self) -> str | None:
        """An engine that serves only one adapter is restarted for it. A shared one never is."""
        owner = self._deployment.owner
        if isinstance(owner, Submission) and owner.passed(deploy_stage(self._deployment.role)):
            return self._adapters.fault(owner)
        return None

    @property
    def _reported_unhealthy(self) -> str | None:
        return self._deployment.owner.reported_fault(self._name)

    async def _report(self, cause: str | None, *, replaces_cause: bool = False) -> None:
        """Publishes a change of health. An outage keeps its first cause, unless it is replaced."""
        context, deployment = self._context, self._deployment
        await context.view.catch_up()
        submissions, reported = deployment.submissions, self._reported_unhealthy
        known = cause == reported if replaces_cause else bool(cause) == bool(reported)
        if not submissions or deployment.role != "serving" or known:
            return
        health = HealthChanged(deployment=self._name, healthy=cause is None, cause=cause)
        await publish_health(context, deployment.owner, health)
        if cause:
            await note_all(context, submissions, f"Repairing its engine: {cause}", "warning")
        else:
            await note_all(context, submissions, "Its engine answers again.")
