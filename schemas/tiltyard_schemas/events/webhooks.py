"""These events are the reaper's outbox of webhooks. They name receivers, and hold no address."""

from datetime import datetime
from typing import Literal

from pydantic import JsonValue

from tiltyard_schemas.envelope import Lenient, Payload
from tiltyard_schemas.topics import Topic

NoticeType = Literal[
    "submission.ready",
    "submission.failed",
    "submission.unhealthy",
    "submission.recovered",
    "submission.retired",
    "submission.expiring",
    "alias.promoted",
    "alias.rolled_back",
]


class Notice(Lenient):
    """A notice is the content of a webhook, before it takes a receiver's format."""

    id: str
    """The `webhook-id`. It is the same for every attempt and every receiver."""
    type: str
    timestamp: datetime
    """When it happened."""
    text: str
    """What happened, for a person to read."""
    data: dict[str, JsonValue]


class OutboxEvent(Payload):
    installation: str
    """A copy that is a new installation ignores the original's outbox."""


class WebhookQueued(OutboxEvent, topic=Topic.WEBHOOKS):
    """A notice is to be sent to a receiver. The subject is the receiver and the notice's id."""

    receiver: str
    notice: Notice


class WebhookSettled(OutboxEvent, topic=Topic.WEBHOOKS):
    """The notice of this subject is never sent again."""

    delivered: bool
    """If not, the reaper gave up."""


class WebhooksAdvanced(OutboxEvent, topic=Topic.WEBHOOKS):
    """The notices of all records before these offsets have been queued."""

    offsets: dict[str, tuple[int, ...]]
    """By topic, an offset for each partition."""
    receivers: tuple[str, ...]
    """These receivers get the notices of the records from there on."""
