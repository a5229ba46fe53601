"""A summary holds the few fields that are needed when thousands of submissions are listed."""

from datetime import datetime
from typing import NamedTuple

from tiltyard_schemas.events.stages import Role
from tiltyard_schemas.shown_score import ShownScore
from tiltyard_schemas.spec import SubmissionType


class Span(NamedTuple):
    """A deployment held `gpus` GPUs for this time. Only its minimum replicas are counted, and of a
    shared engine only one submission's share."""

    role: Role
    gpus: float
    price: float | None
    since: datetime
    until: datetime | None
    cpu_replicas: float = 0
    """On CPUs it held this many replicas, and each is priced as one GPU."""

    def gpu_hours(self, now: datetime | None, since: datetime | None = None) -> float:
        return self._hours(now, since) * self.gpus

    def cost(self, now: datetime | None, since: datetime | None = None) -> float | None:
        """Returns None if its hardware has no price."""
        if self.price is None:
            return None
        return self._hours(now, since) * (self.gpus + self.cpu_replicas) * self.price

    def _hours(self, now: datetime | None, since: datetime | None) -> float:
        """Without `now`, a span that has not ended counts nothing."""
        end = min(filter(None, (self.until, now)), default=self.since)
        start = max(self.since, since or self.since)
        return max((end - start).total_seconds(), 0) / 3600


class Summary(NamedTuple):
    submitted: datetime
    submission_type: SubmissionType
    group: str
    model_name: str | None
    developer_uid: str | None
    labels: dict[str, str]
    spans: tuple[Span, ...]
    """These are of its own deployments. `Submission.spans` adds its shares of others."""
    num_parameters: int | None
    safety: ShownScore | None
    throughput_3p7s: float | None
    throughput_at_budget: float | None
    hardware: str | None
    cost_per_thousand_requests: float | None
    throughput_3p7s_at_least: float | None = None
    throughput_at_least: float | None = None
    cost_at_most: float | None = None
