"""A user's arm is a hash: the same on every replica, and independent between splits."""

from bisect import bisect_right
from hashlib import blake2b
from itertools import accumulate

from tiltyard_schemas.fold.splits import Canary, Split


def arm_of(split: Split, user: str) -> int:
    """Returns the index of the user's arm.

    A user has one place between 0 and 1 for the whole of a canary, and the candidate has the
    places under its share. So a larger share only adds users, and no more than it must.
    """
    if isinstance(split, Canary):
        return int(_hash(split.id, user) / 2**64 < split.shares[-1])
    drawn = _hash(split.name, user)
    if split.weights is None:
        # These are the arms that release 0.1.0 gives.
        return drawn % len(split.arms)
    return bisect_right(list(accumulate(split.steps[-1][:-1])), drawn / 2**64)


def _hash(salt: str, user: str) -> int:
    digest = blake2b(f"{salt}\n{user}".encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest)
