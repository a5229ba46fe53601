"""Kafka erases a tombstone's records in its own time, and needs two kinds of help with that.

It compacts only closed segments, and closes one only when a record arrives, so a quiet partition
needs a nudge. And it merges the segments that it compacts, while it expires only whole ones, so old
text would stay for as long as new text joined it. Expired records therefore get tombstones too.
"""

from contextlib import aclosing
from datetime import UTC, datetime

from tiltyard_chassis.bus import Bus, Partition, tombstone
from tiltyard_chassis.bus.kafka_topics import admin_client, retention_of
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.state.follower import scan
from tiltyard_schemas.topics import Topic

NUDGE_KEY = b"tiltyard/nudge"


class Compaction:
    def __init__(self, bus: Bus, settings: Settings) -> None:
        self._bus, self._settings = bus, settings
        self._expired_until: dict[Partition, int] = {}

    async def assist(self, topic: Topic) -> None:
        async with admin_client(self._settings) as admin:
            seconds = await retention_of(admin, topic, self._settings)
        ends = {each: end for each, end in (await self._bus.end_offsets([topic])).items() if end}
        now = datetime.now(UTC)
        for partition, end in ends.items():
            await self._expire(partition, end, now.timestamp() - seconds, now)
        await self._bus.append([tombstone(each, NUDGE_KEY, now) for each in ends])

    async def _expire(self, partition: Partition, end: int, before: float, now: datetime) -> None:
        start = {partition: self._expired_until.get(partition, 0)}
        async with aclosing(scan(self._bus, start, {partition: end})) as batches:
            async for batch in batches:
                recent = (n for n, each in enumerate(batch) if each.timestamp.timestamp() >= before)
                old = batch[: next(recent, len(batch))]
                keys = (each.key for each in old if each.value)
                await self._bus.append([tombstone(partition, key, now) for key in keys if key])
                if old:
                    self._expired_until[partition] = old[-1].offset + 1
                if len(old) < len(batch):
                    return
