"""The deployer's events."""

from pydantic import Field

from tiltyard_schemas.events.stages import Failure, Outcome, Role, StageName
from tiltyard_schemas.topics import Topic

DEPLOY_STAGES: dict[Role, StageName] = {"serving": "deploy", "profiler": "deploy-profiler"}


class Deployed(Outcome, topic=Topic.DEPLOYED):
    """A deployment has answered a request."""

    role: Role = "serving"
    deployment: str | None = None
    """Its name in the cluster, which is also the model name that it serves. A blend has none."""
    engine: str | None = None
    hardware: str | None = None
    """What it runs on, in words."""
    gpu_counts: dict[str, int] = Field(default_factory=dict)

    @property
    def stage(self) -> StageName:
        return DEPLOY_STAGES[self.role]


class DeploymentFailed(Failure, topic=Topic.DEPLOYED):
    """A deployment never answered. For the serving role, the submission is `failed`."""

    role: Role = "serving"

    @property
    def stage(self) -> StageName:
        return DEPLOY_STAGES[self.role]
