"""A serving pool is stuck if no votes could retire enough models for a waiting deployment to start.

An engine's GPUs come free only when all its submissions have left. What waits a week for its first
vote does leave in the end, but that is not counted here.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tiltyard_chassis.capacity.deployments import Held, held_deployments
from tiltyard_chassis.capacity.pools import Pool, Waiter, waiters
from tiltyard_chassis.settings import Settings
from tiltyard_schemas.fold.control import submission_hold
from tiltyard_schemas.fold.fidelity import is_being_measured
from tiltyard_schemas.fold.records import barred_reason
from tiltyard_schemas.fold.safety_gate import SafetyGate
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission

MOST_NAMED = 5


class StuckPool(NamedTuple):
    pool: Pool
    cause: str
    remedy: str


class _Kept(NamedTuple):
    """Nothing automatic removes a submission, for this reason."""

    why: str
    remedy: str | None = None


class _Engine(NamedTuple):
    gpus: int
    kept: _Kept | None
    retirements: Counter[str]
    """This many models of each ranking group must be retired to free it."""


def stuck_pools(state: State, settings: Settings, gate: SafetyGate) -> list[StuckPool]:
    waiting = [each for each in waiters(state.live()) if each.pool.role == "serving"]
    if not waiting:
        return []
    held, queued = held_deployments(state), {each.submission_id for each in waiting}
    rivals = Counter(e.group for e in state.live() if e.id not in queued and _battles(e, gate))
    found: list[StuckPool] = []
    for pool in sorted({each.pool for each in waiting}):
        engines = [
            _engine(each, state, settings, gate)
            for each in held
            if Pool.of(each.allocation) == pool
        ]
        in_pool = [each for each in waiting if each.pool == pool]
        found += _stuck(pool, in_pool, engines, rivals, settings)
    return found


def undersized_pools(settings: Settings) -> list[StuckPool]:
    """Returns the pools that the settings alone allow the kept models to fill for good."""
    top = settings.retirement_keep_top
    if settings.retirement_policy == "off":
        return []
    pools = (Pool(name, "serving") for name in settings.hardware)
    return [
        StuckPool(
            pool,
            f"{_described(pool, settings)}, and the best {top} of each ranking group are never "
            "retired. Once they fill it, it cannot free itself, and new models wait forever.",
            _remedy(pool, [f"set retirement_keep_top to {size - 1:g} or less"] * (size > 1)),
        )
        for pool in pools
        if (size := pool.size(settings)) <= top
    ]


def _stuck(
    pool: Pool,
    waiting: Sequence[Waiter],
    engines: Sequence[_Engine],
    rivals: Counter[str],
    settings: Settings,
) -> Iterator[StuckPool]:
    free, top = pool.size(settings) - sum(e.gpus for e in engines), settings.retirement_keep_top
    room = free + _most_freed(engines, rivals, top)
    if not (starved := [each for each in waiting if each.gpus > room]):
        return
    kept = list(dict.fromkeys(each.kept for each in engines if each.kept))
    reasons = [each.why for each in kept[:MOST_NAMED]] + ["and so on"] * (len(kept) > MOST_NAMED)
    remedies = [each.remedy for each in kept if each.remedy]
    if groups := sorted({name for each in engines if not each.kept for name in each.retirements}):
        sizes = ", ".join(f"{name} has {rivals[name]}" for name in groups[:MOST_NAMED])
        reasons.append(f"retirement_keep_top keeps {top} models of each ranking group, and {sizes}")
        if any(each.retirements.total() > 1 for each in engines):
            reasons.append("a shared engine stays while any of its submissions does")
        needed = max(each.gpus for each in starved)
        most = min(top, max(rivals.values(), default=0))
        if enough := [
            n for n in range(1, most) if free + _most_freed(engines, rivals, n) >= needed
        ]:
            remedies.insert(0, f"set retirement_keep_top to {max(enough)} or less")
    oldest = min(starved, key=lambda each: (each.since, each.submission_id)).submission_id
    who = oldest + (f" and {len(starved) - 1} more" if starved[1:] else "")
    why = "; ".join(reasons) or "it is too small"
    yield StuckPool(
        pool,
        f"{_described(pool, settings)}, and cannot free itself for {who}: {why}.",
        _remedy(pool, [*remedies, "deactivate or tear down all the submissions of an engine"]),
    )


def _most_freed(engines: Sequence[_Engine], rivals: Counter[str], keep_top: int) -> int:
    """Returns the GPUs that retirement frees if the votes go its way. It chooses greedily, both by
    fewest retirements for a GPU and by size, which is exact where engines are of one size."""

    def freed(in_order: Sequence[_Engine]) -> int:
        spare, gpus = Counter({name: max(0, n - keep_top) for name, n in rivals.items()}), 0
        for engine in in_order:
            if not engine.kept and engine.retirements <= spare:
                spare -= engine.retirements
                gpus += engine.gpus
        return gpus

    cheapest = sorted(engines, key=lambda each: each.retirements.total() / each.gpus)
    return max(freed(cheapest), freed(sorted(cheapest, key=lambda each: -each.gpus)))


def _engine(held: Held, state: State, settings: Settings, gate: SafetyGate) -> _Engine:
    """Whatever holds one of its submissions, such as a blend, must leave too."""
    leaving, retirements = list(held.submissions), Counter[str]()
    for submission in leaving:
        for hold in sorted(submission.controls.holds):
            name = hold.partition(":")[2]
            if hold != submission_hold(name) or (holder := state.get(name)) is None:
                kept = _Kept(f"{submission.id} is held by {hold}", "release a hold")
                return _Engine(held.allocation.places, kept, retirements)
            if holder.serves_or_will and holder not in leaving:
                leaving.append(holder)
        if kept_by_policy := _kept(submission, state, settings, gate):
            return _Engine(held.allocation.places, kept_by_policy, retirements)
        if not submission.controls.deactivation:
            retirements[submission.group] += 1
    return _Engine(held.allocation.places, None, retirements)


def _kept(
    submission: Submission, state: State, settings: Settings, gate: SafetyGate
) -> _Kept | None:
    if state.control.paused:
        return _Kept("automatic retirement and teardown are paused", "run `tiltyard resume`")
    if submission.controls.deactivation:
        return None
    if settings.retirement_policy == "off":
        return _Kept("retirement_policy is off", "choose a retirement_policy")
    if settings.retirement_advice_only:
        return _Kept("retirement_advice_only is set", "act on the advice")
    if not _battles(submission, gate):
        return _Kept(f"{submission.id} gets no battles, so it is never retired")
    return None


def _battles(submission: Submission, gate: SafetyGate) -> bool:
    """Says whether it battles, or may once it is checked, scored or healthy again."""
    if not (submission.chats and submission.serves_or_will) or submission.controls.deactivation:
        return False
    unscored = submission.status == "pending" or submission.due("safety")
    return unscored or is_being_measured(submission) or not barred_reason(submission, gate)


def _described(pool: Pool, settings: Settings) -> str:
    size = pool.size(settings)
    unit = "GPU" if settings.hardware[pool.hardware_class].gpu else "replica"
    return f"The serving pool of {pool.hardware_class} has {size:g} {unit}{'s' * (size != 1)}"


def _remedy(pool: Pool, ways: Sequence[str]) -> str:
    text = "; or ".join((*dict.fromkeys(ways), f"raise serving_gpus of {pool.hardware_class}"))
    return f"{text[0].upper()}{text[1:]}."
