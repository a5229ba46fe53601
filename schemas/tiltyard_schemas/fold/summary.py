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

    def gpu_hours(self, now: datetime | None, since: datetime | None = None) -> float:
        """Without `now`, a span that has not ended counts nothing."""
        end = min(filter(None, (self.until, now)), default=self.since)
        start = max(self.since, since or self.since)
        return max((end - start).total_seconds(), 0) / 3600 * self.gpus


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
