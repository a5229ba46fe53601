"""The gateway and the operators' commands return these reports."""

from datetime import datetime

from tiltyard_schemas.api.traffic import CanaryRecord
from tiltyard_schemas.envelope import Lenient
from tiltyard_schemas.events.operations import LogLevel
from tiltyard_schemas.events.stages import Role
from tiltyard_schemas.record import Status
from tiltyard_schemas.topics import Topic


class LogLine(Lenient):
    offset: int
    """Pass this as `after` to get the lines that follow."""
    time: datetime
    level: LogLevel
    stage: str | None
    message: str
    done: float | None = None
    total: float | None = None


class BulkResult(Lenient):
    """This is the result, real or in a dry run, of a bulk action on one submission."""

    submission_id: str
    status: Status
    done: bool
    reason: str | None = None
    """Why the action did not apply to it."""


class AliasRecord(Lenient):
    name: str
    target: str
    previous: str | None
    canary: CanaryRecord | None = None
    """The canary that is running, if one is. `target` is its incumbent."""


class Usage(Lenient):
    key: str
    """The owner, the label as `name=value`, or the stage."""
    submissions: int
    gpu_hours: float
    cost: float | None
    """The cost on hardware that has a price; null if none has. A CPU replica counts as a GPU."""
    unpriced_gpu_hours: float
    storage_bytes: int
    """The size of the artifacts that are in the store now."""
    gpu_hours_saved: float
    """What retired models would have used, at their own pace, to reach the most battles allowed."""


class PoolUse(Lenient):
    hardware: str
    role: Role
    in_use: int
    budget: int | None
    waiting: tuple[str, ...]
    stuck: str | None = None
    """If it cannot free itself for those that wait: why, and the remedy."""


class Overview(Lenient):
    installation: str
    paused: bool
    pause_reason: str | None
    statuses: dict[Status, int]
    """The number of submissions with each status, except `torndown`."""
    pools: tuple[PoolUse, ...]
    unknown_control_events: dict[str, str]
    """The types of unreadable events, by id. While there are any, nothing is retired or deleted."""


class Lag(Lenient):
    group: str
    topic: Topic
    lag: int


class DeadLetter(Lenient):
    id: str
    subject: str
    time: datetime
    reason: str
    redriven: bool
    records: int = 1
    """In a flood, one letter stands for many records."""
    refused_again: bool = False
    """Whether its latest redrive was refused too, and has a letter of its own."""
