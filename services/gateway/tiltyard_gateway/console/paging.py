"""A long list is shown a page at a time."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self, TypeVar

from fastapi import Query

T = TypeVar("T")
Offset = Annotated[int, Query(ge=0)]


class Paging(NamedTuple):
    offset: int
    limit: int
    total: int

    @classmethod
    def of(cls, rows: Sequence[object], offset: int, limit: int) -> Self:
        """An offset past the end gives the last page, since a live list can shrink."""
        last = max(len(rows) - 1, 0) // limit * limit
        return cls(offset if offset < len(rows) else last, limit, len(rows))

    def rows(self, every: Sequence[T]) -> Sequence[T]:
        return every[self.offset : self.offset + self.limit]
