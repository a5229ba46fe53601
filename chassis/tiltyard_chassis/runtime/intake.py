"""Intake accepts, forwards or dead-letters each record that a topic's owner reads."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Generic, NamedTuple, TypeVar

import structlog

from tiltyard_chassis.bus import FILLER_KEY, Bus, Message, Outgoing, Partition, partition_for
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.telemetry.metrics import DEAD_LETTERS
from tiltyard_schemas.envelope import Event, NewerEventError, Payload, UnreadableError, decode
from tiltyard_schemas.events.operations import DeadLettered
from tiltyard_schemas.topics import TRAITS

T = TypeVar("T")

MOST_QUOTED = 600_000
"""This many bytes of a refused record still fit an event in base64."""
LETTERS_A_MINUTE = 100
"""Past this many, records share letters, and stay whole only at their origin."""
REASONS_A_BATCH, QUOTED_IN_A_FLOOD = 5, 1000
NO_SUBJECT = "(unknown)"

Refused = tuple[Message, UnreadableError]

log = structlog.get_logger()


class Triage(NamedTuple, Generic[T]):
    accepted: list[tuple[Message, T]]
    misrouted: list[tuple[Message, Event[Payload]]]
    """These are valid, but count only in their subject's home partition."""
    refused: list[Refused]
    deferred: list[tuple[Message, NewerEventError]]
    """A newer release wrote these, and they will count after an upgrade."""


def triage(
    bus: Bus, messages: Iterable[Message], accept: Callable[[Event[Payload]], T]
) -> Triage[T]:
    """Sorts records, with no I/O. `accept` refuses an event by raising UnreadableError."""
    found = Triage[T]([], [], [], [])
    for message in messages:
        if message.key == FILLER_KEY and not message.value:
            continue
        try:
            event = decode(message.value, message.topic, message.timestamp)
            value = accept(event)
        except UnreadableError as error:
            if isinstance(error, NewerEventError) and error.from_newer_release:
                found.deferred.append((message, error))
            else:
                found.refused.append((message, error))
            continue
        if partition_for(bus, message.topic, event.subject) == message.partition:
            found.accepted.append((message, value))
        else:
            found.misrouted.append((message, event))
    return found


async def forward(bus: Bus, misrouted: Sequence[tuple[Message, Event[Payload]]]) -> None:
    """Copies misrouted records, unchanged, to their home partitions."""
    copies = [
        Outgoing(
            partition_for(bus, m.topic, event.subject), event.subject.encode(), m.value, m.timestamp
        )
        for m, event in misrouted
    ]
    if copies:
        await bus.append(copies)


def dead_letter_id(message: Message) -> str:
    return f"{message.topic}-{message.partition.number}-{message.offset}"


async def dead_letter(context: Context, refused: Sequence[Refused]) -> None:
    """Publishes refused records to `dead-letters`, except those that are there already."""
    index = context.view.dead_letters
    new = [each for each in refused if not index.covers(each[0].partition, each[0].offset)]
    if not new:
        return
    minute_ago = context.clock.now() - timedelta(minutes=1)
    recent = sum(letter.time > minute_ago for letter in index.letters.values())
    allowance = max(LETTERS_A_MINUTE - recent, 0)
    letters = [_letter(context, [each], MOST_QUOTED) for each in new[:allowance]]
    letters += [_letter(context, group, QUOTED_IN_A_FLOOD) for group in _groups(new[allowance:])]
    await context.publish_all(letters)
    await context.view.catch_up()
    for message, _ in new:
        DEAD_LETTERS.labels(message.topic).inc()
    for each in letters:
        log.warning(
            f"Refused a record. {each.data.reason}", dead_letter=each.id, submission_id=each.subject
        )
    if not allowance and len(new) < LETTERS_A_MINUTE:
        # A steady trickle would else get a letter for each record after all.
        await context.clock.sleep(1)


def _groups(refused: Sequence[Refused]) -> list[list[Refused]]:
    """Each of the first few reasons keeps a letter of its own, so a flood hides no other fault."""
    groups: dict[tuple[Partition, str | None], list[Refused]] = {}
    for message, error in refused:
        own = (message.partition, error.reason)
        key = own if own in groups or len(groups) < REASONS_A_BATCH else (message.partition, None)
        groups.setdefault(key, []).append((message, error))
    return list(groups.values())


def _letter(context: Context, group: Sequence[Refused], quoted: int) -> Event[DeadLettered]:
    (message, error), runs = group[0], list[tuple[int, int]]()
    for offset in (each.offset for each, _ in group[1:]):
        first = runs.pop()[0] if runs and runs[-1][1] == offset - 1 else offset
        runs.append((first, offset))
    if TRAITS[message.topic].retention == "expires":
        # Dead letters are kept forever, and users' text must not be.
        quoted = 0
    letter = DeadLettered(
        reason=error.reason,
        origin_topic=message.topic,
        partition=message.partition.number,
        offset=message.offset,
        key_base64=b64encode(message.key[:1000]).decode() if message.key else None,
        value_base64=b64encode(message.value[:quoted]).decode(),
        truncated=len(message.value) > quoted,
        also=tuple(runs),
    )
    return context.event(error.subject or NO_SUBJECT, letter, id=dead_letter_id(message))
