"""The cluster's interface: where engines run.

An outage is a TransientError, and a refusal, such as a missing permission, a PermanentError.
"""

from typing import Literal, NamedTuple, Protocol

from tiltyard_schemas.events.deploy import Allocated
from tiltyard_schemas.events.quantize import Artifact
from tiltyard_schemas.events.stages import Role


class Deployment(NamedTuple):
    """What should run."""

    installation: str
    submission_id: str
    artifact: Artifact
    terms: Allocated

    @property
    def name(self) -> str:
        """Also the model name that its engine serves."""
        return self.terms.deployment


class Observed(NamedTuple):
    """What the cluster says of a deployment. Only an answered request shows that it works."""

    name: str
    submission_id: str | None
    role: Role | None
    phase: Literal["starting", "running", "failed", "deleting"]
    version: int
    """That of the terms that were last applied."""
    engine: str | None = None
    hardware: str | None = None
    reason: str | None = None
    """The cluster's own words for why it failed, or what it waits for."""


class Cluster(Protocol):
    async def apply(self, deployment: Deployment) -> None:
        """Creates it, or brings it to these terms. Applying the same again changes nothing."""

    async def restart(self, deployment: Deployment) -> None:
        """Replaces its engines, or creates it if it is gone."""

    async def observe(self, name: str) -> Observed | None: ...

    async def deployments(self, installation: str) -> list[Observed]:
        """All that carry the installation's label, those still being deleted included."""

    async def address(self, name: str) -> str | None:
        """The URL of its engine, without `/v1`; None while it has none. Cheap to call often."""

    async def delete(self, name: str) -> None:
        """Begins to delete it. It holds its GPUs until it is no longer observed."""
