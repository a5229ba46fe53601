"""This module totals GPU-hours, cost and storage from the allocations in the state."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

from tiltyard_schemas.api.reports import Usage
from tiltyard_schemas.events.quantize import Artifact
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.fold.summary import Summary

BY_PATTERN = r"^(owner|stage|label(:.{1,200})?)$"
NO_KEY = "(none)"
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
    """Groups usage by a key. `label` counts a submission under each label, `label:NAME` one."""
    totals = defaultdict[str, _Total](_Total)

    def totals_for(name: str, summary: Summary, stage: str) -> Iterator[_Total]:
        for key in _keys(summary, by, stage):
            totals[key].submissions.add(name)
            yield totals[key]

    # A fixed order makes every replica round alike.
    submissions = sorted(submissions, key=lambda each: each.id)
    sharers = Counter(part.folder for each in submissions for part in _stored(each))
    for submission in submissions:
        summary = submission.summary
        for span in submission.spans():
            if span.since >= until or (since and (span.until or until) <= since):
                continue
            hours, cost = span.gpu_hours(until, since), span.cost(until, since)
            for total in totals_for(submission.id, summary, _STAGES[span.role]):
                total.gpu_hours += hours
                if cost is None:
                    total.unpriced_gpu_hours += hours
                else:
                    total.cost = (total.cost or 0) + cost
        if stored := _stored(submission):
            for total in totals_for(submission.id, summary, "quantize"):
                total.storage_bytes += sum(
                    part.size_bytes // sharers[part.folder] for part in stored
                )
        if saved := _gpu_hours_saved(submission, since, until):
            for total in totals_for(submission.id, summary, "serve"):
                total.gpu_hours_saved += saved
    rows = [
        Usage(**vars(total) | {"key": key, "submissions": len(total.submissions)})
        for key, total in totals.items()
    ]
    return sorted(rows, key=lambda row: (-row.gpu_hours, row.key))


def _stored(submission: Submission) -> tuple[Artifact, ...]:
    return submission.artifact.parts if not submission.torn_down and submission.artifact else ()


def _keys(summary: Summary, by: str, stage: str) -> list[str]:
    if by == "stage":
        return [stage]
    if by == "owner":
        return [summary.developer_uid or NO_KEY]
    only = by.partition(":")[2]
    labels = summary.labels.items()
    return [f"{name}={value}" for name, value in labels if only in ("", name)] or [NO_KEY]


def _gpu_hours_saved(submission: Submission, since: datetime | None, until: datetime) -> float:
    """Estimates the GPU-hours saved, dated at the retirement, once the teardown is accepted."""
    retirement = submission.controls.deactivation
    if not (retirement and submission.controls.teardown):
        return 0
    evidence = retirement.data.evidence or {}
    battles, limit = evidence.get("num_battles"), evidence.get("max_battles")
    if not (isinstance(battles, int) and isinstance(limit, int) and 0 < battles < limit):
        return 0
    if not (since or retirement.time) <= retirement.time < until:
        return 0
    serving = (each for each in submission.spans() if each.role == "serving")
    return sum(each.gpu_hours(retirement.time) for each in serving) * (limit / battles - 1)
