"""The reaper's reports of a teardown."""

from tiltyard_schemas.envelope import Payload
from tiltyard_schemas.topics import Topic


class DeploymentRemoved(Payload, topic=Topic.RESULTS):
    """A deployment was looked for, and is gone. Its GPUs are free."""

    deployment: str


class TeardownBlocked(Payload, topic=Topic.RESULTS):
    """Deleting was refused. The teardown finishes by itself once the cause is gone."""

    cause: str
    remedy: str


class TornDown(Payload, topic=Topic.RESULTS):
    """The submission's deployments and artifact were looked for, and are gone."""
