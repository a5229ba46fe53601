"""The stress check sends rounds of sequential requests until one round passes."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.inference.endpoints.pacing import Pacer
from tiltyard_chassis.inference.endpoints.refusals import RateLimitedError
from tiltyard_chassis.runtime.clock import Clock
from tiltyard_chassis.settings.stress import StressSettings
from tiltyard_schemas.events.stress import StressRound
from tiltyard_stress.profiling.estimates import percentiles

RANKS = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)


class Check(NamedTuple):
    rounds: tuple[StressRound, ...]
    error: TiltyardError | None
    """Why the last round did not pass; None if it did."""


def summarize_round(seconds: Sequence[float], failed: int, failure: str | None) -> StressRound:
    """A failed request counts, with the time that it took to fail."""
    return StressRound(
        requests=len(seconds),
        failed=failed,
        mean=fmean(seconds),
        percentiles=dict(zip(map(str, RANKS), percentiles(seconds, RANKS), strict=True)),
        failure=failure,
    )


def objection(
    seconds: Sequence[float], errors: Sequence[TiltyardError], max_mean: float | None
) -> TiltyardError | None:
    """Says why a round does not pass: its commonest failure, or else its latency."""
    if errors:
        causes = Counter(error.cause for error in errors)
        return max(errors, key=lambda error: causes[error.cause])
    if max_mean is not None and (mean := fmean(seconds)) > max_mean:
        return TiltyardError(
            f"The mean latency, {mean:.3g} s, is over the limit of {max_mean:g} s.",
            "Lower best_of or the token limits, or serve the model on faster hardware.",
        )
    return None


async def run_check(
    ask: Callable[[float], Awaitable[object]],
    clock: Clock,
    settings: StressSettings,
    progress: Callable[[str, float, float], object],
) -> Check:
    """`ask(timeout)` sends one request, and raises a `TiltyardError` unless it gets a reply."""

    async def timed() -> tuple[float, TiltyardError | None]:
        started = clock.monotonic()
        try:
            await ask(settings.check_timeout_seconds)
        except RateLimitedError:
            # An endpoint's rate limit says nothing of its model, so the request is sent again.
            raise
        except TiltyardError as failure:
            return clock.monotonic() - started, failure
        return clock.monotonic() - started, None

    rounds: list[StressRound] = []
    while True:
        seconds: list[float] = []
        errors: list[TiltyardError] = []
        for done in range(settings.check_requests):
            progress(f"Stress check, round {len(rounds) + 1}", done, settings.check_requests)
            took, failure = await Pacer(clock)(timed)
            seconds.append(took)
            errors += [failure] if failure else []
        error = objection(seconds, errors, settings.check_max_mean_seconds)
        rounds.append(summarize_round(seconds, len(errors), error.cause if error else None))
        if error is None or len(rounds) == settings.check_rounds:
            return Check(tuple(rounds), error)
