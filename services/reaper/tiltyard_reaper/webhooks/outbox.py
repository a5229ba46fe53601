"""The outbox is read back from its topic, so a new leader or a replay repeats nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from tiltyard_chassis.bus import Message, Partition
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.follower import Follower, event_at_home
from tiltyard_schemas.events.webhooks import (
    Notice,
    OutboxEvent,
    WebhookQueued,
    WebhooksAdvanced,
    WebhookSettled,
)
from tiltyard_schemas.topics import Topic

_CURSOR = "cursor"


class Pending(NamedTuple):
    notice: Notice
    queued: datetime


class Outbox:
    """It follows its topic for as long as `run` runs. Its writes return once they are read back."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.pending = defaultdict[str, dict[str, Pending]](dict)
        """By receiver and then by the notice's id, oldest first."""
        self.cursor: WebhooksAdvanced | None = None
        self.on_queued: Callable[[str], None] = lambda receiver: None
        self._known: set[str] = set()
        follower = Follower(context.bus, [Topic.WEBHOOKS], self._take)
        self.run, self.catch_up = follower.run, follower.catch_up

    async def queue(self, notices: Iterable[tuple[str, Notice]]) -> None:
        """Queues each notice for its receiver, unless that has been done before."""
        context, new = self._context, dict[str, WebhookQueued]()
        for receiver, notice in notices:
            if (subject := f"{receiver}/{notice.id}") not in self._known:
                data = WebhookQueued(
                    installation=context.installation, receiver=receiver, notice=notice
                )
                new.setdefault(subject, data)
        if new:
            await context.publish_all([context.event(*each, id="queued") for each in new.items()])
            await self.catch_up()

    async def settle(self, receiver: str, notice: Notice, *, delivered: bool) -> None:
        settled = WebhookSettled(installation=self._context.installation, delivered=delivered)
        await self._context.publish(f"{receiver}/{notice.id}", settled, id="settled")
        await self.catch_up()

    async def advance(self, positions: Mapping[Partition, int], receivers: Iterable[str]) -> None:
        offsets = defaultdict[str, tuple[int, ...]](tuple)
        for partition, offset in sorted(positions.items()):
            offsets[partition.topic.value] += (offset,)
        cursor = WebhooksAdvanced(
            installation=self._context.installation, offsets=offsets, receivers=tuple(receivers)
        )
        await self._context.publish(_CURSOR, cursor)
        await self.catch_up()

    def _take(self, message: Message) -> None:
        event = event_at_home(self._context.bus, message)
        if not (event and isinstance(data := event.data, OutboxEvent)):
            return
        if data.installation != self._context.installation:
            return
        match data:
            case WebhooksAdvanced():
                self.cursor = data
            case WebhookQueued(receiver=receiver) if event.subject not in self._known:
                self._known.add(event.subject)
                self.pending[receiver][data.notice.id] = Pending(data.notice, event.time)
                self.on_queued(receiver)
            case WebhookSettled():
                self._known.add(event.subject)
                receiver, _, message_id = event.subject.partition("/")
                self.pending[receiver].pop(message_id, None)
