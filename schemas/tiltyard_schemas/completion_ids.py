"""A completion's id says whose it was and in which arm, so its feedback needs no lookup.

Nothing is stored for each completion, and any process can read the id, at any time.
"""

import re
from hashlib import blake2b
from typing import NamedTuple

PREFIX = "chatcmpl-"
_ID = re.compile(
    rf"{PREFIX}(?:[0-9a-f]{{32}}|[0-9a-f]{{16}}"
    r"(?P<split>[0-9a-f]{12})(?P<step>[0-9a-f]{2})(?P<arm>[0-9a-f]{2})(?P<unit>[0-9a-f]{16}))"
)


class Assignment(NamedTuple):
    """A unit was assigned to an arm during one step of a split. Both are counted from 0."""

    split: str
    """The split's key."""
    step: int
    arm: int
    unit: str
    """The start of a user's pseudonym. A request with no user has 16 random hex digits."""


def split_key(split_id: str) -> str:
    return blake2b(split_id.encode(), digest_size=6).hexdigest()


def unit_of(pseudonym: str) -> str:
    return pseudonym[:16]


def completion_id(fresh_id: str, assignment: Assignment | None) -> str:
    """`fresh_id` is 32 random hex digits."""
    if assignment is None:
        return PREFIX + fresh_id
    split, step, arm, unit = assignment
    return f"{PREFIX}{fresh_id[:16]}{split}{step:02x}{arm:02x}{unit}"


def is_completion_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def assignment_in(text: str) -> Assignment | None:
    """Returns None unless the text is the id of a completion that a split routed."""
    found = _ID.fullmatch(text)
    if found is None or found["split"] is None:
        return None
    return Assignment(found["split"], int(found["step"], 16), int(found["arm"], 16), found["unit"])
