"""Each pair's wins, losses and ties are all that a Bradley-Terry fit needs of the votes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

WIN, LOSS, TIE = range(3)
"""These are outcomes for the first model of a pair, and the columns of `PairCounts.outcomes`."""
SIMULATED = 3
"""A tally counts simulated votes in this extra column."""
PEOPLE = slice(4, 7)
"""Its last three columns are the wins, losses and ties that people gave."""


class Pairs(Mapping[tuple[str, str], Sequence[int]]):
    """This view keys nested counts by pair, since a copy would take many megabytes."""

    def __init__(self, rows: Mapping[str, Mapping[str, Sequence[int]]]) -> None:
        self._rows = rows

    def __getitem__(self, pair: tuple[str, str]) -> Sequence[int]:
        return self._rows[pair[0]][pair[1]]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return ((first, second) for first, row in self._rows.items() for second in row)

    def __len__(self) -> int:
        return sum(map(len, self._rows.values()))


@dataclass(frozen=True)
class PairCounts:
    """Each pair that has met has one row. `first` and `second` index `models`."""

    models: Sequence[str]
    first: Indices
    second: Indices
    outcomes: Floats

    @classmethod
    def of_votes(
        cls,
        models: Sequence[str],
        first: Indices,
        second: Indices,
        outcome: Indices,
        weights: Floats | None = None,
    ) -> Self:
        size = len(models)
        cells = (first * size + second) * 3 + outcome
        counts: Floats | Indices
        if weights is not None:
            cells, counts = cells[weights > 0], weights[weights > 0]
        elif 3 * size * size <= len(cells):
            counts = np.bincount(cells)
            cells = np.flatnonzero(counts)
            counts = counts[cells]
        else:
            cells, counts = np.unique(cells, return_counts=True)
        pairs, outcome = np.divmod(cells, 3)
        first, second = np.divmod(pairs, size)
        outcome = np.where((first > second) & (outcome != TIE), WIN + LOSS - outcome, outcome)
        unordered = np.minimum(first, second) * size + np.maximum(first, second)
        pairs, row = np.unique(unordered, return_inverse=True)
        outcomes = np.bincount(row * 3 + outcome, counts, 3 * len(pairs)).astype(float)
        return cls(models, pairs // size, pairs % size, outcomes.reshape(-1, 3))

    @classmethod
    def of_pairs(cls, pairs: Mapping[tuple[str, str], Sequence[int]]) -> Self:
        """Takes each pair's wins, losses and ties, from the side of its first model."""
        models = sorted({model for pair in pairs for model in pair})
        index = {model: position for position, model in enumerate(models)}
        return cls(
            models,
            np.array([index[first] for first, _ in pairs], np.intp),
            np.array([index[second] for _, second in pairs], np.intp),
            np.fromiter((n for each in pairs.values() for n in each[:3]), float).reshape(-1, 3),
        )

    def where(self, rows: NDArray[np.bool_]) -> "PairCounts":
        if rows.all():
            return self
        return PairCounts(self.models, self.first[rows], self.second[rows], self.outcomes[rows])

    def among(self, models: Sequence[str]) -> "PairCounts":
        """Returns the counts between these models, indexed by them. Some may have no battles."""
        index = {model: position for position, model in enumerate(models)}
        moved = np.array([index.get(model, -1) for model in self.models], np.intp)
        first, second = moved[self.first], moved[self.second]
        return PairCounts(models, first, second, self.outcomes).where((first >= 0) & (second >= 0))

    @property
    def met(self) -> Floats:
        """Returns how many battles each pair has had."""
        return self.outcomes @ np.ones(3)

    @property
    def score(self) -> Floats:
        """Returns the first model's wins in each pair, with a tie as half a win."""
        return self.outcomes[:, WIN] + self.outcomes[:, TIE] / 2

    def by_model(self, of_first: Floats, of_second: Floats) -> Floats:
        """Sums a figure of each pair into a figure of each model."""
        size = len(self.models)
        total = np.bincount(self.first, of_first, size) + np.bincount(self.second, of_second, size)
        return total.astype(float)

    def battles(self) -> Floats:
        met = self.met
        return self.by_model(met, met)

    def wins(self) -> Floats:
        score = self.score
        return self.by_model(score, self.met - score)
