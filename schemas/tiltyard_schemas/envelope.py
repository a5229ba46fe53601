"""CloudEvents 1.0 in structured JSON: the one form of every record on every topic."""

import codecs
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from difflib import get_close_matches
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tiltyard_schemas.problems import explain
from tiltyard_schemas.spec import ID_RULE, is_submission_id
from tiltyard_schemas.topics import FOLDED, Topic

MAX_EVENT_BYTES = 1_000_000
"""Just under what a Kafka broker takes by default."""

EVENT_TYPES: dict[str, type["Payload"]] = {}


class Part(BaseModel):
    """Part of an event. Unknown fields are ignored, so that old readers can read new events."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        use_attribute_docstrings=True,
        defer_build=True,
    )


class Payload(Part):
    """An event's `data`. A subclass that names its `topic` is an event type."""

    topic: ClassVar[Topic]
    event_type: ClassVar[str]

    def __init_subclass__(cls, topic: Topic | None = None, version: int = 1, **rest: Any) -> None:
        super().__init_subclass__(**rest)
        if topic is not None:
            cls.topic = topic
            cls.event_type = f"tiltyard.{cls.__name__}.v{version}"
            EVENT_TYPES[cls.event_type] = cls


P_co = TypeVar("P_co", bound=Payload, covariant=True)


@dataclass(frozen=True, slots=True)
class Event(Generic[P_co]):
    id: str
    source: str
    subject: str
    data: P_co
    time: datetime

    @property
    def identity(self) -> tuple[str, str, str, str]:
        """Two events with the same identity are duplicates, and only the first counts."""
        return self.source, self.id, self.data.event_type, self.subject

    def as_json(self) -> dict[str, Any]:
        return {
            "specversion": "1.0",
            "id": self.id,
            "source": self.source,
            "type": self.data.event_type,
            "subject": self.subject,
            "time": self.time.isoformat(),
            "datacontenttype": "application/json",
            "data": self.data.model_dump(mode="json"),
        }

    def encode(self) -> bytes:
        return json.dumps(self.as_json(), ensure_ascii=False, separators=(",", ":")).encode()


class Envelope(Part):
    specversion: Literal["1.0"]
    id: str = Field(min_length=1, max_length=512)
    """Unique within `source`. Send the same id again when unsure that a record arrived."""
    source: str = Field(min_length=1, max_length=512)
    """Who sent it."""
    type: str = Field(max_length=200)
    subject: str = Field(min_length=1, max_length=200)
    """What it is about, and the record's key."""
    time: datetime | None = None
    """When it happened. By default, the record's timestamp."""
    data: dict[str, Any] | None = None


class UnreadableError(ValueError):
    """A record is no event of its topic. `subject` is whom it concerns, if that could be told."""

    def __init__(self, reason: str, subject: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.subject = subject


class NewerVersionError(UnreadableError):
    """The event is of a type that this release knows, in a version that it does not."""

    def __init__(self, event_type: str, event_id: str, subject: str) -> None:
        super().__init__(
            f"{event_type} is newer than this release can read. "
            "Upgrade Tiltyard, or send the version that it knows.",
            subject,
        )
        self.event_type = event_type
        self.event_id = event_id


def decode(value: bytes, topic: Topic, received: datetime) -> Event[Payload]:
    """The event in a record of the topic. `received` stands in for a missing `time`."""
    envelope = _envelope(value)
    subject = envelope.subject
    kind = EVENT_TYPES.get(envelope.type)
    if kind is None:
        versioned = re.fullmatch(r"(.+)\.v[1-9]\d*", envelope.type)
        if versioned and f"{versioned[1]}.v1" in EVENT_TYPES:
            raise NewerVersionError(envelope.type, envelope.id, subject)
        raise UnreadableError(_unknown_type(envelope.type, topic), subject)
    if kind.topic is not topic:
        reason = f"{kind.event_type} is on the topic {topic}. Send it to {kind.topic}."
        raise UnreadableError(reason, subject)
    if topic in FOLDED and not is_submission_id(subject):
        raise UnreadableError(f"The subject is not a valid id. Use {ID_RULE}.", subject)
    try:
        data = kind.model_validate(envelope.data or {})
    except ValidationError as error:
        reason = f"Invalid {kind.__name__}: {explain(error.errors())}. Mend it and send it again."
        raise UnreadableError(reason, subject) from None
    time = envelope.time or received
    return Event(
        envelope.id,
        envelope.source,
        subject,
        data,
        time if time.tzinfo else time.replace(tzinfo=UTC),
    )


def _envelope(value: bytes) -> Envelope:
    if len(value) > MAX_EVENT_BYTES:
        raise UnreadableError(f"The record has {len(value)} bytes. Keep it to {MAX_EVENT_BYTES}.")
    try:
        return Envelope.model_validate_json(value.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        named = re.search(rb'"subject"\s*:\s*"([\w.-]{1,128})"', value)
        raise UnreadableError(
            f"The record is not a CloudEvent: {explain(error.errors())}. "
            "Send one JSON object with specversion, id, source, type, subject and data.",
            named[1].decode() if named else None,
        ) from None


def _unknown_type(name: str, topic: Topic) -> str:
    known = [kind.event_type for kind in EVENT_TYPES.values() if kind.topic is topic]
    choices = get_close_matches(name, known, n=1, cutoff=0.85) or known
    more = ", or another that asyncapi.yaml lists" * (len(choices) > 3)
    return f"The event type {name!r} is unknown. On {topic}, send {' or '.join(choices[:3])}{more}."
