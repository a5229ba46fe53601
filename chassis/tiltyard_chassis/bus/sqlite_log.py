"""This module holds the embedded log's SQLite tables, and the blocking statements on them."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from tiltyard_chassis.bus import Message, Outgoing, Partition
from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_schemas.topics import TRAITS, Topic

FORMAT_VERSION = 1
BUSY_SECONDS = 30
CHECKPOINT_SECONDS = 2
LARGE_LOG_BYTES = 256 << 20
LARGE_VACUUM_SECONDS = 24 * 3600

_TABLES = (
    """CREATE TABLE records (topic TEXT NOT NULL, partition INTEGER NOT NULL,
        offset INTEGER NOT NULL, key BLOB, value BLOB NOT NULL, timestamp_ms INTEGER NOT NULL)""",
    "CREATE UNIQUE INDEX records_in_order ON records (topic, partition, offset)",
    """CREATE TABLE partitions (topic TEXT, partition INTEGER, end_offset INTEGER NOT NULL,
        PRIMARY KEY (topic, partition)) WITHOUT ROWID""",
    """CREATE TABLE commits (consumer_group TEXT, topic TEXT, partition INTEGER,
        offset INTEGER NOT NULL, PRIMARY KEY (consumer_group, topic, partition)) WITHOUT ROWID""",
)


class SqliteLog:
    """This is one connection, for one thread at a time. Reads never wait for a writer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._translate_errors():
            self._db = sqlite3.connect(
                path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )

    def close(self) -> None:
        self._db.close()

    def prepare(self, partitions: Mapping[Topic, int]) -> None:
        """Creates missing tables and topics. Existing topics keep their partition counts."""
        with self._translate_errors():
            self._use_write_ahead_log()
            self._db.execute("PRAGMA synchronous = FULL")
            # Expired conversations must be gone from the file, not only from its tables.
            self._db.execute("PRAGMA secure_delete = ON")
        with self._transaction():
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise PermanentError(
                    f"{self._path} was written by a newer Tiltyard.", "Upgrade Tiltyard."
                )
            if version == 0:
                for statement in (*_TABLES, f"PRAGMA user_version = {FORMAT_VERSION}"):
                    self._db.execute(statement)
            present = {partition.topic for partition in self.end_offsets()}
            self._db.executemany(
                "INSERT INTO partitions VALUES (?, ?, 0)",
                [
                    (topic.value, number)
                    for topic, count in partitions.items()
                    if topic not in present
                    for number in range(count)
                ],
            )

    def _use_write_ahead_log(self) -> None:
        # Changing the journal ignores the busy timeout, and services all start at once.
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def data_version(self) -> int:
        """Returns a number that changes whenever another connection has written."""
        with self._translate_errors():
            return int(self._db.execute("PRAGMA data_version").fetchone()[0])

    def end_offsets(self) -> dict[Partition, int]:
        with self._translate_errors():
            rows = self._db.execute("SELECT topic, partition, end_offset FROM partitions")
            return {Partition(Topic(topic), n): end for topic, n, end in rows if topic in TRAITS}

    def read(self, partition: Partition, start: int, end: int, limit: int) -> list[Message]:
        with self._translate_errors():
            rows = self._db.execute(
                "SELECT offset, key, value, timestamp_ms FROM records WHERE topic = ? "
                "AND partition = ? AND offset >= ? AND offset < ? ORDER BY offset LIMIT ?",
                (*partition, start, end, limit),
            )
            return [
                Message(partition, offset, key, value, datetime.fromtimestamp(ms / 1000, UTC))
                for offset, key, value, ms in rows
            ]

    def append(self, records: Sequence[Outgoing]) -> None:
        with self._transaction():
            ends, rows = self.end_offsets(), []
            for partition, key, value, timestamp in records:
                rows.append((*partition, ends[partition], key, value, _milliseconds(timestamp)))
                ends[partition] += 1
            self._db.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", rows)
            self._db.executemany(
                "UPDATE partitions SET end_offset = ? WHERE topic = ? AND partition = ?",
                [(ends[each], *each) for each in {record.partition for record in records}],
            )

    def committed(self, group: str) -> dict[Partition, int]:
        with self._translate_errors():
            rows = self._db.execute(
                "SELECT topic, partition, offset FROM commits WHERE consumer_group = ?", (group,)
            )
            return {Partition(Topic(topic), n): at for topic, n, at in rows if topic in TRAITS}

    def commit(self, group: str, offsets: Mapping[Partition, int]) -> None:
        with self._transaction():
            self._db.executemany(
                "INSERT OR REPLACE INTO commits VALUES (?, ?, ?, ?)",
                [(group, *partition, offset) for partition, offset in offsets.items()],
            )

    def expire(self, before: Mapping[Topic, datetime]) -> None:
        """Deletes each topic's records before its time, and erases them from the log's files."""
        self._delete_for_good(lambda: sum(self._delete_before(*each) for each in before.items()))

    def erase(self, topic: Topic) -> None:
        """Erases tombstones, and the earlier records of their keys, from the log's files."""
        # This is read first, since writers would else wait while the whole topic is searched.
        with self._translate_errors():
            newest_first = self._db.execute(
                "SELECT partition, offset, key, length(value) FROM records WHERE topic = ? "
                "ORDER BY partition DESC, offset DESC",
                (topic,),
            )
            erased, rows = set(), []
            for partition, offset, key, size in newest_first:
                if not size or (partition, key) in erased:
                    erased.add((partition, key))
                    rows.append((partition, offset))
        delete = f"DELETE FROM records WHERE topic = '{topic}' AND partition = ? AND offset = ?"
        if not self._delete_for_good(lambda: self._db.executemany(delete, rows).rowcount):
            raise TransientError(
                f"A long read keeps erased text in the write-ahead log of {self._path}.",
                "Close any other program that has it open.",
            )

    def _delete_for_good(self, delete: Callable[[], int]) -> bool:
        """Returns whether the write-ahead log, which holds copies, could be emptied too."""
        with self._transaction():
            self._db.execute("CREATE TABLE IF NOT EXISTS vacuums_due (since REAL NOT NULL)")
            if delete() > 0:
                self._db.execute("INSERT INTO vacuums_due VALUES (?)", (time.time(),))
        try:
            self._vacuum_if_due()
        finally:
            emptied = self._empty_write_ahead_log()
        return emptied

    def _delete_before(self, topic: Topic, before: datetime) -> int:
        # Every start expires, and without an index it would read all of the topic's text.
        self._db.execute(
            f'CREATE INDEX IF NOT EXISTS "{topic}_by_age" ON records (topic, timestamp_ms) '
            f"WHERE topic = '{topic}'"
        )
        delete = f"DELETE FROM records WHERE topic = '{topic}' AND timestamp_ms < ?"
        return self._db.execute(delete, (_milliseconds(before),)).rowcount

    def _vacuum_if_due(self) -> None:
        """Rewrites the file, since `secure_delete` misses the old copies of rows that SQLite had
        moved between pages. Writers wait meanwhile, so a large log is rewritten once a day."""
        with self._translate_errors():
            first, last = self._db.execute(
                "SELECT min(since), max(since) FROM vacuums_due"
            ).fetchone()
            (size,) = self._db.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()
            if first and (size < LARGE_LOG_BYTES or time.time() - first > LARGE_VACUUM_SECONDS):
                self._db.execute("VACUUM")
                self._db.execute("DELETE FROM vacuums_due WHERE since <= ?", (last,))

    def _empty_write_ahead_log(self) -> bool:
        """Writers wait meanwhile, so if a long read is in the way it is left to the next pass."""
        with self._translate_errors():
            self._db.execute(f"PRAGMA busy_timeout = {CHECKPOINT_SECONDS * 1000}")
            try:
                ((busy, *_),) = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                return not busy
            finally:
                self._db.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")

    def compact(self, topic: Topic, before: datetime) -> None:
        """Deletes the records before that time, except the latest of each key."""
        with self._transaction():
            self._db.execute(
                "DELETE FROM records WHERE topic = :topic AND timestamp_ms < :before "
                "AND (partition, offset) NOT IN (SELECT partition, max(offset) FROM records "
                "WHERE topic = :topic GROUP BY partition, key)",
                {"topic": topic, "before": _milliseconds(before)},
            )

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._translate_errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise TransientError(
                f"The log {self._path} cannot be used: {error}.",
                "Check that its disk has room, and that this user may write there.",
            ) from error
        except sqlite3.DatabaseError as error:
            raise PermanentError(
                f"The log {self._path} is damaged: {error}.",
                "Restore it from a backup, or choose another TILTYARD_HOME.",
            ) from error


def _milliseconds(timestamp: datetime) -> int:
    return round(timestamp.timestamp() * 1000)
