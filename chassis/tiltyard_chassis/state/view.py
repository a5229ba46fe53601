"""A view is one service's own fold of the topics."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from datetime import datetime
from functools import cache, partial

from tiltyard_chassis.bus import Bus, Message, Partition, partition_for
from tiltyard_chassis.state.dead_letter_index import DeadLetterIndex
from tiltyard_chassis.state.follower import Follower
from tiltyard_chassis.state.snapshots import Snapshot
from tiltyard_chassis.telemetry.metrics import OUTDATED
from tiltyard_schemas.envelope import NewerEventError, UnreadableError, decode
from tiltyard_schemas.events.operations import DeadLettered, Redriven
from tiltyard_schemas.events.ratings import Rated, Unrated
from tiltyard_schemas.fold.records import record_of
from tiltyard_schemas.fold.safety_gate import OPEN_GATE, SafetyGate
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.record import SubmissionRecord
from tiltyard_schemas.topics import FOLDED, Topic


class ChangeFeed:
    """A feed collects the ids that change in a view, for one reader."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._any = asyncio.Event()

    def add(self, ids: set[str]) -> None:
        self._ids |= ids
        self._any.set()

    async def next(self, timeout: float | None = None) -> set[str]:
        """Waits for a change since the last call, or for the timeout. Returns the ids that changed,
        which are none when the change concerned no single submission."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._any.wait()
        ids, self._ids = self._ids, set()
        self._any.clear()
        return ids


@cache
def _shared(names: frozenset[str]) -> set[str]:
    return set(names)


def _compact(rating: Rated) -> Rated:
    """Half of a rating's memory is pydantic's set of its given fields. Frozen ones can share it."""
    for each in filter(None, (rating, rating.people)):
        names = _shared(frozenset(each.model_fields_set))
        object.__setattr__(each, "__pydantic_fields_set__", names)
    return rating


class View:
    """Reading a view never blocks. Call `catch_up` before acting on what it shows."""

    def __init__(self, bus: Bus, gate: SafetyGate = OPEN_GATE) -> None:
        self.state = State()
        self.gate = gate
        self.ratings: dict[str, Rated] = {}
        self.dead_letters = DeadLetterIndex()
        self._newer: dict[str, str] = {}
        self._bus = bus
        self._watchers: list[Callable[[set[str]], None]] = []
        follower = Follower(bus, (*FOLDED, Topic.RATINGS, Topic.DEAD_LETTERS), self._take)
        self.run, self.catch_up = follower.run, follower.catch_up
        self._follower = follower
        self.snapshot = Snapshot()
        """The snapshot that the view started from."""

    def restore(self, snapshot: Snapshot) -> None:
        """Loads a snapshot. Call it at most once, and before `run`."""
        self.snapshot = snapshot
        recall = partial(snapshot.events, checkpoints=False)
        for subject in snapshot.records:
            if summary := snapshot.torn_down.get(subject):
                self.state.archive(subject, summary, recall)
            else:
                for event in snapshot.events(subject):
                    self.state.apply(event)
        self.state.claims.restore(snapshot.removed, snapshot.shares)
        for event in snapshot.claim_events():
            self.state.apply(event)
        for subject, (time, value) in snapshot.ratings.items():
            if isinstance(rating := decode(value, Topic.RATINGS, time).data, Rated):
                self.ratings[subject] = _compact(rating)
        self.dead_letters = deepcopy(snapshot.dead_letters)
        self._follower.positions.update(snapshot.ends)

    @property
    def positions(self) -> dict[Partition, int]:
        return self._follower.positions

    @property
    def outdated(self) -> dict[str, str]:
        """These are the types of the events that are too new to read, by their ids. One might be
        a hold, so nothing may be retired or deleted while there are any."""
        disregarded = self.state.control.disregarded
        return {event: kind for event, kind in self._newer.items() if event not in disregarded}

    def record(self, submission: Submission, now: datetime | None = None) -> SubmissionRecord:
        return record_of(submission, self.ratings.get(submission.id), self.gate, now)

    @contextmanager
    def watching(self, watcher: Callable[[set[str]], None]) -> Iterator[None]:
        """Calls `watcher` after each event, with the ids of submissions that may have changed."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    @contextmanager
    def changes(self) -> Iterator[ChangeFeed]:
        changes = ChangeFeed()
        with self.watching(changes.add):
            yield changes

    def _take(self, message: Message) -> None:
        changed = self._fold(message)
        if self._newer:
            OUTDATED.set(len(self.outdated))
        for watcher in tuple(self._watchers):
            watcher(changed)

    def _fold(self, message: Message) -> set[str]:
        try:
            event = decode(message.value, message.topic, message.timestamp)
        except UnreadableError as error:
            if isinstance(error, NewerEventError) and (
                message.topic is Topic.CONTROL
                or (error.from_newer_release and message.topic in FOLDED)
            ):
                self._newer[error.event_id] = error.event_type
            return set()
        subject = event.subject
        if partition_for(self._bus, message.topic, subject) != message.partition:
            return set()
        match event.data:
            case Rated() as rating:
                self.ratings[subject] = _compact(rating)
            case Unrated():
                self.ratings.pop(subject, None)
            case DeadLettered() | Redriven():
                self.dead_letters.take(event, message.offset)
            case _:
                return self.state.apply(event)
        return {subject}
