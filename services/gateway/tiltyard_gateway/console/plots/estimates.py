"""This module lays out charts of estimates with their intervals, which `charts.html` draws.

Positions are percentages, so a chart fills its card at any width and its text keeps its size.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from tiltyard_gateway.console.plots.labels import spaced
from tiltyard_gateway.console.plots.scatter import Axis

_LABEL_GAP = 25
"""On a phone, a label needs this percentage of a time chart's width."""


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None
    """The ends of its 95% interval, if it has one."""
    remark: str = ""
    sign: str = ""
    """This is ≥ or ≤ if the value is only a bound."""

    @property
    def extent(self) -> list[float]:
        return [each for each in (self.value, self.low, self.high) if each is not None]


def axis_for(title: str, estimates: Iterable[Estimate], reference: float | None = None) -> Axis:
    """Returns a horizontal axis that holds one or more estimates, and the reference value."""
    values = [value for each in estimates for value in each.extent]
    return Axis(title, values + ([] if reference is None else [reference]), 0, 100)


class TimeChart:
    """A time chart shows how a difference and its interval moved, at two or more times."""

    def __init__(self, title: str, points: Sequence[tuple[datetime, Estimate]]) -> None:
        self.points, self._first = points, points[0][0]
        self._length = points[-1][0] - self._first
        # The first intervals are so wide that they would flatten the rest, so they may overflow.
        later = (value for _, each in points[len(points) // 2 :] for value in each.extent)
        self.y = Axis(title, [0, *(each.value for _, each in points), *later], 100, 0)
        form = "%H:%M:%S" if self._length < timedelta(minutes=10) else "%b %d %H:%M"
        self.ticks = [
            (at, f"{self._first + self._length * at / 100:{form}}") for at in (0, 50, 100)
        ]

    @property
    def labelled(self) -> list[tuple[float, Estimate]]:
        """Returns the points that get a dot and their value, each after its horizontal position."""
        places = [round(self._x(time), 2) for time, _ in self.points]
        return [(places[at], self.points[at][1]) for at in spaced(places, _LABEL_GAP)]

    @property
    def line(self) -> str:
        return self._path((time, each.value) for time, each in self.points)

    @property
    def band(self) -> str:
        """Returns the outline of the intervals, which is empty while there are none."""
        highs = [(time, each.high) for time, each in self.points if each.high is not None]
        lows = [(time, each.low) for time, each in self.points if each.low is not None]
        return self._path(highs + lows[::-1])

    @property
    def overflows(self) -> bool:
        return any(not 0 <= self.y.at(v) <= 100 for _, each in self.points for v in each.extent)

    def _x(self, time: datetime) -> float:
        return 100 * (time - self._first) / self._length

    def _path(self, points: Iterable[tuple[datetime, float]]) -> str:
        return " ".join(f"{self._x(time):.2f},{self.y.at(value)}" for time, value in points)
