"""A submission expires after too long inactive, failed, or without a vote."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from tiltyard_chassis.capacity.shortages import crowded_out
from tiltyard_chassis.settings import Settings
from tiltyard_schemas.events.control import DeactivationRequested, TeardownRequested
from tiltyard_schemas.events.ratings import Rated
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission


class Expiry(NamedTuple):
    time: float
    """It is a POSIX time, so that no deadline can overflow."""
    submission_id: str
    request: DeactivationRequested | TeardownRequested


def expiries(state: State, ratings: Mapping[str, Rated], settings: Settings) -> list[Expiry]:
    """Returns the requests that will be made if nothing else happens, soonest first."""
    giving_way = crowded_out(state, settings)
    found = (
        _expiry(each, ratings.get(each.id), each.id in giving_way, settings)
        for each in state.live()
        if not each.controls.holds and not each.ended
    )
    return sorted(filter(None, found), key=lambda expiry: expiry[:2])


def teardown_time(
    state: State, submission: Submission, settings: Settings, now: float
) -> float | None:
    """Returns when an inactive or failed submission will be torn down, if nothing else happens.

    A request that the reaper has yet to see counts from `now`, which is the earliest that it can.
    """
    if submission.ended or submission.status not in ("inactive", "failed"):
        return None
    if submission.controls.holds:
        return None
    expiry = _expiry(submission, None, submission.id in crowded_out(state, settings), settings, now)
    return expiry.time if expiry else None


def _expiry(
    submission: Submission,
    rating: Rated | None,
    gives_way: bool,
    settings: Settings,
    unobserved: float = inf,
) -> Expiry | None:
    controls = submission.controls

    def after(
        since: float,
        seconds: float,
        kind: type[DeactivationRequested | TeardownRequested],
        why: str,
    ) -> Expiry:
        starts = (since, *map(submission.observed_at, submission.timer_requests))
        since = max(unobserved if each == inf else each for each in starts)
        request = kind(seen=controls.seen, reason=why.format(_duration(seconds)))
        return Expiry(since + seconds, submission.id, request)

    if since := submission.idle_since:
        if gives_way and settings.short_grace_seconds < settings.grace_seconds:
            why = "It was inactive for {}, and others wait for its GPUs."
            return after(since, settings.short_grace_seconds, TeardownRequested, why)
        return after(since, settings.grace_seconds, TeardownRequested, "It was inactive for {}.")
    if (failure := submission.failure) and settings.failed_seconds:
        failed = submission.facts(failure.stage).outcome
        assert failed
        why = "It failed, and was not retried within {}."
        return after(failed.time.timestamp(), settings.failed_seconds, TeardownRequested, why)
    unvoted = submission.spec.chats and not (rating and rating.num_battles)
    if unvoted and submission.status == "deployed" and settings.unvoted_seconds:
        checked = submission.facts("check").outcome
        assert checked
        why = "It got no vote in {}."
        return after(checked.time.timestamp(), settings.unvoted_seconds, DeactivationRequested, why)
    return None


def _duration(seconds: float) -> str:
    for unit, name in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds:.3g} s"
