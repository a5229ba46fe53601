"""Each service knows which records were refused, and the reasons of the latest."""

from bisect import bisect_left, bisect_right
from datetime import datetime

import msgspec

from tiltyard_chassis.bus import Partition
from tiltyard_schemas.envelope import Event, Payload
from tiltyard_schemas.events.operations import DeadLettered, Redriven


class Redrive(msgspec.Struct):
    """A redrive wrote the record here. `id` is that of its Redriven event."""

    id: str
    partition: Partition
    offset: int


class Entry(msgspec.Struct):
    subject: str
    reason: str
    time: datetime
    offset: int
    """This is the letter's own offset in `dead-letters`."""
    records: int
    redriven: bool = False
    redrive: Redrive | None = None
    """This is the latest redrive, if it said where it wrote."""


class DeadLetterIndex(msgspec.Struct):
    limit: int | None = 1000
    letters: dict[str, Entry] = {}
    """These are the latest `limit` letters by id, oldest first."""
    refused: dict[Partition, list[int]] = {}
    """Each list has the start and the end of every run of refused offsets, in order."""

    def take(self, event: Event[Payload], offset: int) -> None:
        letter = event.data
        if isinstance(letter, Redriven) and event.subject in self.letters:
            entry = self.letters[event.subject]
            entry.redriven, entry.redrive = True, None
            if letter.origin_topic and letter.partition is not None and letter.offset is not None:
                partition = Partition(letter.origin_topic, letter.partition)
                entry.redrive = Redrive(event.id, partition, letter.offset)
        if not isinstance(letter, DeadLettered):
            return
        runs = [(letter.offset, letter.offset), *letter.also]
        bounds = self.refused.setdefault(Partition(letter.origin_topic, letter.partition), [])
        for first, last in runs:
            low, high = bisect_left(bounds, first), bisect_right(bounds, last + 1)
            bounds[low:high] = [first][low % 2 :] + [last + 1][high % 2 :]
        records = sum(last - first + 1 for first, last in runs)
        entry = Entry(event.subject, letter.reason, event.time, offset, records)
        self.letters.setdefault(event.id, entry)
        if self.limit and len(self.letters) > self.limit:
            del self.letters[next(iter(self.letters))]

    def covers(self, partition: Partition, offset: int) -> bool:
        return bisect_right(self.refused.get(partition, ()), offset) % 2 == 1

    def refused_again(self, entry: Entry) -> bool:
        return bool(entry.redrive and self.covers(entry.redrive.partition, entry.redrive.offset))

    def latest_about(self, subject: str) -> Entry | None:
        return next((e for e in reversed(self.letters.values()) if e.subject == subject), None)
