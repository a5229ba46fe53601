"""The GPU budget decides which deployments get GPUs now, and which wait."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from enum import IntEnum
from typing import NamedTuple

from tiltyard_chassis.capacity.deployments import Owner
from tiltyard_chassis.capacity.pools import Pool
from tiltyard_chassis.settings import Settings
from tiltyard_schemas.events.deploy import Allocated

MOST_HOLDERS_NAMED = 5


class Turn(IntEnum):
    """Claims are served in this order. A restart has its allocation, and needs only the machine."""

    RESTART_PROTECTED = 0
    RESTART = 1
    RESTART_INACTIVE = 2
    CHANGE = 3
    NEW_PROFILER = 4
    NEW_SERVING = 5


class Claim(NamedTuple):
    submission_id: str
    allocation: Allocated
    priority: int
    since: datetime
    turn: Turn
    held: int = 0
    """It has this many GPUs already, if it asks to change its allocation."""
    lesser: tuple[Allocated, ...] = ()
    """If the pool cannot afford the allocation, it gets the first of these that it can."""

    def order(self) -> tuple[Turn, int, datetime, str]:
        return self.turn, -self.priority, self.since, self.submission_id


def admit(
    claims: Iterable[Claim],
    used: Counter[Pool],
    size: Callable[[Pool], float],
    take_room: Callable[[Claim], bool],
) -> tuple[list[Claim], list[Claim]]:
    """Returns the claims that are granted, and the new ones that wait for their pool.

    Running deployments come first, then priority, then age. Nobody passes a new deployment that
    waits in the same pool, or small models would starve a large one. A claim that its pool can
    afford is granted if `take_room` finds it room on the machine.
    """
    used, closed = used.copy(), set[Pool]()
    granted: list[Claim] = []
    waiting: list[Claim] = []
    for claim in sorted(claims, key=Claim.order):
        pool = Pool.of(claim.allocation)
        free = 0 if pool in closed else max(size(pool) - used[pool], 0)
        choices = (claim.allocation, *claim.lesser)
        if affordable := next((e for e in choices if e.places - claim.held <= free), None):
            if take_room(claim := claim._replace(allocation=affordable)):
                used[pool] += max(affordable.places - claim.held, 0)
                granted.append(claim)
        elif not claim.held:
            closed.add(pool)
            waiting.append(claim)
    return granted, waiting


def waiting_reason(
    settings: Settings, allocation: Allocated, holders: Iterable[tuple[Allocated, Sequence[Owner]]]
) -> str:
    """Says what the deployment waits for, and who uses each deployment in its pool."""
    pool = Pool.of(allocation)
    names = sorted(
        users[0].id + (f" and {len(users) - 1} more on its engine" if users[1:] else "")
        for held, users in holders
        if Pool.of(held) == pool
    )
    others = " and others" if len(names) > MOST_HOLDERS_NAMED else ""
    named = ", ".join(names[:MOST_HOLDERS_NAMED]) + others
    unit = "GPU" if allocation.gpu else "replica"
    needs = f"a {unit}" if allocation.places == 1 else f"{allocation.places} {unit}s"
    has = f"the {pool.role} pool of {pool.hardware_class} has {pool.size(settings):g}"
    return f"{needs}: {has}" + (f", in use by {named}" if names else "")
