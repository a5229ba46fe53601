"""Operators list dead letters, read them and redrive them with these functions."""

import re
from base64 import b64decode
from contextlib import aclosing

from msgspec.structs import asdict

from tiltyard_chassis.bus import Bus, Outgoing, Partition, partition_for
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.dead_letter_index import DeadLetterIndex
from tiltyard_chassis.state.follower import event_at_home, scan, scan_all
from tiltyard_schemas.api.reports import DeadLetter
from tiltyard_schemas.envelope import UnreadableError, decode
from tiltyard_schemas.events.operations import DeadLettered, Redriven
from tiltyard_schemas.topics import Topic


def listed(index: DeadLetterIndex) -> list[DeadLetter]:
    """Returns an index's letters, oldest first."""
    return [
        DeadLetter(id=name, refused_again=index.refused_again(entry), **asdict(entry))
        for name, entry in index.letters.items()
    ]


async def all_dead_letters(bus: Bus) -> list[DeadLetter]:
    """Reads the whole topic, of which a view keeps only the latest."""
    index = DeadLetterIndex(limit=None)
    async with aclosing(scan_all(bus, [Topic.DEAD_LETTERS])) as batches:
        async for batch in batches:
            for message in batch:
                if event := event_at_home(bus, message):
                    index.take(event, message.offset)
    return listed(index)


async def refused_record(context: Context, letter_id: str) -> tuple[DeadLettered, bytes]:
    """Returns a refused record's letter and its whole value. In a flood, records share a letter."""
    bus, known = context.bus, context.view.dead_letters.letters.get(letter_id)
    ends = await bus.end_offsets([Topic.DEAD_LETTERS])
    place, _, number = letter_id.rpartition("-")
    offset = int(number) if re.fullmatch("[0-9]{1,18}", number) else -1
    start = {Partition(Topic.DEAD_LETTERS, 0): known.offset if known else 0}
    async with aclosing(scan(bus, start, ends)) as batches:
        async for batch in batches:
            events = filter(None, (event_at_home(bus, message) for message in batch))
            for letter in (each.data for each in events if isinstance(each.data, DeadLettered)):
                runs = ((letter.offset, letter.offset), *letter.also)
                here = place == f"{letter.origin_topic}-{letter.partition}"
                if here and any(first <= offset <= last for first, last in runs):
                    return letter, await _value(context, letter, offset)
    raise BadInputError(
        f"There is no dead letter {letter_id[:100]!r}.", "`tiltyard dead-letters` lists them."
    )


async def redrive(
    context: Context, letter_id: str, corrected: bytes | None = None, *, key: str | None = None
) -> None:
    """Sends the record, or a corrected one, to the topic that it came from.

    It sends nothing if the view shows that the letter's latest redrive had this idempotency key.
    """
    known = context.view.dead_letters.letters.get(letter_id)
    if known and known.redrive and known.redrive.id == key:
        return
    letter, value = await refused_record(context, letter_id)
    value, topic, now = corrected or value, letter.origin_topic, context.clock.now()
    try:
        subject = decode(value, topic, now).subject
    except UnreadableError as error:
        raise BadInputError(
            f"It would be refused again. {error.reason}",
            f"Send a corrected record with: tiltyard dead-letters redrive {letter_id} --file FILE",
        ) from None
    home = partition_for(context.bus, topic, subject)
    offset = await _append(context.bus, Outgoing(home, subject.encode(), value, now))
    sent = Redriven(origin_topic=topic, partition=home.number, offset=offset)
    await context.publish(letter_id, sent, id=key)


async def _append(bus: Bus, record: Outgoing) -> int | None:
    """Appends a record, and reads it back to learn its offset."""
    home = record.partition
    start = (await bus.end_offsets([home.topic]))[home]
    await bus.append([record])
    async with aclosing(scan(bus, {home: start}, await bus.end_offsets([home.topic]))) as batches:
        async for batch in batches:
            for message in batch:
                if message.value == record.value:
                    return message.offset
    return None


async def _value(context: Context, letter: DeadLettered, offset: int) -> bytes:
    origin = Partition(letter.origin_topic, letter.partition)
    if letter.truncated or offset != letter.offset:
        async with aclosing(scan(context.bus, {origin: offset}, {origin: offset + 1})) as batches:
            async for batch in batches:
                if batch:
                    return batch[0].value
    return b64decode(letter.value_base64)
