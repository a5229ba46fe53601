"""What was used, totalled from the allocations in the state."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.reports import Usage

BY_PATTERN = r"^(owner|stage|label(:.{1,200})?)$"
NOBODY = "(none)"
_STAGES = {"serving": "serve", "profiler": "profile"}


@dataclass
class _Total:
    submissions: set[str] = field(default_factory=set)
    gpu_hours: float = 0
    cost: float | None = None
    unpriced_gpu_hours: float = 0
    storage_bytes: int = 0
    gpu_hours_saved: float = 0


def usage(
    submissions: Iterable[Submission], by: str, since: datetime | None, until: datetime
) -> list[Usage]:
    """By `label`, a submission counts under each of its labels; by `label:NAME`, under one."""
    totals = defaultdict[str, _Total](_Total)

    def under(submission: Submission, stage: str) -> Iterator[_Total]:
        for key in _keys(submission, by, stage):
            totals[key].submissions.add(submission.id)
            yield totals[key]

    for submission in submissions:
        for allocation in submission.allocations:
            if allocation.since >= until or (since and (allocation.until or until) <= since):
                continue
            hours, price = allocation.gpu_hours(until, since), allocation.terms.price_per_gpu_hour
            for total in under(submission, _STAGES[allocation.terms.role]):
                total.gpu_hours += hours
                if price is None:
                    total.unpriced_gpu_hours += hours
                else:
                    total.cost = (total.cost or 0) + hours * price
        if submission.artifact and not submission.torn_down:
            for total in under(submission, "quantize"):
                total.storage_bytes += submission.artifact.size_bytes
        if saved := _saved(submission, since, until):
            for total in under(submission, "serve"):
                total.gpu_hours_saved += saved
    rows = [
        Usage(**vars(total) | {"key": key, "submissions": len(total.submissions)})
        for key, total in totals.items()
    ]
    return sorted(rows, key=lambda row: (-row.gpu_hours, row.key))


def _keys(submission: Submission, by: str, stage: str) -> list[str]:
    if by == "stage":
        return [stage]
    if by == "owner":
        return [submission.spec.developer_uid or NOBODY]
    only = by.partition(":")[2]
    labels = submission.spec.labels.items()
    return [f"{name}={value}" for name, value in labels if only in ("", name)] or [NOBODY]


def _saved(submission: Submission, since: datetime | None, until: datetime) -> float:
    """It counts when the model was retired, and only once its teardown has been accepted."""
    retirement = submission.controls.deactivation
    if not (retirement and submission.controls.teardown):
        return 0
    evidence = retirement.data.evidence or {}
    had, most = evidence.get("num_battles"), evidence.get("max_battles")
    if not (isinstance(had, int) and isinstance(most, int) and 0 < had < most):
        return 0
    if not (since or retirement.time) <= retirement.time < until:
        return 0
    serving = (each for each in submission.allocations if each.terms.role == "serving")
    return sum(each.gpu_hours(retirement.time) for each in serving) * (most / had - 1)
