"""Every record on every topic is a CloudEvent 1.0 in structured JSON."""

import codecs
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from functools import lru_cache
from hashlib import blake2b
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tiltyard_schemas.problems import explain
from tiltyard_schemas.release import RELEASE, is_newer
from tiltyard_schemas.spec import ID_RULE, is_submission_id
from tiltyard_schemas.topics import FOLDED, Topic

_SHARED_FOLDER = re.compile(r"[\w-]+/[a-z0-9-]+\.[0-9a-f]+")
MAX_EVENT_BYTES = 1_000_000
"""This is just under a Kafka broker's default message limit."""

_EPOCH = datetime.fromtimestamp(0, UTC)

EVENT_TYPES: dict[str, type["Payload"]] = {}


class Lenient(BaseModel):
    """This base model ignores unknown fields, so that old readers can read new events."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        use_attribute_docstrings=True,
        defer_build=True,
    )


class Payload(Lenient):
    """A payload is an event's `data`. A subclass that names its `topic` is an event type."""

    topic: ClassVar[Topic]
    event_type: ClassVar[str]

    def __init_subclass__(
        cls, topic: Topic | None = None, version: int = 1, name: str | None = None, **rest: Any
    ) -> None:
        """A later version of a type has a class of its own, which gives the type's `name`."""
        super().__init_subclass__(**rest)
        if topic is not None:
            cls.topic = topic
            cls.event_type = f"tiltyard.{name or cls.__name__}.v{version}"
            EVENT_TYPES[cls.event_type] = cls


P_co = TypeVar("P_co", bound=Payload, covariant=True)


@dataclass(frozen=True, slots=True)
class Event(Generic[P_co]):
    id: str
    source: str
    subject: str
    data: P_co
    time: datetime
    release: str | None = field(default=RELEASE, compare=False)
    """The release of Tiltyard that wrote it. Other producers' events, and 0.1.0's, have none."""

    @property
    def identity(self) -> tuple[str, str, str, str]:
        """Two events with the same identity are duplicates, and only the first counts."""
        return self.source, self.id, self.data.event_type, self.subject

    @property
    def digest(self) -> bytes:
        """The digest is a short form of the identity."""
        return blake2b(repr(self.identity).encode(), digest_size=16).digest()

    def as_json(self) -> dict[str, Any]:
        return {
            "specversion": "1.0",
            "id": self.id,
            "source": self.source,
            "type": self.data.event_type,
            "subject": self.subject,
            "time": self.time.isoformat(),
            "datacontenttype": "application/json",
            **({"tiltyardrelease": self.release} if self.release else {}),
            "data": self.data.model_dump(mode="json"),
        }

    def encode(self) -> bytes:
        return json.dumps(self.as_json(), ensure_ascii=False, separators=(",", ":")).encode()


class Envelope(Lenient):
    specversion: Literal["1.0"]
    id: str = Field(min_length=1, max_length=512)
    """An id that is unique within `source`. Reuse it when resending a record that may be lost."""
    source: str = Field(min_length=1, max_length=512)
    """The producer that sent it."""
    type: str = Field(max_length=200)
    subject: str = Field(min_length=1, max_length=200)
    """What the event is about. It is also the record's key."""
    time: datetime | None = None
    """When it happened, with an offset. By default, the record's timestamp."""
    tiltyardrelease: Any = None
    """The release of Tiltyard that wrote it. Other producers leave it out."""
    data: dict[str, Any] | None = None

    @property
    def release(self) -> str | None:
        return self.tiltyardrelease if isinstance(self.tiltyardrelease, str) else None


class UnreadableError(ValueError):
    """A record is not a valid event of its topic. `subject` is its subject, if that is readable."""

    def __init__(self, reason: str, subject: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.subject = subject


class NewerEventError(UnreadableError):
    """The event may be valid, but only a later release can read it."""

    def __init__(self, reason: str, envelope: Envelope) -> None:
        super().__init__(reason, envelope.subject)
        self.event_type, self.event_id = envelope.type, envelope.id
        self.from_newer_release = is_newer(envelope.release)
        """If not, another producer sent a version of the type that this release does not know."""


def decode(value: bytes, topic: Topic, received: datetime) -> Event[Payload]:
    """Returns the event in a record of the topic. `received` stands in for a missing `time`."""
    envelope = _envelope(value)
    try:
        data = _payload(envelope, topic)
    except UnreadableError as error:
        versioned = re.fullmatch(r"(.+)\.v[1-9]\d*", envelope.type)
        unknown_version = versioned and envelope.type not in EVENT_TYPES
        if is_newer(envelope.release):
            reason = f"A newer release wrote this {envelope.type}. Upgrade Tiltyard."
        elif versioned and unknown_version and f"{versioned[1]}.v1" in EVENT_TYPES:
            reason = (
                f"{envelope.type} is newer than this release can read. "
                "Upgrade Tiltyard, or send the version that it knows."
            )
        else:
            raise
        raise NewerEventError(reason, envelope) from error
    time = _trusted_time(envelope.time, received)
    return Event(envelope.id, envelope.source, envelope.subject, data, time, envelope.release)


def _trusted_time(stated: datetime | None, received: datetime) -> datetime:
    """A time with no offset, or one that cannot be true, gives way to the record's timestamp."""
    received = received if received.tzinfo else received.replace(tzinfo=UTC)
    if _EPOCH + timedelta(days=11) < received < _EPOCH + timedelta(days=50):
        # The producer gave seconds, where Kafka wants milliseconds.
        received = _EPOCH + (received - _EPOCH) * 1000
    if stated and stated.tzinfo and stated.year > 1970 and stated - received < timedelta(days=1):
        return stated
    return received


def _payload(envelope: Envelope, topic: Topic) -> Payload:
    kind = EVENT_TYPES.get(envelope.type)
    if kind is None:
        reason = _unknown_type(envelope.type, topic)
    elif kind.topic is not topic:
        reason = f"{kind.event_type} is on the topic {topic}. Send it to {kind.topic}."
    elif topic in FOLDED and not (
        is_submission_id(envelope.subject)
        or (topic is Topic.CLAIMS and _SHARED_FOLDER.fullmatch(envelope.subject))
    ):
        reason = f"The subject is not a valid id. Use {ID_RULE}."
    else:
        try:
            return kind.model_validate(envelope.data or {})
        except ValidationError as error:
            problems = explain(error.errors())
            reason = f"Invalid {kind.__name__}: {problems}. Fix it and send it again."
    raise UnreadableError(reason, envelope.subject)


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


@lru_cache(maxsize=256)
def _unknown_type(name: str, topic: Topic) -> str:
    known = [kind.event_type for kind in EVENT_TYPES.values() if kind.topic is topic]
    choices = get_close_matches(name, known, n=1, cutoff=0.85) or known
    more = ", or another that asyncapi.yaml lists" * (len(choices) > 3)
    return f"The event type {name!r} is unknown. On {topic}, send {' or '.join(choices[:3])}{more}."
