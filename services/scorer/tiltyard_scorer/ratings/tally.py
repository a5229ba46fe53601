"""A tally holds the first vote of each battle in one partition, and the counts by pair."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from operator import add
from sys import intern
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from tiltyard_schemas.events.control import VoteVoiding
from tiltyard_schemas.fold.splits import Experiment
from tiltyard_scorer.ratings.pair_counts import LOSS, TIE, WIN

Counts = tuple[int, ...]
"""The counts are wins, losses and ties, the simulated votes among them, and then people's own."""
Row = dict[str, Counts]
"""A row holds a submission's counts against each older submission."""

_VOID = -1
_PACK_FROM = 10_000


@lru_cache(maxsize=4096)
def interned(counts: Counts) -> Counts:
    """Interns the counts. Most pairs have met only a few times, so this saves much memory."""
    return counts


def add_to(row: Row, opponent: str, counts: Counts) -> None:
    old = row.get(opponent)
    row[intern(opponent)] = interned(tuple(map(add, old, counts)) if old else counts)


class BattleResult(NamedTuple):
    newer: str
    older: str
    outcome: int
    """The outcome is for the newer submission."""
    simulated: bool

    def counts(self, votes: int) -> Counts:
        outcome = self.outcome
        outcomes = (votes * (outcome == WIN), votes * (outcome == LOSS), votes * (outcome == TIE))
        return (*outcomes, votes, 0, 0, 0) if self.simulated else (*outcomes, 0, *outcomes)


class BattleVote(NamedTuple):
    battle: str
    result: BattleResult
    source: str
    time: datetime


class PackedTally(msgspec.Struct):
    voided: list[int]
    counts: dict[str, Row]
    names: list[str]
    digests: bytes
    columns: list[bytes]


class Tally:
    """A tally depends on the order of the partition's votes, but not on that of the voidings.

    A battle takes 37 bytes, in columns, so that millions fit and a voiding is one quick pass.
    """

    def __init__(self) -> None:
        self.voidings: list[VoteVoiding] = []
        self.voided: list[int] = []
        """Each voiding was the first to cover this many votes."""
        self.changed: set[str] = set()
        """These submissions' rows have changed. The publisher clears the set."""
        self._counts = defaultdict[str, Row](dict)
        self._battles = _Digests()
        self._codes: dict[str, int] = {}
        """Submission ids and vote sources are stored as these integers."""
        self._newer, self._older, self._sources = array("i"), array("i"), array("i")
        self._kinds, self._times = array("b"), array("d")

    def count(self, votes: Sequence[BattleVote]) -> int:
        """Adds the votes, and returns how many were their battle's first."""
        first = self._battles.add([xxh3_128_digest(vote.battle.encode()) for vote in votes])
        codes, results = self._codes, []
        for position in first:
            _, result, source, time = votes[position]
            if self.voidings and self._voids(source, time, result.simulated):
                continue
            self._newer.append(codes.setdefault(result.newer, len(codes)))
            self._older.append(codes.setdefault(result.older, len(codes)))
            self._sources.append(codes.setdefault(source, len(codes)))
            self._kinds.append(2 * result.outcome + result.simulated)
            self._times.append(time.timestamp())
            results.append(result)
        for result, count in Counter(results).items():
            self._add(result, count)
        return len(first)

    def void(self, voiding: VoteVoiding) -> None:
        """Subtracts the voided votes. Each stays its battle's first, so repeats do not count."""
        kinds = np.asarray(self._kinds)
        covered = self._between(voiding.since.timestamp(), voiding.until.timestamp())
        if voiding.vote_source is not None:
            covered &= np.asarray(self._sources) == self._codes.get(voiding.vote_source, -1)
        if voiding.only_simulated:
            covered &= kinds % 2 == 1
        for result, count in self._results(covered):
            self._add(result, -count)
        kinds[covered] = _VOID
        self.voidings.append(voiding)
        self.voided.append(int(covered.sum()))

    def row(self, newer: str) -> Row:
        return {older: each for older, each in self._counts.get(newer, {}).items() if any(each)}

    def row_of_experiment(self, experiment: Experiment) -> Row:
        """Returns the votes between its arms while it ran, under `NEWER/OLDER`."""
        arms = [self._codes[arm] for arm in experiment.arms if arm in self._codes]
        row: Row = {}
        if len(arms) > 1 and experiment.runs:
            own = np.any([self._between(*run) for run in experiment.runs], axis=0)
            for column in (self._newer, self._older):
                own[own] = np.isin(np.asarray(column)[own], arms)
            for result, count in self._results(own):
                add_to(row, f"{result.newer}/{result.older}", result.counts(count))
        return row

    def packed(self) -> PackedTally:
        """Returns a copy that can be stored. The voidings are on the bus, and are left out."""
        counts = {newer: dict(row) for newer, row in self._counts.items()}
        columns = [each.tobytes() for each in self._columns]
        digests = self._battles.pack().tobytes()
        return PackedTally(list(self.voided), counts, list(self._codes), digests, columns)

    @classmethod
    def unpacked(cls, packed: PackedTally, voidings: Sequence[VoteVoiding]) -> Self:
        tally = cls()
        tally.voidings, tally.voided = list(voidings), packed.voided
        for newer, row in packed.counts.items():
            shared = {intern(older): interned(each) for older, each in row.items()}
            tally._counts[intern(newer)] = shared
        tally.changed.update(tally._counts)
        tally._codes = {intern(name): code for code, name in enumerate(packed.names)}
        tally._battles = _Digests(packed.digests)
        for column, values in zip(tally._columns, packed.columns, strict=True):
            column.frombytes(values)
        return tally

    def __len__(self) -> int:
        return len(self._kinds)

    @property
    def _columns(self) -> "tuple[array[int] | array[float], ...]":
        return self._newer, self._older, self._sources, self._kinds, self._times

    def _voids(self, source: str, time: datetime, simulated: bool) -> bool:
        for number, voiding in enumerate(self.voidings):
            if voiding.covers(source, time, simulated):
                self.voided[number] += 1
                return True
        return False

    def _between(self, since: float, until: float) -> NDArray[np.bool_]:
        times = np.asarray(self._times)
        return np.asarray((np.asarray(self._kinds) != _VOID) & (since <= times) & (times < until))

    def _results(self, chosen: NDArray[np.bool_]) -> Iterator[tuple[BattleResult, int]]:
        """Yields each distinct result among the chosen votes, with how often it occurs."""
        names = list(self._codes)
        columns = tuple(np.asarray(e)[chosen] for e in (self._newer, self._older, self._kinds))
        shape = (len(names) + 1, len(names) + 1, 6)
        cells, counts = np.unique(np.ravel_multi_index(columns, shape), return_counts=True)
        for newer, older, kind, count in np.array(
            [*np.unravel_index(cells, shape), counts]
        ).T.tolist():
            yield BattleResult(names[newer], names[older], kind // 2, bool(kind % 2)), count

    def _add(self, result: BattleResult, votes: int) -> None:
        add_to(self._counts[result.newer], result.older, result.counts(votes))
        self.changed.add(result.newer)


class _Digests:
    """This keeps the latest 16-byte digests in a Python set, and the rest in a sorted array."""

    def __init__(self, packed: bytes = b"") -> None:
        self._latest: set[bytes] = set()
        self._packed = np.frombuffer(packed, "S16")

    def add(self, digests: Sequence[bytes]) -> list[int]:
        """Adds the digests, and returns the positions of those that are new."""
        unpacked: Sequence[int] = range(len(digests))
        if len(self._packed):
            wanted = np.array(digests, "S16")
            found = self._packed.take(self._packed.searchsorted(wanted), mode="clip")
            unpacked = np.flatnonzero(found != wanted).tolist()
        new = []
        for position in unpacked:
            if digests[position] not in self._latest:
                self._latest.add(digests[position])
                new.append(position)
        if len(self._latest) >= _PACK_FROM:
            self.pack()
        return new

    def pack(self) -> NDArray[np.bytes_]:
        latest = np.array(sorted(self._latest), "S16")
        self._packed = np.insert(self._packed, self._packed.searchsorted(latest), latest)
        self._latest.clear()
        return self._packed
