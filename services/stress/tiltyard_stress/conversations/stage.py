"""A chat model's profile ends with a short search on conversations.

Its levels are no checkpoints, since 0.1.0 would take them for levels of unrelated prompts. A
restart repeats them, which `profile_conversation_seconds` bounds.
"""

from dataclasses import replace

from tiltyard_chassis.errors import TiltyardError, TransientError
from tiltyard_chassis.inference.errors import EngineTimeoutError
from tiltyard_chassis.runtime.job import Job
from tiltyard_schemas.events.stress import Level, Profiled
from tiltyard_stress.conversations.cache_hits import measure_cache_hits
from tiltyard_stress.conversations.replay import Replay, TurnSender
from tiltyard_stress.conversations.scripts import load_scripts
from tiltyard_stress.hangs import raise_if_hung
from tiltyard_stress.profiling.results import conversation_result, deciding_level, level_warnings
from tiltyard_stress.profiling.runner import search_levels
from tiltyard_stress.profiling.search import Search
from tiltyard_stress.profiling.workload import Meter

PRECISION = 0.1


async def with_conversations(
    job: Job, result: Profiled, sender: TurnSender, search: Search, meter: Meter
) -> Profiled:
    """Adds the conversations' figures. Only an outage keeps the profile from its own result."""
    try:
        return await _measured(job, result, sender, search, meter)
    except TiltyardError as error:
        if isinstance(error, EngineTimeoutError):
            await raise_if_hung(job, "profiler")
        elif isinstance(error, TransientError):
            raise
        warning = f"No conversations were replayed. {error}"
        return result.model_copy(update={"warnings": (*result.warnings, warning)})


async def _measured(
    job: Job, result: Profiled, sender: TurnSender, search: Search, meter: Meter
) -> Profiled:
    context, settings = job.context, job.context.settings
    source, scripts = await context.in_thread(lambda: load_scripts(settings.profile_conversations))
    replay = Replay(scripts, sender, context.random, meter.workload.best_of)
    meter = replace(meter, workload=replay)
    search = _shortened(search, result.latencies, settings.profile_conversation_seconds)
    visits = [level async for level in search_levels(meter, search, (), job.progress)]
    hit_rate = await measure_cache_hits(
        replay, meter, deciding_level(visits, search), search.samples
    )
    replayed = conversation_result(visits, search, source, hit_rate)
    warnings = (f"Conversations: {each}" for each in level_warnings(replayed.latencies))
    changes = {"conversations": replayed, "warnings": (*result.warnings, *warnings)}
    return result.model_copy(update=changes)


def _shortened(search: Search, levels: tuple[Level, ...], seconds: float) -> Search:
    """An operator who fixed the levels or their samples gets one more level, and no search."""
    if samples := search.fixed_samples:
        return replace(search, batches=(min(deciding_level(levels, search).batch_size, samples),))
    precision = max(search.precision, PRECISION)
    return replace(search, precision=precision, max_seconds=seconds, like=levels)
