"""This module tells a page when the reaper will tear a submission down."""

from datetime import UTC, datetime
from typing import NamedTuple

from tiltyard_chassis.capacity.expiry import expiries, teardown_time
from tiltyard_chassis.runtime.context import Context
from tiltyard_schemas import TeardownRequested
from tiltyard_schemas.fold.submission import Submission

_LATEST = datetime(9999, 12, 31, tzinfo=UTC).timestamp()


class Deadline(NamedTuple):
    time: datetime
    seconds_left: float
    paused: bool
    """Nothing is torn down automatically until an operator resumes that."""


def deadline_in(context: Context, seconds: float) -> Deadline:
    time = min(context.clock.now().timestamp() + seconds, _LATEST)
    paused = context.view.state.control.paused is not None
    return Deadline(datetime.fromtimestamp(time, UTC), max(seconds, 0), paused)


def deadline_of(context: Context, submission: Submission) -> Deadline | None:
    now = context.clock.now().timestamp()
    time = teardown_time(context.view.state, submission, context.settings, now)
    return None if time is None else deadline_in(context, time - now)


def overdue(context: Context) -> list[str]:
    """Returns the submissions whose time is up, which only a pause keeps from their teardown."""
    view, now = context.view, context.clock.now().timestamp()
    return [
        each.submission_id
        for each in expiries(view.state, view.ratings, context.settings)
        if each.time <= now and isinstance(each.request, TeardownRequested)
    ]
