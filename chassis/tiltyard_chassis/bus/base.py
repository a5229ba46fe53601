"""The bus's interface: topics of partitions, each an append-only sequence of records.

An outage is a TransientError, and a refusal a PermanentError.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple, Protocol

from aiokafka.partitioner import murmur2

from tiltyard_schemas.topics import Topic


class Partition(NamedTuple):
    topic: Topic
    number: int


class Outgoing(NamedTuple):
    partition: Partition
    key: bytes | None
    value: bytes
    timestamp: datetime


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
        """The next records, in each partition's order. Waits for some until the timeout."""

    @property
    def positions(self) -> Mapping[Partition, int]:
        """For each partition, the offset before which `poll` has returned all that is left."""


class Subscription(Protocol):
    """A member of a group. Each partition has one member at a time, which must keep polling."""

    async def poll(self, timeout: float) -> list[Message]: ...

    async def commit(self, offsets: Mapping[Partition, int]) -> bool:
        """Where the group goes on. False if it was not recorded, as during a rebalance."""

    @property
    def assignment(self) -> frozenset[Partition]: ...

    @property
    def generation(self) -> int:
        """Rises at each rebalance, after which `poll` starts again from the committed offsets."""


class Bus(Protocol):
    """Group names are given without the installation's topic prefix."""

    def partitions(self, topic: Topic) -> int: ...

    async def append(self, records: Sequence[Outgoing]) -> None:
        """Returns once all are durable. After an error, some may be there all the same."""

    async def end_offsets(self, topics: Iterable[Topic]) -> dict[Partition, int]:
        """For each partition, the offset that its next record will get."""

    def reader(self, start: Mapping[Partition, int]) -> AbstractAsyncContextManager[Reader]:
        """Reads from these offsets, or from the oldest record left. It belongs to no group."""

    def subscribe(
        self, group: str, topics: Sequence[Topic]
    ) -> AbstractAsyncContextManager[Subscription]: ...

    async def committed(self, group: str, topics: Iterable[Topic]) -> dict[Partition, int]:
        """The group's offset in each partition; 0 where it has none."""

    async def rewind(self, group: str, offsets: Mapping[Partition, int]) -> None:
        """Sets a group's offsets. Refused while the group has a member."""


def partitions_of(bus: Bus, topics: Iterable[Topic]) -> list[Partition]:
    return [Partition(topic, number) for topic in topics for number in range(bus.partitions(topic))]


def home(bus: Bus, topic: Topic, subject: str) -> Partition:
    """Where a subject's records count: the partition that Kafka's Java client gives its key."""
    count = bus.partitions(topic)
    return Partition(topic, _hash(subject) % count if count > 1 else 0)


@lru_cache(maxsize=16_384)
def _hash(subject: str) -> int:
    return int(murmur2(subject.encode(errors="replace"))) & 0x7FFFFFFF
