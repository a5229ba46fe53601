"""The bus carries events: on SQLite on one machine, and on Kafka in production.

A topic has partitions, and each is an append-only sequence of records. An outage is a
TransientError, and a refusal a PermanentError.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple, Protocol

from aiokafka.partitioner import murmur2

from tiltyard_chassis.settings import Settings
from tiltyard_schemas.topics import TRAITS, Topic

FILLER_KEY = b"tiltyard/filler"
"""A copy puts an empty record with this key where the original has an offset and no record."""


class Partition(NamedTuple):
    topic: Topic
    number: int


class Outgoing(NamedTuple):
    partition: Partition
    key: bytes | None
    value: bytes
    timestamp: datetime


def tombstone(partition: Partition, key: bytes, now: datetime) -> Outgoing:
    """In an erasable topic, a record with no value stands for the erasure of its key."""
    return Outgoing(partition, key, b"", now)


class Message(NamedTuple):
    partition: Partition
    offset: int
    key: bytes | None
    value: bytes
    timestamp: datetime

    @property
    def topic(self) -> Topic:
        return self.partition.topic


class Reader(Protocol):
    async def poll(self, timeout: float) -> list[Message]:
        """Returns the next records in partition order, and waits for some until the timeout."""

    @property
    def positions(self) -> Mapping[Partition, int]:
        """`poll` has returned every record that still exists before these offsets."""


class Subscription(Reader, Protocol):
    """A subscription is a consumer group member. It must keep polling to keep its partitions."""

    async def commit(self, offsets: Mapping[Partition, int]) -> bool:
        """Commits the group's offsets. Returns False if that failed, as during a rebalance."""

    @property
    def assignment(self) -> frozenset[Partition]: ...

    @property
    def generation(self) -> int:
        """This rises at each rebalance, after which `poll` restarts at the committed offsets."""


class Bus(Protocol):
    """Group names are given without the installation's topic prefix."""

    def partitions(self, topic: Topic) -> int:
        """Subjects are hashed over this many. Partitions added later are nobody's home."""

    async def append(self, records: Sequence[Outgoing]) -> None:
        """Returns once all records are durable. After an error, some may still be written."""

    async def end_offsets(
        self, topics: Iterable[Topic], *, stable: bool = False
    ) -> dict[Partition, int]:
        """Returns the offset that each partition's next record will get. With `stable`, that of
        the first record of an open transaction, before which readers wait."""

    def reader(self, start: Mapping[Partition, int]) -> AbstractAsyncContextManager[Reader]:
        """Opens a reader in no group, at these offsets or at the oldest remaining record."""

    def subscribe(
        self, group: str, topics: Sequence[Topic]
    ) -> AbstractAsyncContextManager[Subscription]: ...

    async def committed(self, group: str, topics: Iterable[Topic]) -> dict[Partition, int]:
        """Returns the group's offset in each partition, or 0 where it has none."""

    async def rewind(self, group: str, offsets: Mapping[Partition, int]) -> None:
        """Sets a group's offsets. It fails while the group has a member."""

    async def compact(self, topic: Topic) -> None:
        """Erases the records that have tombstones. The embedded log does so before it returns.
        Kafka takes `erasure_lag_seconds`, and then needs another call, so repeat it forever."""


def partitions_of(bus: Bus, topics: Iterable[Topic]) -> list[Partition]:
    return [Partition(topic, number) for topic in topics for number in range(bus.partitions(topic))]


def partition_for(bus: Bus, topic: Topic, subject: str) -> Partition:
    """Returns the subject's partition, as Kafka's Java client would choose it for that key.

    A record in any other partition is misrouted, and does not count.
    """
    return Partition(topic, partition_number(subject, bus.partitions(topic)))


def partition_number(subject: str, count: int) -> int:
    return _hash(subject) % count if count > 1 else 0


@lru_cache(maxsize=16_384)
def _hash(subject: str) -> int:
    return int(murmur2(subject.encode(errors="replace"))) & 0x7FFFFFFF


def open_bus(
    settings: Settings, *, service: bool = False, like: Bus | None = None
) -> AbstractAsyncContextManager[Bus]:
    """Connects to the bus that the settings name, and creates any topic that is missing.

    On Kafka, a service also repairs the topics' retention, and records the cutover if it is first.
    New topics get as many partitions as they have on `like`, if that is given.
    """
    counts = {
        topic: like.partitions(topic)
        if like
        else 1
        if traits.single_partition
        else settings.partitions
        for topic, traits in TRAITS.items()
    }
    if settings.on_kafka:
        from tiltyard_chassis.bus.kafka import open_kafka

        return open_kafka(settings, counts, service=service)

    from tiltyard_chassis.bus.sqlite import open_sqlite

    return open_sqlite(settings, counts)
