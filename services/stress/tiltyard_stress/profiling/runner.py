"""The runner repeatedly chooses a level, measures it, and yields it."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from tiltyard_schemas.events.stress import Level
from tiltyard_stress.profiling.closed_loop import closed_level, measure_closed_loop
from tiltyard_stress.profiling.open_loop import measure_open_loop
from tiltyard_stress.profiling.search import REFERENCE_SAMPLES, Search, next_batch_size
from tiltyard_stress.profiling.stopping import has_enough
from tiltyard_stress.profiling.workload import Meter, Sample

# This gets a label, the requests measured so far, and how many there will be if that is known.
Progress = Callable[[str, float, float | None], object]
WARM_UP_LATENCIES = 3


async def search_levels(
    meter: Meter, search: Search, finished: Sequence[Level], progress: Progress
) -> AsyncIterator[Level]:
    """Yields the visits to levels that `finished` still lacks. The server has answered a probe.

    Raises if the server is, or goes, down.
    """
    levels, meter = list(finished), replace(meter, budgets=search.budgets)
    while batch_size := next_batch_size(levels, search):
        level = await _measure(meter, search, batch_size, levels, progress)
        await _check_for_outage(meter, level)
        levels.append(level)
        yield level


async def rate_levels(
    meter: Meter, search: Search, rates: Sequence[float], progress: Progress
) -> AsyncIterator[Level]:
    """Yields an open-loop level at each rate."""
    began, meter = meter.clock.monotonic(), replace(meter, budgets=search.budgets)
    await meter.probe()
    warm_up = WARM_UP_LATENCIES * (meter.clock.monotonic() - began)
    samples = search.samples or REFERENCE_SAMPLES
    for rate in sorted(set(rates)):
        level = await measure_open_loop(
            meter, rate, samples, warm_up, search.max_batch_size, progress
        )
        await _check_for_outage(meter, level)
        yield level


async def _measure(
    meter: Meter, search: Search, batch_size: int, levels: Sequence[Level], progress: Progress
) -> Level:
    label, samples = f"{batch_size} in flight", search.fixed_samples

    def enough(measured: list[Sample], elapsed: float) -> bool:
        progress(label, len(measured), samples)
        if samples:
            return len(measured) >= samples
        running = closed_level(meter, measured, batch_size, elapsed, cautious=False)
        return has_enough(running, levels, search)

    progress(label, 0, samples)
    level = await measure_closed_loop(meter, batch_size, enough, samples, warm=not samples)
    before = max((each.visits for each in levels if each.batch_size == batch_size), default=0)
    return level.model_copy(update={"visits": before + 1})


async def _check_for_outage(meter: Meter, level: Level) -> None:
    """Raises on an outage, which says nothing about the level. Failures under load are a result."""
    if level.failed:
        await meter.probe()
