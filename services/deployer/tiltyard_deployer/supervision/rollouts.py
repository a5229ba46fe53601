"""A rollout waits for a redeploy's replicas. The plan then keeps the new version, or goes back."""

from collections.abc import Callable, Coroutine

from tiltyard_chassis.errors import PermanentError
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.telemetry.metrics import ALERTS
from tiltyard_deployer.planning.changes import RolloutResult, is_going_back
from tiltyard_deployer.reports import note_all
from tiltyard_deployer.supervision.deployment import SupervisedDeployment
from tiltyard_deployer.supervision.startup import Startup
from tiltyard_schemas.events.operations import LogLevel


class Rollouts:
    def __init__(self, deployment: SupervisedDeployment, startup: Startup) -> None:
        self._deployment, self._startup = deployment, startup
        self.result: RolloutResult | None = None
        """It is not stored: the next deployer finds the allocation's fallback, and looks again."""
        self._announced: int | None = None

    async def follow(self, watch_health: Callable[[], Coroutine[None, None, None]]) -> bool:
        """Waits until the allocation's generation has answered or failed, and says if it answered.
        A TransientError means that it is to be called again."""
        allocation = self._deployment.allocation
        generation, going_back = allocation.generation, is_going_back(allocation)
        if self.result and self.result.generation == generation:
            return self.result.answered
        if not going_back and self._announced != generation:
            self._announced = generation
            how = "on a spare GPU" if allocation.spare_replicas else "with no spare GPU"
            await self._note(f"Redeploying its engine on {allocation.image}, {how}.")
        try:
            async with in_background(watch_health()):
                await self._startup.start(only=allocation)
        except PermanentError as error:
            self.result = RolloutResult(generation, answered=False)
            ALERTS.labels("redeploy").inc()
            what = "The version before fails too." if going_back else "The redeploy is rolled back."
            await self._note(f"{what} {error.cause}", "error")
        else:
            self.result = RolloutResult(generation, answered=True)
            await self._note(f"Its engine runs on {allocation.image}{' again' * going_back}.")
        return self.result.answered

    async def _note(self, message: str, level: LogLevel = "info") -> None:
        await note_all(self._deployment.context, self._deployment.submissions, message, level)
