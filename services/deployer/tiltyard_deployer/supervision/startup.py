"""This module starts a deployment, and waits until it has answered a request."""

from tiltyard_chassis.cluster import Observed
from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_chassis.inference.errors import EngineTimeoutError
from tiltyard_chassis.runtime.tasks import uninterruptible
from tiltyard_deployer.supervision.adapters import AdapterSupervisor, adapter_of
from tiltyard_deployer.supervision.deployment import SupervisedDeployment
from tiltyard_deployer.supervision.probes import probe_readiness
from tiltyard_schemas.events.deploy import Allocated
from tiltyard_schemas.fold.submission import Submission

MOST_TIMEOUTS = 2
"""A starting engine that leaves this many readiness probes unanswered has hung."""
STALE_SECONDS = 60
"""After a restart, a cluster may show the failure of the engine before until it has acted."""
QUICK_CHECK_BYTES = 2 << 30
"""Larger weights would take minutes to read from S3, while the failed engine held its GPUs."""


class EngineFailedError(PermanentError):
    """The engine failed or hung while it started."""

    retried = False
    """The cluster has already started it more than once."""


class AllocationChangedError(TransientError):
    """A scale or a redeploy came while the deployment started."""


class Startup:
    def __init__(self, deployment: SupervisedDeployment, adapters: AdapterSupervisor) -> None:
        self._deployment, self._adapters = deployment, adapters
        self._context, self._name = deployment.context, deployment.name

    async def start(
        self, *, restart: bool = False, repairs: bool = False, only: Allocated | None = None
    ) -> Observed:
        """Applies or restarts the deployment. It returns once that has answered a request, and has
        loaded or refused each of its adapters.

        A start that `repairs`, or that is `only` for one allocation, raises AllocationChangedError
        when the allocation changes, so that the change need not wait for its deadline.
        """
        cluster, wanted = self._context.cluster, await self._deployment.checked()
        only = wanted.allocation if repairs else only
        self._require(only)
        await uninterruptible(cluster.restart(wanted) if restart else cluster.apply(wanted))
        self._deployment.applied_version = wanted.allocation.version
        try:
            return await self._until_ready(only, restarted=restart)
        except PermanentError as error:
            local = self._context.settings.cluster == "local"
            if repairs or local or wanted.artifact.size_bytes <= QUICK_CHECK_BYTES:
                await self._deployment.verify(weights=True)
                raise
            advice = "If its log blames the weights, a retry checks them and makes them again."
            error.remedy = f"{error.remedy} {advice}"
            raise

    def _require(self, allocation: Allocated | None) -> None:
        if allocation and allocation.version != self._deployment.allocation.version:
            raise AllocationChangedError(f"{self._name} was allocated anew while it started.", "")

    async def join(self, submission: Submission) -> Observed:
        """Returns once an engine that was started before answers for this submission. It changes
        nothing, since the monitor repairs that engine."""
        context, deployment = self._context, self._deployment
        began, adapter = context.clock.monotonic(), adapter_of(submission)
        while True:
            observed = await context.cluster.observe(self._name)
            not_ready = deployment.owner.reported_fault(self._name) or ""
            try:
                if observed and observed.phase == "running" and not not_ready:
                    if await self._adapters.is_loaded(submission):
                        await self._probe(adapter.name if adapter else self._name)
                        return observed
                    not_ready = "Its adapter is not loaded yet."
            except TransientError as error:
                not_ready = error.cause
            await self._pause(began, (observed and observed.reason) or not_ready)

    async def _until_ready(self, only: Allocated | None, *, restarted: bool) -> Observed:
        context, timeouts = self._context, 0
        began, limit = context.clock.monotonic(), context.settings.deploy_seconds
        remedy = "Check that the engine supports this model and has the memory, then retry it."
        while True:
            observed = await context.cluster.observe(self._name)
            self._require(only)
            if observed is None:
                raise TransientError(f"{self._name} was deleted while it started.", "")
            waited, failed = context.clock.monotonic() - began, observed.phase == "failed"
            restarted = restarted and failed and waited < min(STALE_SECONDS, limit)
            if failed and not restarted:
                reason = str(observed.reason).rstrip(".")
                failure = EngineFailedError(f"Its engine did not start: {reason}.", remedy)
                failure.retried = observed.retried
                raise failure
            not_ready = ""
            try:
                if observed.phase == "running":
                    await self._admit(observed)
                    return observed
            except TransientError as error:
                not_ready = error.cause
                timeouts += isinstance(error, EngineTimeoutError) and bool(observed.replicas)
            if timeouts >= MOST_TIMEOUTS:
                raise EngineFailedError(f"Its engine hung as it started. {not_ready}", remedy)
            await self._pause(began, observed.reason or not_ready)

    async def _pause(self, began: float, not_ready: str) -> None:
        clock, limit = self._context.clock, self._context.settings.deploy_seconds
        if (waited := clock.monotonic() - began) > limit:
            raise PermanentError(
                f"Its engine did not answer within {limit:g} s. {not_ready}",
                "Check the cluster's capacity and the engine's image, or raise deploy_seconds.",
            )
        await clock.sleep(min(0.1 + waited / 20, 5))

    async def _admit(self, observed: Observed) -> None:
        """Marks the replica that answers as ready. A TransientError means that it may yet be."""
        url = await self._probe(self._name)
        if not await self._adapters.settled():
            raise TransientError("Its adapters are not loaded yet.", "")
        if any(each.url == url and each.state != "ready" for each in observed.replicas):
            await self._context.cluster.mark(self._name, url, "ready")

    async def _probe(self, model: str) -> str:
        """Sends the readiness probe, and returns the address that answered it."""
        context = self._context
        if (url := await context.cluster.address(self._name)) is None:
            raise TransientError("It has no address.", "")
        classifies = self._deployment.weights.classifies
        await probe_readiness(context.chat.engines, url, model, classifies=classifies)
        return url
