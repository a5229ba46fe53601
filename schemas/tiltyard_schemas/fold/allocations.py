"""A deployment's allocations and health belong to its submission, or to a shared engine."""

from dataclasses import dataclass
from datetime import datetime

from tiltyard_schemas.events.deploy import Allocated, HealthChanged
from tiltyard_schemas.fold.summary import Span


@dataclass(slots=True)
class AllocationPeriod:
    """A deployment held this allocation of the GPU budget from `since` until `until`."""

    allocation: Allocated
    since: datetime
    until: datetime | None = None

    @property
    def span(self) -> Span:
        held = self.allocation
        gpus, replicas = held.billed_gpus, held.billed_cpu_replicas
        return Span(held.role, gpus, held.price_per_gpu_hour, self.since, self.until, replicas)


class DeploymentOwner:
    """An owner is the subject of its deployments' allocation and health events."""

    def __init__(self, subject: str) -> None:
        self.id = subject
        self.periods: list[AllocationPeriod] = []
        self.health: HealthChanged | None = None
        self.health_changes = 0

    def allocate(self, allocation: Allocated, time: datetime) -> None:
        self.end_allocation(allocation.deployment, time)
        self.periods.append(AllocationPeriod(allocation, time))

    def end_allocation(self, deployment: str, time: datetime) -> None:
        for period in self.periods:
            if period.until is None and period.allocation.deployment == deployment:
                period.until = time

    def change_health(self, health: HealthChanged) -> None:
        self.health = health
        self.health_changes += 1

    @property
    def allocations(self) -> dict[str, Allocated]:
        """These allocations take GPUs now. Each is under its deployment's name."""
        held = (period.allocation for period in self.periods if period.until is None)
        return {allocation.deployment: allocation for allocation in held}

    def last_allocation(self, deployment: str) -> Allocated | None:
        """Returns the deployment's latest allocation, even if that has ended."""
        newest_first = (period.allocation for period in reversed(self.periods))
        return next((each for each in newest_first if each.deployment == deployment), None)

    def reported_fault(self, deployment: str | None) -> str | None:
        """Says why the deployment was last reported not to answer, unless it has recovered."""
        health = self.health
        if health and not health.healthy and health.deployment == deployment:
            return health.cause or "unknown"
        return None
