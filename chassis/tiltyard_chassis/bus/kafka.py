"""The production bus is Apache Kafka, through aiokafka."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime
from math import inf
from typing import Any

from aiokafka import (
    AIOKafkaConsumer,
    AIOKafkaProducer,
    ConsumerRebalanceListener,
    TopicPartition,
    errors,
)

from tiltyard_chassis.bus import Message, Outgoing, Partition
from tiltyard_chassis.bus.content_modes import STRUCTURED_HEADERS, structured
from tiltyard_chassis.bus.kafka_access import client_options, translate_errors
from tiltyard_chassis.bus.kafka_assignor import new_assignor
from tiltyard_chassis.bus.kafka_compaction import Compaction
from tiltyard_chassis.bus.kafka_cutover import read_naming, record_cutover
from tiltyard_chassis.bus.kafka_topics import admin_client, ensure_topics, repair_retention
from tiltyard_chassis.errors import BadInputError, PermanentError
from tiltyard_chassis.settings import Settings
from tiltyard_schemas.topics import TRAITS, Topic


class KafkaBus:
    def __init__(
        self,
        settings: Settings,
        counts: Mapping[Topic, int],
        producer: AIOKafkaProducer,
        offsets: AIOKafkaConsumer,
    ) -> None:
        self._settings = settings
        self._prefix = settings.topic_prefix
        self._existing = counts
        self._producer = producer
        # A connection answers in order, so offset queries get their own, free of long polls.
        self._offsets = offsets
        self._counts = {t: 1 if TRAITS[t].single_partition else n for t, n in counts.items()}
        self._cutover: dict[Partition, float] = dict.fromkeys(self._all(Topic), inf)
        self._compaction = Compaction(self, settings)

    async def adopt_cutover(self, *, record: bool) -> None:
        naming = await read_naming(self)
        if record and not naming.cutover:
            await record_cutover(self, naming)
            naming = await read_naming(self)
        if naming.cutover or not naming.began_on_0_1_0:
            self._cutover = {}
        for topic in Topic:
            if offsets := (naming.cutover or {}).get(topic):
                if len(offsets) > self._existing[topic]:
                    raise PermanentError(
                        f"{self._prefix}{topic} has lost partitions: it had {len(offsets)}.",
                        "Restore a backup, or give the topic that many partitions again.",
                    )
                self._counts[topic] = len(offsets)
                self._cutover |= {Partition(topic, n): at for n, at in enumerate(offsets)}

    def partitions(self, topic: Topic) -> int:
        return self._counts[topic]

    def _all(self, topics: Iterable[Topic]) -> list[Partition]:
        return [Partition(topic, n) for topic in topics for n in range(self._existing[topic])]

    async def append(self, records: Sequence[Outgoing]) -> None:
        with translate_errors(self._settings):
            sent = [
                await self._producer.send(
                    self._prefix + partition.topic,
                    None if not value and TRAITS[partition.topic].erasable else value,
                    key,
                    partition.number,
                    round(timestamp.timestamp() * 1000),
                    STRUCTURED_HEADERS,
                )
                for partition, key, value, timestamp in records
            ]
            # An idempotent producer retries forever. The records may still arrive after this error.
            async with asyncio.timeout(self._settings.kafka_request_seconds):
                await asyncio.shield(asyncio.gather(*sent))

    async def end_offsets(
        self, topics: Iterable[Topic], *, stable: bool = False
    ) -> dict[Partition, int]:
        wanted = [self._to_kafka(partition) for partition in self._all(topics)]
        async with AsyncExitStack() as stack:
            consumer = self._offsets
            if stable:
                committed = _consumer(self._settings, isolation_level="read_committed")
                consumer = await stack.enter_async_context(committed)
            with translate_errors(self._settings):
                ends = await consumer.end_offsets(wanted)
        return {self._from_kafka(each): end for each, end in ends.items()}

    @asynccontextmanager
    async def reader(self, start: Mapping[Partition, int]) -> AsyncIterator["_Reader"]:
        async with AsyncExitStack() as stack:

            async def assigned(offsets: Mapping[Partition, int], isolation: str) -> Any:
                opening = _consumer(self._settings, isolation_level=isolation)
                consumer = await stack.enter_async_context(opening)
                consumer.assign([self._to_kafka(partition) for partition in offsets])
                for partition, offset in offsets.items():
                    consumer.seek(self._to_kafka(partition), offset)
                return consumer

            early = {each: at for each, at in start.items() if at < self._cutover.get(each, 0)}
            committed = await assigned(start, "read_committed")
            committed.pause(*map(self._to_kafka, early))
            uncommitted = await assigned(early, "read_uncommitted") if early else None
            yield _Reader(self, committed, uncommitted, start, set(early))

    @asynccontextmanager
    async def subscribe(self, group: str, topics: Sequence[Topic]) -> AsyncIterator["_GroupMember"]:
        session = round(self._settings.kafka_session_seconds * 1000)
        async with _consumer(
            self._settings,
            group_id=self._prefix + group,
            session_timeout_ms=session,
            heartbeat_interval_ms=min(session // 4, 1000),
            max_poll_interval_ms=round(self._settings.kafka_poll_interval_seconds * 1000),
            isolation_level="read_committed",
            # This is how soon a partition that was added is noticed.
            metadata_max_age_ms=session,
            partition_assignment_strategy=(new_assignor(),),
        ) as consumer:
            member = _GroupMember(self, consumer)
            consumer.subscribe([self._prefix + topic for topic in topics], listener=member)
            yield member

    async def committed(self, group: str, topics: Iterable[Topic]) -> dict[Partition, int]:
        partitions = self._all(topics)
        async with _consumer(self._settings, group_id=self._prefix + group) as consumer:
            with translate_errors(self._settings):
                return {p: await consumer.committed(self._to_kafka(p)) or 0 for p in partitions}

    async def rewind(self, group: str, offsets: Mapping[Partition, int]) -> None:
        wanted = {self._to_kafka(partition): offset for partition, offset in offsets.items()}
        async with _consumer(self._settings, group_id=self._prefix + group) as consumer:
            consumer.assign(list(wanted))
            with translate_errors(self._settings):
                try:
                    await consumer.commit(wanted)
                except errors.CommitFailedError:
                    raise BadInputError(f"The {group} is running.", "Stop it first.") from None

    async def compact(self, topic: Topic) -> None:
        await self._compaction.assist(topic)

    def _to_kafka(self, partition: Partition) -> TopicPartition:
        return TopicPartition(self._prefix + partition.topic, partition.number)

    def _from_kafka(self, named: TopicPartition) -> Partition:
        return Partition(Topic(named.topic.removeprefix(self._prefix)), named.partition)

    async def _poll(
        self, consumer: AIOKafkaConsumer, timeout: float
    ) -> tuple[list[Message], dict[Partition, int]]:
        """Returns the next records, and how far the consumer has read in each partition."""
        with translate_errors(self._settings):
            batches = await consumer.getmany(timeout_ms=round(timeout * 1000), max_records=5000)
        messages, positions = [], {}
        for named, records in batches.items():
            partition = self._from_kafka(named)
            cutover = self._cutover.get(partition, 0)
            for each in records:
                value = each.value or b""
                value = structured(each.headers, value) if each.offset >= cutover else value
                time = datetime.fromtimestamp(min(max(each.timestamp, 0) / 1000, 2**37), UTC)
                messages.append(Message(partition, each.offset, each.key, value, time))
                positions[partition] = each.offset + 1
        # Expiry, compaction and transactions leave offsets that hold no record.
        with suppress(TimeoutError, errors.KafkaError):
            async with asyncio.timeout(1):
                for named in consumer.assignment() - consumer.paused():
                    positions[self._from_kafka(named)] = await consumer.position(named)
        return messages, positions


class _Reader:
    """It reads committed records. Partitions that are `early` are still before their cutover."""

    def __init__(
        self,
        bus: KafkaBus,
        committed: AIOKafkaConsumer,
        uncommitted: AIOKafkaConsumer,
        start: Mapping[Partition, int],
        early: set[Partition],
    ) -> None:
        self._bus, self._committed, self._uncommitted = bus, committed, uncommitted
        self.positions, self._early = dict(start), early

    async def poll(self, timeout: float) -> list[Message]:
        if self._early:
            if messages := await self._poll_before_cutover(min(timeout, 0.2)):
                return messages
            timeout = 0
        messages, positions = await self._bus._poll(self._committed, timeout)
        self.positions |= positions
        return messages

    async def _poll_before_cutover(self, timeout: float) -> list[Message]:
        cutover = self._bus._cutover
        messages, positions = await self._bus._poll(self._uncommitted, timeout)
        for partition, position in positions.items():
            self.positions[partition] = int(min(position, cutover[partition]))
            if position >= cutover[partition]:
                self._early.remove(partition)
                self._uncommitted.pause(named := self._bus._to_kafka(partition))
                self._committed.seek(named, self.positions[partition])
                self._committed.resume(named)
        return [each for each in messages if each.offset < cutover[each.partition]]


class _GroupMember(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, bus: KafkaBus, consumer: AIOKafkaConsumer) -> None:
        self._bus, self._consumer = bus, consumer
        self.assignment: frozenset[Partition] = frozenset()
        self.generation = 0
        self.positions: dict[Partition, int] = {}

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        """Every rebalance revokes all partitions. Jobs go on until it is known which are lost."""

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self.assignment = frozenset(map(self._bus._from_kafka, assigned))
        self.generation += 1

    async def poll(self, timeout: float) -> list[Message]:
        messages, self.positions = await self._bus._poll(self._consumer, timeout)
        return messages

    async def commit(self, offsets: Mapping[Partition, int]) -> bool:
        wanted = {self._bus._to_kafka(partition): at for partition, at in offsets.items()}
        try:
            async with asyncio.timeout(self._bus._settings.kafka_session_seconds):
                await self._consumer.commit(wanted)
        except (errors.KafkaError, TimeoutError):
            return False
        return True


@asynccontextmanager
async def _started(client: Any, settings: Settings) -> AsyncIterator[Any]:
    try:
        with translate_errors(settings):
            await client.start()
        yield client
    finally:
        # Stopping waits for the broker, which may be gone.
        stopping = asyncio.ensure_future(client.stop())
        await asyncio.wait([stopping], timeout=5)
        stopping.cancel()


def _consumer(settings: Settings, **options: Any) -> Any:
    consumer = AIOKafkaConsumer(
        **client_options(settings),
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        fetch_max_wait_ms=300,
        max_partition_fetch_bytes=1 << 20,
        fetch_max_bytes=4 << 20,
        **options,
    )
    return _started(consumer, settings)


@asynccontextmanager
async def open_kafka(
    settings: Settings, wanted: Mapping[Topic, int], *, service: bool
) -> AsyncIterator[KafkaBus]:
    async with admin_client(settings) as admin:
        counts = await ensure_topics(admin, wanted, settings)
        if service:
            await repair_retention(admin, settings)
    producer = AIOKafkaProducer(**client_options(settings), acks="all", enable_idempotence=True)
    async with _started(producer, settings), _consumer(settings) as offsets:
        # Else it would learn of the topics one at a time, with a pause of 0.1 s for each.
        offsets.assign([TopicPartition(settings.topic_prefix + topic, 0) for topic in counts])
        for unread in offsets.assignment():
            offsets.seek(unread, 0)
            offsets.pause(unread)
        bus = KafkaBus(settings, counts, producer, offsets)
        await bus.adopt_cutover(record=service)
        yield bus
