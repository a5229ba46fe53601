"""The profile stage measures latency and throughput on a submission's profiler deployment."""

import asyncio
from collections import defaultdict
from contextlib import aclosing
from dataclasses import replace

from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_chassis.inference.errors import EngineTimeoutError
from tiltyard_chassis.runtime.job import Job
from tiltyard_schemas.events.deploy import Deployed
from tiltyard_schemas.events.stress import (
    Level,
    Profiled,
    ProfileLevelMeasured,
)
from tiltyard_stress.conversations.stage import with_conversations
from tiltyard_stress.hangs import raise_if_hung
from tiltyard_stress.profiling.like_models import like_profile
from tiltyard_stress.profiling.report import conversation_headline, headline
from tiltyard_stress.profiling.results import describe, profile_result
from tiltyard_stress.profiling.runner import search_levels
from tiltyard_stress.profiling.search import Search, next_batch_size
from tiltyard_stress.profiling.workload import Meter
from tiltyard_stress.workloads.deployment import DeploymentWorkload
from tiltyard_stress.workloads.endpoint import (
    EndpointMeter,
    EndpointWorkload,
    endpoint_search,
)
from tiltyard_stress.workloads.engine_load import EngineLoad
from tiltyard_stress.workloads.turns import DeploymentTurns

RewardSlots = defaultdict[str | None, asyncio.Semaphore]
"""These limit the requests that one process's profiles have open to each reward model."""


async def profile(reward_slots: RewardSlots, job: Job) -> Profiled:
    context, settings = job.context, job.context.settings
    timing = (context.clock, settings.profile_timeout_seconds, settings.profile_budget_seconds)
    if job.submission.spec.endpoint:
        turns = EndpointWorkload(context, job.submission)
        return _logged(
            job, await _search(job, endpoint_search(settings), EndpointMeter(turns, *timing))
        )

    model = await context.chat.model(job.submission, "profiler")
    # A reward model has no profiler of its own here, so that step uses its serving deployment.
    reward = await context.chat.reward_model_of(model)
    slots, search = reward_slots[reward.id if reward else None], Search.of(settings)
    async with aclosing(EngineLoad(model)) as load:
        meter = Meter(DeploymentWorkload(model, load, reward, slots, context.random), *timing)
        result = await _search(job, search, meter)
        if model.spec.chats and settings.profile_conversation_seconds:
            sender = DeploymentTurns(model, load, reward, slots)
            result = await with_conversations(job, result, sender, search, meter)
    return _logged(job, result)


async def _search(job: Job, search: Search, meter: Meter) -> Profiled:
    deployed = job.submission.deployed("profiler")
    assert deployed, "a profile is due only once its profiler is deployed"
    allocation = job.submission.last_allocation(deployed.deployment or "")
    price = allocation.price_per_replica_hour if allocation else None
    hardware = await _hardware(job, deployed)

    state = job.context.view.state
    if not search.batches and (like := like_profile(state, job.submission, hardware)):
        job.log(f"The search starts from the profile of {like[0]}, which has the same shape.")
        search = replace(search, like=like[1].latencies)
    finished = _levels(job, hardware)
    if next_batch_size(finished, search):
        await _probe(job, meter)
    async for level in search_levels(meter, search, finished, job.progress):
        if (now := await _hardware(job, deployed)) != hardware:
            raise TransientError(
                f"The profiler moved from {hardware} to {now}, so its levels do not compare.",
                "Give the hardware class one kind of machine.",
            )
        await job.checkpoint(ProfileLevelMeasured(level=level, hardware=hardware))
        job.log(describe(level))
    return profile_result(
        _levels(job, hardware), search, meter.workload, hardware=hardware, price_per_hour=price
    )


def _logged(job: Job, result: Profiled) -> Profiled:
    for warning in result.warnings:
        job.log(warning, "warning")
    job.log(headline(result))
    if result.conversations:
        job.log(f"Conversations: {conversation_headline(result.conversations)}")
    return result


async def _probe(job: Job, meter: Meter) -> None:
    """A model too slow for the timeout stays so, and must not hold a GPU through the retries."""
    try:
        await meter.probe()
    except EngineTimeoutError as error:
        await raise_if_hung(job, "profiler")
        raise PermanentError(
            f"One request alone takes over {meter.timeout:g} s.",
            "Lower best_of or the token limits, or raise profile_timeout_seconds.",
        ) from error


async def _hardware(job: Job, deployed: Deployed) -> str:
    """Asks the cluster each time, since a restarted profiler may land on another machine."""
    name = deployed.deployment
    observed = await job.context.cluster.observe(name) if name else None
    return (observed and observed.hardware) or deployed.hardware or "unknown hardware"


def _levels(job: Job, hardware: str) -> list[Level]:
    return [
        each.level
        for each in job.checkpoints
        if isinstance(each, ProfileLevelMeasured) and each.hardware == hardware
    ]
