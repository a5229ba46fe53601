"""This module computes the geometry of plots, which the templates draw as SVG."""

from collections.abc import Sequence
from math import ceil, floor, log10
from typing import NamedTuple

from tiltyard_gateway.console.plots.labels import Box, Label, place_labels, spaced

LEFT, TOP = 56, 14
_RIGHT_MARGIN, _BOTTOM_MARGIN = 16, 42
_CAPTION_WIDTH = 40
_CARD_SIZES = {"phone": (330, 240), "column": (540, 280)}
_PAGE_SIZES = {"phone": (330, 320), "tablet": (660, 360), "desktop": (1140, 420)}


class Point(NamedTuple):
    x: float
    y: float
    label: str
    low: float | None = None
    high: float | None = None
    marked: bool = False
    caption: str = ""
    """A point on a line shows this short text, where there is room."""


class Axis:
    """An axis maps a range with round ends onto the pixels from `start` to `stop`."""

    def __init__(self, title: str, values: Sequence[float], start: float, stop: float) -> None:
        low, high = min(values), max(values)
        if high - low < 1e-9 * max(1, abs(high)):
            low, high = low - (1 if low else 0), high + 1
        rough = (high - low) / 5
        step = next(s for m in (1, 2, 5, 10) if (s := m * 10 ** floor(log10(rough))) >= rough)
        self.ticks: list[float] = [
            n * step for n in range(floor(low / step), ceil(high / step) + 1)
        ]
        self.title, self.start, self.stop = title, start, stop

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.stop - self.start), 1)


class Drawing(NamedTuple):
    """A drawing lays a plot out at one size. The stylesheet shows the one that suits the screen."""

    size: str
    width: int
    height: int
    x: Axis
    y: Axis
    labels: Sequence[Label]
    captioned: Sequence[Point]


class Plot:
    def __init__(
        self,
        points: Sequence[Point],
        x_title: str,
        y_title: str,
        *,
        joined: bool = False,
        limit: float | None = None,
        wide: bool = False,
    ) -> None:
        """`limit` is a horizontal line. With one, the vertical axis starts at zero.

        A `wide` plot fills the page. Points that are not `joined` have their labels beside them.
        """
        heights = [y for each in points for y in (each.y, each.low, each.high) if y is not None]
        heights += [] if limit is None else [0, limit]
        self.points, self.joined, self.limit = points, joined, limit
        self.drawings = []
        for size, (width, height) in (_PAGE_SIZES if wide else _CARD_SIZES).items():
            x = Axis(x_title, [0, *(each.x for each in points)], LEFT, width - _RIGHT_MARGIN)
            y = Axis(y_title, heights, height - _BOTTOM_MARGIN, TOP)
            marks = tuple((x.at(each.x), y.at(each.y), each.label) for each in points)
            labels = () if joined else place_labels(marks, Box(LEFT, 0, width, y.start))
            roomy = spaced([left for left, _, _ in marks], _CAPTION_WIDTH) if joined else ()
            captioned = [points[at] for at in roomy]
            self.drawings.append(Drawing(size, width, height, x, y, labels, captioned))
