"""A supervised deployment reads its allocation and its submissions from the state each time."""

from functools import partial

from tiltyard_chassis.capacity.deployments import Wanted
from tiltyard_chassis.capacity.resource_names import wanted_names
from tiltyard_chassis.cluster import Deployment
from tiltyard_chassis.errors import TransientError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.store.integrity import verify
from tiltyard_schemas.events.deploy import Allocated
from tiltyard_schemas.fold.claims import SharedEngine
from tiltyard_schemas.fold.submission import Submission


class SupervisedDeployment:
    def __init__(self, context: Context, wanted: Wanted) -> None:
        self.context = context
        self.name, self.role, self.owner = wanted.name, wanted.role, wanted.owner
        artifact = wanted.submissions[0].artifact
        assert artifact
        self.weights = artifact.weights
        self.applied_version: int | None = None
        """The cluster was last given, or seen to have, this version of the allocation."""

    @property
    def allocation(self) -> Allocated:
        allocation = self.owner.last_allocation(self.name)
        assert allocation
        return allocation

    @property
    def submissions(self) -> list[Submission]:
        """These submissions need it now."""
        owner, context = self.owner, self.context
        if isinstance(owner, SharedEngine):
            return context.view.state.placed_on(owner)
        return [owner] if self.name in wanted_names(context.installation, owner) else []

    @property
    def wanted(self) -> Deployment:
        """The cluster should run this."""
        owner = None if isinstance(self.owner, SharedEngine) else self.owner.id
        return Deployment(self.context.installation, owner, self.weights, self.allocation)

    async def checked(self) -> Deployment:
        """Returns the deployment, if it is still wanted and its artifact is intact."""
        # KServe's weights would have to be downloaded, so they are read only after a failure.
        await self.verify(weights=self.context.settings.cluster == "local")
        await self.context.view.catch_up()
        if not self.submissions:
            raise TransientError(f"{self.name} is no longer wanted.", "")
        return self.wanted

    async def verify(self, *, weights: bool) -> None:
        named = next(iter(self.submissions), self.owner).id
        check = partial(verify, self.context.store, named, self.weights.folder, weights=weights)
        await self.context.in_thread(check)
