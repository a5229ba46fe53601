"""The little of a submission that is needed where thousands are gone through at once."""

from datetime import datetime
from typing import NamedTuple

from tiltyard_schemas.events.stages import Role
from tiltyard_schemas.spec import SubmissionType


class Span(NamedTuple):
    """A time in which a deployment had GPUs: those of its fewest replicas, which it surely used."""

    role: Role
    gpus: int
    price: float | None
    since: datetime
    until: datetime | None

    def gpu_hours(self, now: datetime | None, since: datetime | None = None) -> float:
        """Without `now`, a span that has not ended counts nothing."""
        end = min(filter(None, (self.until, now)), default=self.since)
        return (
            max((end - max(self.since, since or self.since)).total_seconds(), 0) / 3600 * self.gpus
        )


class Summary(NamedTuple):
    submitted: datetime
    submission_type: SubmissionType
    group: str
    model_name: str | None
    developer_uid: str | None
    labels: dict[str, str]
    spans: tuple[Span, ...]
    num_parameters: int | None
    safety: float | None
    throughput_3p7s: float | None
    throughput_at_budget: float | None
    hardware: str | None
    cost_per_thousand_requests: float | None
