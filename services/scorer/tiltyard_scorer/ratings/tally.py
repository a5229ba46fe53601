"""One partition's tally: each battle's first verdict, and the counts that derive from them."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from tiltyard_schemas.events.control import VotesVoided
from tiltyard_scorer.ratings.pair_counts import LOSS, TIE, WIN

Counts = tuple[int, int, int, int]
"""Wins, losses, ties and simulated votes."""
Row = dict[str, Counts]
"""A submission's, against each earlier one."""

_VOID = -1
_PACK_FROM = 10_000


@lru_cache(maxsize=4096)
def shared(counts: Counts) -> Counts:
    """Most pairs have met a few times, so one copy of each small count saves much memory."""
    return counts


class Verdict(NamedTuple):
    junior: str
    senior: str
    """The one of the two that was submitted first."""
    outcome: int
    """For the junior."""
    simulated: bool


class Vote(NamedTuple):
    battle: str
    verdict: Verdict
    source: str
    time: datetime


class Tally:
    """A function of the partition's votes, in their order, and of the voidings, in any.

    A battle takes 37 bytes, in columns, so that millions fit and a voiding is one quick pass.
    """

    def __init__(self) -> None:
        self.voidings: list[VotesVoided] = []
        self.changed: set[str] = set()
        """Submissions whose rows have changed. Whoever publishes them empties it."""
        self._counts = defaultdict[str, Row](dict)
        self._battles = _Digests()
        self._codes: dict[str, int] = {}
        """Of submissions and of sources."""
        self._juniors, self._seniors, self._sources = array("i"), array("i"), array("i")
        self._kinds, self._times = array("b"), array("d")

    def count(self, votes: Sequence[Vote]) -> int:
        """Returns how many were their battle's first."""
        first = self._battles.add([xxh3_128_digest(vote.battle.encode()) for vote in votes])
        codes, verdicts = self._codes, []
        for position in first:
            _, verdict, source, time = votes[position]
            if self.voidings and any(each.covers(source, time) for each in self.voidings):
                continue
            self._juniors.append(codes.setdefault(verdict.junior, len(codes)))
            self._seniors.append(codes.setdefault(verdict.senior, len(codes)))
            self._sources.append(codes.setdefault(source, len(codes)))
            self._kinds.append(2 * verdict.outcome + verdict.simulated)
            self._times.append(time.timestamp())
            verdicts.append(verdict)
        for verdict, count in Counter(verdicts).items():
            self._add(verdict, count)
        return len(first)

    def void(self, voiding: VotesVoided) -> None:
        """A voided vote stays its battle's first, so a repeat of it does not count either."""
        self.voidings.append(voiding)
        source = self._codes.get(voiding.vote_source)
        if source is None:
            return
        kinds, times = np.asarray(self._kinds), np.asarray(self._times)
        covered = (np.asarray(self._sources) == source) & (kinds != _VOID)
        covered &= (voiding.since.timestamp() <= times) & (times < voiding.until.timestamp())
        columns = [np.asarray(each)[covered] for each in (self._juniors, self._seniors, kinds)]
        verdicts, counts = np.unique(columns, axis=1, return_counts=True)
        names = list(self._codes)
        for (junior, senior, kind), count in zip(verdicts.T.tolist(), counts.tolist(), strict=True):
            self._add(Verdict(names[junior], names[senior], kind // 2, bool(kind % 2)), -count)
        kinds[covered] = _VOID

    def row(self, junior: str) -> Row:
        return {senior: each for senior, each in self._counts.get(junior, {}).items() if any(each)}

    def _add(self, verdict: Verdict, votes: int) -> None:
        junior, senior, outcome, simulated = verdict
        row = self._counts[junior]
        wins, losses, ties, made_up = row.get(senior, (0, 0, 0, 0))
        row[senior] = shared(
            (
                wins + votes * (outcome == WIN),
                losses + votes * (outcome == LOSS),
                ties + votes * (outcome == TIE),
                made_up + votes * simulated,
            )
        )
        self.changed.add(junior)


class _Digests:
    """A set of 16-byte digests: the latest in a Python set, the rest in one sorted array."""

    def __init__(self) -> None:
        self._latest: set[bytes] = set()
        self._packed = np.empty(0, "S16")

    def add(self, digests: Sequence[bytes]) -> list[int]:
        """Returns the positions of those that are new."""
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
            latest = np.array(sorted(self._latest), "S16")
            self._packed = np.insert(self._packed, self._packed.searchsorted(latest), latest)
            self._latest.clear()
        return new
