"""This module counts the share of a replay's prompt tokens that the prefix cache held.

It is counted with one reply to each turn. With several, each after the first finds the prompt that
the first has just computed, and even a cache that keeps nothing would seem to hit.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tiltyard_chassis.errors import BadInputError, TransientError
from tiltyard_schemas.events.stress import Level
from tiltyard_stress.client.replies import ReplyError
from tiltyard_stress.conversations.replay import Replay
from tiltyard_stress.profiling.levels import cache_hit_rate
from tiltyard_stress.profiling.workload import Answer, Meter

TURNS = 64
OTHER_TRAFFIC = 0.1
"""The engine's counters are ours only if they grew by our prompts' tokens, within this share."""
_COUNTERS = ("vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total")


class Counters(NamedTuple):
    queried: float
    hit: float


async def measure_cache_hits(
    replay: Replay, meter: Meter, level: Level, samples: int | None
) -> float | None:
    """Returns the hit rate at the level's load, or None if the server does not tell it.

    Unless the level's own answers told it, this replays more turns, between two readings of vLLM's
    counters. Each user's first turn is left out, since it joins a conversation that no cache saw.
    """
    if level.cache_hit_rate is not None:
        return level.cache_hit_rate
    has_counters = await _counters(replay, meter) is not None
    if not has_counters and not replay.reports_cached_tokens:
        return None
    meter = replace(meter, workload=replay.with_one_reply())
    await _send(meter, level.batch_size, 1)
    before = await _counters(replay, meter)
    answers = await _send(meter, level.batch_size, -(-(samples or TURNS) // level.batch_size))
    after = await _counters(replay, meter)
    if (reported := cache_hit_rate(answers)) is not None or not (before and after):
        return reported
    queried, sent = after.queried - before.queried, sum(each.input_tokens for each in answers)
    is_ours = queried > 0 and abs(queried - sent) <= OTHER_TRAFFIC * sent
    return (after.hit - before.hit) / queried if is_ours else None


async def _counters(replay: Replay, meter: Meter) -> Counters | None:
    """A finished search is worth more than its hit rate, so no failure here may end it."""
    try:
        return counters_in(await replay.sender.metrics(meter.timeout))
    except (TransientError, BadInputError, ReplyError):
        return None


async def _send(meter: Meter, users: int, turns: int) -> list[Answer]:
    answers: list[Answer] = []

    async def converse() -> None:
        for _ in range(turns):
            if answer := (await meter.sample(meter.clock.monotonic())).answer:
                answers.append(answer)

    await asyncio.gather(*(converse() for _ in range(users)))
    return answers


def counters_in(metrics: bytes) -> Counters | None:
    lines = [e for e in metrics.decode(errors="replace").splitlines() if e.startswith(_COUNTERS)]
    with suppress(ValueError):
        families = text_string_to_metric_families("\n".join(lines))
        samples = [sample for family in families for sample in family.samples]
        if samples:
            return Counters(*(sum(s.value for s in samples if s.name == n) for n in _COUNTERS))
    return None
