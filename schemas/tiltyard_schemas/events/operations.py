"""These events carry each submission's log, and the dead letters."""

from typing import Literal

from tiltyard_schemas.envelope import Payload
from tiltyard_schemas.topics import Topic

LogLevel = Literal["info", "warning", "error"]


class Logged(Payload, topic=Topic.PROGRESS):
    """This is a line of one submission's log. With `done`, it reports progress."""

    message: str
    level: LogLevel = "info"
    stage: str | None = None
    done: float | None = None
    total: float | None = None


class DeadLettered(Payload, topic=Topic.DEAD_LETTERS):
    """A record was refused. The subject is the record's own, if that was readable."""

    reason: str
    origin_topic: Topic
    partition: int
    offset: int
    key_base64: str | None = None
    value_base64: str
    truncated: bool = False
    """Whether the record is not quoted whole, since it is long, or holds text that must expire.
    The original is in its topic."""
    also: tuple[tuple[int, int], ...] = ()
    """In a flood: the first and last offset of each further run of records that were refused in
    the same partition. They get no letter of their own."""


class Redriven(Payload, topic=Topic.DEAD_LETTERS):
    """A refused record was sent to its topic again. The subject is the dead letter's id."""

    origin_topic: Topic | None = None
    partition: int | None = None
    offset: int | None = None
    """Where the record was written this time. Release 0.1.0 does not say."""
