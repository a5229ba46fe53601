"""The embedded bus is a log in one SQLite file, which the processes of one machine share.

A group has one active member: the holder of a file lock. It gets every partition, and the others
stand by.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from tiltyard_chassis.bus import Message, Outgoing, Partition, partitions_of
from tiltyard_chassis.bus.sqlite_log import SqliteLog
from tiltyard_chassis.errors import BadInputError, TransientError
from tiltyard_chassis.files.disk import make_folder
from tiltyard_chassis.files.locks import FileLock
from tiltyard_chassis.settings import Settings
from tiltyard_schemas.topics import TRAITS, Topic

POLL_SECONDS = 0.04
"""The bus checks this often for other processes' writes."""
RETENTION_CHECK_SECONDS = 600
COMPACTION_LAG = timedelta(hours=1)
BATCH_SIZE = 500
_EPOCH = datetime.fromtimestamp(0, UTC)


class SqliteBus:
    def __init__(self, path: Path, reading: SqliteLog, writing: SqliteLog) -> None:
        self._path = path
        self._reading, self._writing = reading, writing
        self._writer = ThreadPoolExecutor(1, "log-writer")
        self._data_version = reading.data_version()
        self._ends = reading.end_offsets()
        self._counts = {topic: sum(p.topic is topic for p in self._ends) for topic in Topic}
        self._appended = asyncio.Event()

    def partitions(self, topic: Topic) -> int:
        return self._counts[topic]

    async def append(self, records: Sequence[Outgoing]) -> None:
        await self._write(lambda: self._writing.append(records))
        self._refresh()

    async def end_offsets(
        self, topics: Iterable[Topic], *, stable: bool = False
    ) -> dict[Partition, int]:
        self._refresh()
        return {partition: self._ends[partition] for partition in partitions_of(self, topics)}

    @asynccontextmanager
    async def reader(self, start: Mapping[Partition, int]) -> AsyncIterator["_Reader"]:
        yield _Reader(self, start)

    @asynccontextmanager
    async def subscribe(self, group: str, topics: Sequence[Topic]) -> AsyncIterator["_GroupMember"]:
        with closing(self._lock(group)) as lock:
            yield _GroupMember(self, group, topics, lock)

    async def committed(self, group: str, topics: Iterable[Topic]) -> dict[Partition, int]:
        offsets = self._reading.committed(group)
        return {partition: offsets.get(partition, 0) for partition in partitions_of(self, topics)}

    async def rewind(self, group: str, offsets: Mapping[Partition, int]) -> None:
        with closing(self._lock(group)) as lock:
            if not lock.take():
                raise BadInputError(f"The {group} is running.", "Stop it first.")
            await self._commit(group, offsets)

    async def compact(self, topic: Topic) -> None:
        await self._write(partial(self._writing.erase, topic))

    async def enforce_retention(self, now: datetime, periods: Mapping[Topic, timedelta]) -> None:
        """Compacts and expires the topics that are not kept forever."""
        for topic, traits in TRAITS.items():
            if traits.retention == "compacted":
                await self._write(partial(self._writing.compact, topic, now - COMPACTION_LAG))
        await self._expire(now, periods)

    async def _expire(self, now: datetime, periods: Mapping[Topic, timedelta]) -> None:
        before = {topic: now - period for topic, period in periods.items() if period < now - _EPOCH}
        await self._write(partial(self._writing.expire, before))

    def _lock(self, group: str) -> FileLock:
        return FileLock(self._path.with_name(f"{self._path.name}.{group}.lock"))

    async def _commit(self, group: str, offsets: Mapping[Partition, int]) -> None:
        await self._write(lambda: self._writing.commit(group, offsets))

    async def _write(self, statement: Callable[[], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._writer, statement)

    def _refresh(self) -> None:
        if (version := self._reading.data_version()) != self._data_version:
            self._ends, self._data_version = self._reading.end_offsets(), version
            self._appended.set()
            self._appended = asyncio.Event()

    async def _watch(self, periods: Mapping[Topic, timedelta]) -> None:
        every = min(RETENTION_CHECK_SECONDS, max(min(periods.values()).total_seconds(), 1))
        due = time.monotonic() + every
        while True:
            await asyncio.sleep(POLL_SECONDS)
            # The next caller that uses the log gets the error.
            with suppress(TransientError):
                self._refresh()
                if time.monotonic() > due:
                    due = time.monotonic() + every
                    await self.enforce_retention(datetime.now(UTC), periods)


class _Reader:
    def __init__(self, bus: SqliteBus, start: Mapping[Partition, int]) -> None:
        self._bus = bus
        self.positions = dict(start)

    async def poll(self, timeout: float) -> list[Message]:
        await asyncio.sleep(0)
        self._bus._refresh()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self._behind():
                    await self._bus._appended.wait()
        messages, positions = [], {}
        for partition, end in self._behind():
            batch = self._bus._reading.read(partition, self.positions[partition], end, BATCH_SIZE)
            positions[partition] = batch[-1].offset + 1 if len(batch) == BATCH_SIZE else end
            messages += batch
        self.positions.update(positions)
        return messages

    def _behind(self) -> list[tuple[Partition, int]]:
        ends = self._bus._ends
        return [(each, ends[each]) for each, at in self.positions.items() if at < ends[each]]


class _GroupMember:
    def __init__(self, bus: SqliteBus, group: str, topics: Sequence[Topic], lock: FileLock) -> None:
        self._bus, self._group, self._topics, self._lock = bus, group, topics, lock
        self._reader: _Reader | None = None
        self.assignment: frozenset[Partition] = frozenset()
        self.generation = 0

    async def poll(self, timeout: float) -> list[Message]:
        if self._reader is None:
            if not self._lock.take():
                await asyncio.sleep(timeout)
                return []
            self._reader = _Reader(self._bus, await self._bus.committed(self._group, self._topics))
            self.assignment, self.generation = frozenset(self._reader.positions), 1
            timeout = 0
        return await self._reader.poll(timeout)

    @property
    def positions(self) -> Mapping[Partition, int]:
        return self._reader.positions if self._reader else {}

    async def commit(self, offsets: Mapping[Partition, int]) -> bool:
        try:
            await self._bus._commit(self._group, offsets)
        except TransientError:
            return False
        return True


@asynccontextmanager
async def open_sqlite(settings: Settings, counts: Mapping[Topic, int]) -> AsyncIterator[SqliteBus]:
    path = settings.log_path
    make_folder(path.parent)
    with ExitStack() as files:
        writing = files.enter_context(closing(SqliteLog(path)))
        await asyncio.to_thread(writing.prepare, counts)
        bus = SqliteBus(path, files.enter_context(closing(SqliteLog(path))), writing)
        files.enter_context(bus._writer)
        # A log on a full disk must still open, to be read or copied.
        with suppress(TransientError):
            await bus._expire(datetime.now(UTC), settings.retention_periods)
        watcher = asyncio.create_task(bus._watch(settings.retention_periods))
        try:
            yield bus
        finally:
            watcher.cancel()
