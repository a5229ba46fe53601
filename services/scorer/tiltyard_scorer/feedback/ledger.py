"""A ledger holds one experiment's or canary's users and their values. Its size has limits."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from tiltyard_schemas.events.feedback import MetricFigures, MetricsMeasured
from tiltyard_schemas.fold.splits import Canary, Split
from tiltyard_scorer.feedback.statistics import Sample, compare, mismatched

MAX_METRICS = 16
MAX_VALUES = 32
"""A user's mean of a metric in a step is that of their first this many values. Each of those is
remembered, so that a repeat never counts, however late it comes."""
DIGEST_BYTES = 4
WAIT_SECONDS, MAX_WAITING = 10, 100_000
"""A user's feedback waits this long for their assignment, which a gateway publishes later."""
_NONE = -1


class Value(NamedTuple):
    metric: str
    number: float
    digest: bytes
    """Repeats have the same digest, of `DIGEST_BYTES`."""


class _Column(msgspec.Struct):
    """A column has one metric's values by row. It ends with the last row that has any."""

    totals: list[float] = []
    digests: list[bytes] = []

    def has(self, row: int, digest: bytes) -> bool:
        held = self.digests[row] if row < len(self.digests) else b""
        return any(held.startswith(digest, at) for at in range(0, len(held), DIGEST_BYTES))

    def add(self, row: int, value: Value) -> None:
        if (missing := row + 1 - len(self.totals)) > 0:
            self.totals += [0.0] * missing
            self.digests += [b""] * missing
        if len(self.digests[row]) < MAX_VALUES * DIGEST_BYTES:
            self.totals[row] += value.number
            self.digests[row] += value.digest


class Ledger(msgspec.Struct):
    """A ledger has a row for each user in each step, so a user who moves has one in each arm."""

    max_users: int
    """The most rows of one step."""
    last_row: dict[str, int] = {}
    """The row that was last added for each unit."""
    earlier_row: list[int] = []
    """The row that was added before it for the same unit."""
    user: list[int] = []
    """The first row of the same unit."""
    step: list[int] = []
    arm: list[int] = []
    sizes: dict[int, int] = {}
    """The rows of each step."""
    columns: dict[str, _Column] = {}
    waiting: list[tuple[float, str, Value]] = []
    fell_back: set[int] = set()
    """The baseline answered at least once for these users' arms."""
    too_many_metrics: bool = False
    changes: int = 0

    def assign(self, split: Split, unit: str, step: int, arm: int) -> int | None:
        """Returns the unit's row in the step, and adds one if there is room."""
        for row in self._rows(unit):
            if self.step[row] == step:
                return row
        if self._is_full(step) or step >= len(split.steps) or arm >= len(split.arms):
            return None
        row, earlier = len(self.user), self.last_row.get(unit, _NONE)
        self.last_row[unit] = row
        self.earlier_row.append(earlier)
        self.user.append(row if earlier == _NONE else self.user[earlier])
        self.step.append(step)
        self.arm.append(arm)
        self.sizes[step] = self.sizes.get(step, 0) + 1
        self.changes += 1
        return row

    def note_fallback(self, row: int) -> None:
        self.fell_back.add(self.user[row])
        self.changes += 1

    def add_for_completion(
        self, split: Split, unit: str, step: int, arm: int, value: Value
    ) -> None:
        """The completion's id stands for its assignment, which need not have arrived."""
        if (row := self.assign(split, unit, step, arm)) is not None:
            self._add(split, unit, row, value)

    def add_for_user(self, split: Split, unit: str, value: Value, time: float) -> None:
        """Counts a value with the user's latest assignment, once that is known."""
        row = self._latest_row(unit)
        if row is not None and self.step[row] == max(self.sizes):
            self._add(split, unit, row, value)
        elif len(self.waiting) < MAX_WAITING:
            self.waiting.append((time, unit, value))

    def settle(self, split: Split, now: float) -> None:
        """Counts the values that have waited long enough. A stranger's are dropped."""
        due = 0
        for time, unit, value in self.waiting:
            if time + WAIT_SECONDS > now:
                break
            due += 1
            row = self._latest_row(unit)
            if row is None:
                continue
            # A step that had no room for the user may have moved them to another arm.
            if not any(step > self.step[row] and self._is_full(step) for step in self.sizes):
                self._add(split, unit, row, value)
        del self.waiting[:due]

    def measure(self, split: Split) -> MetricsMeasured:
        shape = len(split.steps), len(split.arms)
        user, step, arm = (np.array(e, dtype=np.int64) for e in (self.user, self.step, self.arm))
        assigned = Sample(user, step, arm, np.zeros(len(user))).per_cell(*shape).tolist()
        metrics = {}
        for name, column in self.columns.items():
            totals, counts = np.zeros((2, len(user)))
            totals[: len(column.totals)] = column.totals
            counts[: len(column.digests)] = list(map(len, column.digests))
            everyone = Sample(user, step, arm, totals / np.maximum(counts / DIGEST_BYTES, 1))
            reporters = everyone.where(counts > 0)
            metrics[name] = MetricFigures(
                reporters=compare(reporters, *shape),
                everyone=compare(everyone, *shape),
                uneven=mismatched(reporters.per_cell(*shape).tolist(), assigned),
            )
        return MetricsMeasured(
            users=assigned,
            mismatched=mismatched(assigned, split.steps),
            metrics=metrics,
            full=self._is_full(shape[0] - 1),
            too_many_metrics=self.too_many_metrics,
            fell_back=len(self.fell_back),
        )

    def _add(self, split: Split, unit: str, row: int, value: Value) -> None:
        if value.metric not in self.columns:
            guard = split.guard if isinstance(split, Canary) else None
            if len(self.columns) >= MAX_METRICS and not (guard and guard.metric == value.metric):
                self.changes += not self.too_many_metrics
                self.too_many_metrics = True
                return
            self.columns[value.metric] = _Column()
        column = self.columns[value.metric]
        if not any(column.has(each, value.digest) for each in self._rows(unit)):
            column.add(row, value)
            self.changes += 1

    def _rows(self, unit: str) -> Iterator[int]:
        row = self.last_row.get(unit, _NONE)
        while row != _NONE:
            yield row
            row = self.earlier_row[row]

    def _latest_row(self, unit: str) -> int | None:
        return max(self._rows(unit), key=self.step.__getitem__, default=None)

    def _is_full(self, step: int) -> bool:
        return self.sizes.get(step, 0) >= self.max_users
