"""A controller is a reconcile loop, which makes what exists match what is wanted."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext

import structlog

from tiltyard_chassis.errors import TiltyardError, TransientError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.view import ChangeFeed
from tiltyard_chassis.telemetry.metrics import ALERTS

SETTLE_SECONDS = 0.05
"""This pause lets one pass handle a burst of events."""

log = structlog.get_logger()


async def control(
    context: Context,
    reconcile: Callable[[], Awaitable[float | None]],
    feed: ChangeFeed | None = None,
) -> None:
    """Calls `reconcile` at start, after events, and every `sweep_seconds`, or after the seconds
    that it returns if that is sooner. An error that repeats is reported once.

    The events are those of the view, unless a `feed` is given.
    """
    sweep, reported = context.settings.sweep_seconds, None
    with nullcontext(feed) if feed else context.view.changes() as changes:
        while True:
            try:
                again = await reconcile()
                reported = None
            except Exception as error:
                if repr(error) != reported:
                    _report(error)
                reported, pause = repr(error), 2 if isinstance(error, TransientError) else 60
                await context.clock.sleep(min(sweep, pause))
                continue
            await changes.next(sweep if again is None else min(again, sweep))
            await context.clock.sleep(SETTLE_SECONDS)


def _report(error: Exception) -> None:
    if isinstance(error, TransientError):
        log.warning(f"{error} Trying again.")
        return
    ALERTS.labels("controller").inc()
    if isinstance(error, TiltyardError):
        log.error(str(error))
    else:
        log.exception("A controller hit a bug. Please report it.")
