"""A snapshot is a cache in the store, which lets a service start without reading all history.

It holds events and not state: each submission's own records up to some offsets, compressed. Live
submissions are folded from them at the start, and torn-down ones when they are asked about. It may
be deleted at any time, and one that does not match the bus or this release is ignored.
"""

import mmap
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import aclosing, suppress
from copy import copy, deepcopy
from datetime import datetime
from tempfile import TemporaryFile

import msgspec
import structlog
from xxhash import xxh3_64_digest

from tiltyard_chassis.bus import Bus, Message, Partition
from tiltyard_chassis.state.dead_letter_index import DeadLetterIndex
from tiltyard_chassis.state.follower import event_at_home, scan, scan_all
from tiltyard_chassis.store import Store
from tiltyard_schemas import Event, InstallationNamed, Payload, Topic, decode
from tiltyard_schemas.events.stages import Checkpoint
from tiltyard_schemas.fold.claims import Claims
from tiltyard_schemas.fold.shares import Shares
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.summary import Summary
from tiltyard_schemas.release import RELEASE
from tiltyard_schemas.topics import FOLDED

COVERED = (
    *(each for each in FOLDED if each is not Topic.CONTROL),
    Topic.RATINGS,
    Topic.DEAD_LETTERS,
)
"""Snapshots leave out `control`, which is short and whose order binds all submissions."""

Stored = tuple[Topic, datetime, bytes, bool]
"""A record's topic, timestamp and value, and whether it is only a checkpoint."""
_RECORDS, _SHARES = msgspec.msgpack.Decoder(list[Stored]), msgspec.msgpack.Decoder(Shares)

log = structlog.get_logger()


class _PackedShares(Mapping[str, Shares]):
    """Packed, they take a fifth of the memory. Few are ever read."""

    def __init__(self, packed: Mapping[str, bytes]) -> None:
        self._packed = packed

    def __getitem__(self, name: str) -> Shares:
        return _SHARES.decode(self._packed[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)


class Snapshot(msgspec.Struct, forbid_unknown_fields=True):
    ends: dict[Partition, int] = {}
    last: dict[Partition, tuple[int, bytes]] = {}
    """The offset and digest of each partition's last record, which identify the bus."""
    records: dict[str, memoryview] = {}
    """Those that were loaded are views of a file, and take memory only while they are read."""
    torn_down: dict[str, Summary] = {}
    ratings: dict[str, tuple[datetime, bytes]] = {}
    claims: list[tuple[datetime, bytes]] = []
    """These records of `claims` took effect, and are about what has not been removed."""
    removed: set[str] = set()
    packed_shares: dict[str, bytes] = {}
    dead_letters: DeadLetterIndex = msgspec.field(default_factory=DeadLetterIndex)

    @property
    def shares(self) -> Mapping[str, Shares]:
        """This says who paid for each engine that has been removed."""
        return _PackedShares(self.packed_shares)

    def _stored(self, subject: str) -> list[Stored]:
        packed = self.records.get(subject)
        return _RECORDS.decode(zlib.decompress(packed)) if packed else []

    def events(self, subject: str, *, checkpoints: bool = True) -> Iterator[Event[Payload]]:
        seen = set()
        for topic, time, value, is_checkpoint in self._stored(subject):
            if checkpoints or not is_checkpoint:
                event = decode(value, topic, time)
                if event.identity not in seen:
                    seen.add(event.identity)
                    yield event

    def take(self, bus: Bus, messages: list[Message]) -> set[str]:
        """Adds records. Returns the submissions that changed, which must then be summarized."""
        new = defaultdict[str, list[Stored]](list)
        for message in messages:
            self.last[message.partition] = (message.offset, xxh3_64_digest(message.value))
            if (event := event_at_home(bus, message)) is None:
                continue
            if message.topic is Topic.RATINGS:
                self.ratings[event.subject] = (message.timestamp, message.value)
            elif message.topic is Topic.DEAD_LETTERS:
                self.dead_letters.take(event, message.offset)
            elif message.topic is Topic.CLAIMS:
                self.claims.append((message.timestamp, message.value))
            else:
                record = (message.topic, message.timestamp, message.value)
                new[event.subject].append((*record, isinstance(event.data, Checkpoint)))
        for subject, more in new.items():
            packed = zlib.compress(msgspec.msgpack.encode(self._stored(subject) + more))
            self.records[subject] = memoryview(packed)
        return set(new)

    def summarize(self, subject: str) -> None:
        state = State()
        for event in self.events(subject, checkpoints=False):
            state.apply(event)
        if (submission := state.get(subject)) and submission.torn_down:
            self.torn_down[subject] = submission.summary

    def claim_events(self) -> Iterator[Event[Payload]]:
        return (decode(value, Topic.CLAIMS, time) for time, value in self.claims)

    def compact_claims(self) -> None:
        claims, seen, effective = Claims(), set(), []
        claims.restore(self.removed, self.shares)
        for record, event in zip(self.claims, self.claim_events(), strict=True):
            if event.identity not in seen and claims.apply(event) is not None:
                effective.append((event.subject, record))
            seen.add(event.identity)
        self.claims = [record for name, record in effective if name not in claims.removed]
        self.removed = claims.removed
        for name in sorted((claims.shares.keys() & self.removed) - self.packed_shares.keys()):
            self.packed_shares[name] = msgspec.msgpack.encode(claims.shares[name])

    def copy(self) -> "Snapshot":
        """Returns a shallow copy, which shares the records' bytes."""
        *tables, dead_letters = msgspec.structs.astuple(self)
        return Snapshot(*[*map(copy, tables), deepcopy(dead_letters)])

    def save(self, store: Store, key: str) -> None:
        body = msgspec.msgpack.encode(self)
        with store.upload(key, len(head := checksum(body)) + len(body)) as upload:
            upload.write(head)
            upload.write(body)


def key_of(installation: str) -> str:
    return f"snapshots/{installation}/events"


def checksum(body: bytes | memoryview) -> bytes:
    # Another release may count other records, or summarize them otherwise.
    return xxh3_64_digest(RELEASE.encode() + xxh3_64_digest(body))


async def installation_on(bus: Bus) -> str | None:
    async with aclosing(scan_all(bus, [Topic.CONTROL])) as batches:
        async for batch in batches:
            for event in filter(None, (event_at_home(bus, message) for message in batch)):
                if isinstance(event.data, InstallationNamed):
                    return event.subject
    return None


async def open_snapshot(bus: Bus, data: bytes | None) -> Snapshot:
    """Decodes a snapshot. Returns an empty one unless it is intact and of this release and bus."""
    if not data:
        return Snapshot()
    body, snapshot = memoryview(data)[8:], None
    if data[:8] == checksum(body):
        with suppress(msgspec.DecodeError):
            snapshot = _decode(body)
    if snapshot and await _matches(bus, snapshot):
        return snapshot
    log.info("The snapshot is of another release or bus. Reading the topics whole.")
    return Snapshot()


def _decode(body: memoryview) -> Snapshot:
    """Most of a snapshot is the records of the torn-down, which are seldom read again."""
    try:
        with TemporaryFile() as file:
            file.write(body)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        # A full disk must not keep a service from starting.
        return msgspec.msgpack.decode(body, type=Snapshot)
    snapshot = msgspec.msgpack.decode(mapped, type=Snapshot)
    mapped.madvise(mmap.MADV_DONTNEED)
    return snapshot


async def _matches(bus: Bus, snapshot: Snapshot) -> bool:
    """Says whether the bus has the snapshot's records. One restored from a backup may not."""
    ends = await bus.end_offsets(COVERED)
    if ends.keys() != snapshot.ends.keys() or any(ends[p] < at for p, at in snapshot.ends.items()):
        return False
    return await has_records(bus, snapshot.last)


async def has_records(bus: Bus, last: Mapping[Partition, tuple[int, bytes]]) -> bool:
    """Says whether the records at these offsets, which must exist, have these digests."""
    start = {partition: offset for partition, (offset, _) in last.items()}
    async with aclosing(scan(bus, start, {p: at + 1 for p, at in start.items()})) as batches:
        async for batch in batches:
            if any(xxh3_64_digest(e.value) != last[e.partition][1] for e in batch):
                return False
    return True
