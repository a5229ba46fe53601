"""An engine's adapters are those of its submissions, and are loaded and unloaded as they change."""

import asyncio
from functools import partial

import structlog

from tiltyard_chassis.cluster import LoadedAdapters
from tiltyard_chassis.errors import PermanentError, TiltyardError
from tiltyard_chassis.store.integrity import verify
from tiltyard_chassis.telemetry.submission_log import note
from tiltyard_deployer.reports import publish_health
from tiltyard_deployer.supervision.deployment import SupervisedDeployment
from tiltyard_schemas.events.claims import ClaimEnded
from tiltyard_schemas.events.deploy import HealthChanged
from tiltyard_schemas.events.quantize import Artifact
from tiltyard_schemas.fold.claims import SharedEngine
from tiltyard_schemas.fold.submission import Submission

UNLOADING_SECONDS = 1
"""An adapter that is being unloaded is looked for this often."""

log = structlog.get_logger()


def adapter_of(submission: Submission) -> Artifact | None:
    artifact = submission.artifact
    return artifact if artifact and artifact.base else None


class AdapterSupervisor:
    def __init__(self, deployment: SupervisedDeployment) -> None:
        self._deployment, self._context = deployment, deployment.context
        self._lock = asyncio.Lock()
        self._loaded = LoadedAdapters()

    async def sync(self) -> LoadedAdapters:
        """Takes one step toward the wanted adapters."""
        context = self._context
        async with self._lock:
            # A deployer that lost the lead must not unload what its successor has loaded.
            await context.view.catch_up()
            wanted = list(self._wanted().values())
            self._loaded = await context.cluster.sync_adapters(self._deployment.name, wanted)
            return self._loaded

    async def settled(self) -> bool:
        """Syncs, and says whether each replica has loaded or refused every wanted adapter."""
        if not self._wanted():
            return True
        loaded = await self.sync()
        return self._wanted().keys() <= {*loaded.everywhere, *loaded.failed}

    async def is_loaded(self, submission: Submission) -> bool:
        """Syncs, and says whether every replica has its adapter. Raises if one has refused it."""
        if (adapter := adapter_of(submission)) is None:
            return True
        loaded = await self.sync()
        if fault := self.fault(submission):
            await self._context.in_thread(
                partial(verify, self._context.store, submission.id, adapter.folder)
            )
            remedy = "Retry it, or submit it with `merge_adapter: true`."
            raise PermanentError(f"{fault[0].upper()}{fault[1:]}.", remedy)
        return adapter.name in loaded.everywhere

    def fault(self, submission: Submission) -> str | None:
        """Says why the submission's adapter did not load in the last sync, if it did not."""
        adapter = adapter_of(submission)
        reason = self._loaded.failed.get(adapter.name) if adapter else None
        return None if reason is None else f"its adapter did not load: {reason.rstrip('.')}"

    async def run(self) -> None:
        """Syncs with each health probe, and at once when a submission leaves. It does so even if
        no adapter is wanted, since another deployer may have left one loaded."""
        context, due, known = self._context, 0.0, set[str]()
        with context.view.changes() as changes:
            while True:
                leaving = {each.id for each, _ in self._leaving()}
                if leaving - known or context.clock.monotonic() >= due:
                    await self._reconcile()
                    pause = UNLOADING_SECONDS if leaving else context.settings.probe_seconds
                    due, known = context.clock.monotonic() + pause, leaving
                await changes.next(max(due - context.clock.monotonic(), 0.01))
                await context.clock.sleep(0.05)

    async def _reconcile(self) -> None:
        try:
            leaving, loaded = self._leaving(), await self.sync()
            if isinstance(self._deployment.owner, SharedEngine):
                await self._end_claims(leaving, loaded)
                await self._report_health(loaded)
        except TiltyardError as error:
            log.warning(f"Cannot sync the adapters of {self._deployment.name}. {error}")

    def _wanted(self) -> dict[str, Artifact]:
        submissions = self._deployment.submissions
        if self._context.view.outdated:
            # An event that is too new to read may be a hold.
            submissions += [each for each, _ in self._leaving()]
        return {each.name: each for each in map(adapter_of, submissions) if each}

    def _leaving(self) -> list[tuple[Submission, int]]:
        engine = self._deployment.owner
        if not isinstance(engine, SharedEngine):
            return []
        return [
            each for each in self._context.view.state.left_behind(engine) if adapter_of(each[0])
        ]

    async def _end_claims(
        self, leaving: list[tuple[Submission, int]], loaded: LoadedAdapters
    ) -> None:
        """Tells the reaper that these submissions' adapters are unloaded, and may be deleted."""
        for submission, attempt in leaving:
            adapter = adapter_of(submission)
            if adapter and adapter.name not in {*loaded.anywhere, *self._wanted()}:
                ended = ClaimEnded(submission_id=submission.id, attempt=attempt)
                event_id = f"{submission.id}/{attempt}/ended"
                await self._context.publish(self._deployment.name, ended, id=event_id)

    async def _report_health(self, loaded: LoadedAdapters) -> None:
        """An adapter that no longer loads makes only its own submission unhealthy."""
        context, name = self._context, self._deployment.name
        for submission in self._deployment.submissions:
            adapter, fault = adapter_of(submission), self.fault(submission)
            if not (adapter and submission.deployed()):
                continue
            reported = submission.reported_fault(name)
            if (fault and not reported) or (reported and adapter.name in loaded.everywhere):
                health = HealthChanged(deployment=name, healthy=not fault, cause=fault)
                await publish_health(context, submission, health)
                message = f"It is down: {fault}." if fault else "Its adapter is loaded again."
                await note(context, submission.id, message, "warning" if fault else "info")
