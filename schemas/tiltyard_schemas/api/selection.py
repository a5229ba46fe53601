"""A selection filters submissions. The durations and times that users type are parsed here."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.record import Status
from tiltyard_schemas.spec import Name, SubmissionId, SubmissionType
from tiltyard_schemas.strict import Strict

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def read_seconds(text: Any) -> Any:
    """Parses a duration such as `90`, `15m`, `12h`, `7d` or `2w`."""
    if not isinstance(text, str):
        return text
    if match := re.fullmatch(r"(\d{1,10}(?:\.\d*)?) ?([smhdw]?)", text.strip().lower()):
        return float(match[1]) * _UNITS[match[2] or "s"]
    raise ValueError("give a length of time, such as 90s, 15m, 12h or 7d")


def read_time(text: str, now: datetime) -> datetime:
    """Parses an ISO 8601 date or time, by default in UTC, or an age such as `7d`."""
    try:
        if text.strip().lower() == "now":
            return now
        if text.strip()[-1:].lower() in _UNITS:
            return now - timedelta(seconds=read_seconds(text))
        time = datetime.fromisoformat(text.strip())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError("give a time, such as 2026-03-01T12:00Z, or an age, such as 7d") from None


Seconds = Annotated[float, BeforeValidator(read_seconds), Field(ge=0, le=1e10)]


class Selection(Strict):
    """A submission must meet every field that is given."""

    submission_id: SubmissionId | None = None
    status: tuple[Status, ...] = ()
    """The submission has any of these statuses."""
    owner: Name | None = None
    label: tuple[str, ...] = Field((), max_length=64)
    """Each is `name=value`, or `name` for any value."""
    submission_type: SubmissionType | None = None
    older_than: Seconds | None = None
    newer_than: Seconds | None = None

    @property
    def selects_all(self) -> bool:
        return all(getattr(self, name) in (None, ()) for name in Selection.model_fields)

    def takes(self, submission: Submission, now: datetime) -> bool:
        spec, age = submission.summary, (now - submission.submitted).total_seconds()
        labels = (each.partition("=") for each in self.label)
        return (
            self.submission_id in (None, submission.id)
            and self.owner in (None, spec.developer_uid)
            and self.submission_type in (None, spec.submission_type)
            and (self.older_than is None or age >= self.older_than)
            and (self.newer_than is None or age < self.newer_than)
            and all(spec.labels.get(k) == v if eq else k in spec.labels for k, eq, v in labels)
            and (not self.status or submission.status in self.status)
        )
