"""This module places a label beside each point of a plot, clear of the others."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, product
from math import ceil, dist
from typing import NamedTuple
from unicodedata import east_asian_width

_LINE_HEIGHT, _POINT_RADIUS = 14, 6
_NEAR, _FAR = (8, 22, 36), (8, 22, 36, 50, 64)
"""A name goes at one of the first distances from its point. A number may go further."""
_DIRECTIONS = ((1, 0), (-1, 0), (1, -1), (1, 1), (-1, -1), (-1, 1), (0, -1), (0, 1))
_AREA_FOR_A_NAME = 9000
"""With fewer square pixels than this for each point, names would leave numbers no room."""


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom

    def holds(self, other: "Box") -> bool:
        across = self.left <= other.left and other.right <= self.right
        return across and self.top <= other.top and other.bottom <= self.bottom


class Label(NamedTuple):
    name: str
    number: int | None
    """Where the name has no room, this stands for it, and a key under the plot explains it."""
    box: Box
    leader: tuple[float, float] | None
    """A line from the point ends here, unless the label touches the point."""

    @property
    def text(self) -> str:
        return self.name if self.number is None else str(self.number)


def spaced(positions: Sequence[float], gap: float) -> list[int]:
    """Picks the points of a line that get a label: the rightmost, then each `gap` further left."""
    picked: list[int] = []
    for at in sorted(range(len(positions)), key=positions.__getitem__)[::-1]:
        if not picked or positions[picked[-1]] - positions[at] >= gap:
            picked.append(at)
    return picked[::-1]


@lru_cache(maxsize=64)
def place_labels(points: tuple[tuple[float, float, str], ...], bounds: Box) -> Sequence[Label]:
    """Returns a label for each point's position and name. Earlier points get the better places."""
    size = _POINT_RADIUS
    taken = [Box(x - size, y - size, x + size, y + size) for x, y, _ in points]
    area = (bounds.right - bounds.left) * (bounds.bottom - bounds.top)
    distances = _NEAR if area >= _AREA_FOR_A_NAME * len(points) else ()
    labels, numbers = [], 0

    def is_free(label: Label) -> bool:
        return bounds.holds(label.box) and not any(map(label.box.overlaps, taken))

    for x, y, name in points:
        label = next(filter(is_free, _places(x, y, name, None, distances)), None)
        if label is None:
            numbers += 1
            anywhere = chain(_places(x, y, name, numbers, _FAR), _grid(x, y, name, numbers, bounds))
            label = next(filter(is_free, anywhere), next(_places(x, y, name, numbers, _FAR)))
        labels.append(label)
        taken.append(label.box)
    return labels


def _places(
    x: float, y: float, name: str, number: int | None, distances: Sequence[int]
) -> Iterator[Label]:
    width = _width(name if number is None else str(number))
    for distance in distances:
        for across, down in _DIRECTIONS:
            end = (x + across * distance, y + down * distance)
            left = round(end[0] + (across - 1) * width / 2, 1)
            top = round(end[1] + (down - 1) * _LINE_HEIGHT / 2, 1)
            box = Box(left, top, left + width, top + _LINE_HEIGHT)
            yield Label(name, number, box, end if distance > distances[0] else None)


def _grid(x: float, y: float, name: str, number: int, bounds: Box) -> Iterator[Label]:
    """Yields places all over the plot, nearest first, for a point in a crowd."""
    width = ceil(_width(str(number)))
    columns = range(ceil(bounds.left), int(bounds.right), width)
    rows = range(ceil(bounds.top), int(bounds.bottom), _LINE_HEIGHT)
    for left, top in sorted(product(columns, rows), key=lambda corner: dist(corner, (x, y))):
        box = Box(left, top, left + width, top + _LINE_HEIGHT)
        nearest = (min(max(x, box.left), box.right), min(max(y, box.top), box.bottom))
        yield Label(name, number, box, nearest)


def _width(text: str) -> float:
    """Estimates a text's width at 12 pixels. It errs on the wide side, as fonts differ."""
    return 2 + sum(
        12 if east_asian_width(each) in "WF" or each in "mwMW@%" else 9 if each.isupper() else 7.7
        for each in text
    )
