"""An allocation says how a deployment runs: its hardware, window, replicas and image."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tiltyard_chassis.capacity.footprints import footprint_of
from tiltyard_chassis.capacity.hardware import hardware_of
from tiltyard_chassis.capacity.lora import must_avoid_adapters, why_no_adapters
from tiltyard_chassis.capacity.machine import Machine
from tiltyard_chassis.capacity.pools import Pool
from tiltyard_chassis.capacity.shapes import Shape
from tiltyard_chassis.capacity.sizing import SHARED_KV_CACHE, EngineLimits, size_engine
from tiltyard_chassis.errors import PermanentError, TiltyardError
from tiltyard_chassis.prompting.window import window_of
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.store.integrity import verifying_reader
from tiltyard_schemas.events.deploy import Allocated, Footprint
from tiltyard_schemas.events.quantize import Artifact
from tiltyard_schemas.events.stages import Role
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.spec import SubmissionSpec

_STEP_TOKENS = re.compile(r"--max[-_]num[-_]batched[-_]tokens[= ]([1-9]\d{0,8})(?!\S)")


class Sized(NamedTuple):
    need: Allocated
    """A deployment of the submission's own gets this."""
    shared: Allocated
    """An engine that is started to be shared gets this, which leaves room for others."""


async def first_allocation(
    context: Context, submission: Submission, role: Role, name: str, machine: Machine | None
) -> Sized:
    artifact = submission.artifact
    assert artifact
    config = await _config(context, submission.id, artifact.weights)
    sized = allocations_for(
        context.settings, submission.spec, artifact, config, name, role, machine
    )
    generation = submission.controls.redeploys if role == "serving" else 0
    return sized._replace(need=sized.need.model_copy(update={"generation": generation}))


def allocations_for(
    settings: Settings,
    spec: SubmissionSpec,
    artifact: Artifact,
    config: Mapping[str, Any],
    name: str,
    role: Role = "serving",
    machine: Machine | None = None,
) -> Sized:
    """Decides with no I/O. The `config` is that of the weights which the engine starts on."""
    weights, hardware = artifact.weights, hardware_of(settings, spec)
    stored = Shape.of(config, weights.num_parameters, weights.size_bytes)
    shape = stored._replace(weight_bytes=weights.loaded_bytes or weights.size_bytes)
    needed = EngineLimits(window_of(spec, weights))
    if artifact.base:
        needed = EngineLimits(needed.window, _supported_rank(artifact.lora_rank or 1), 1)

    wanted = needed
    if artifact.base or not (
        must_avoid_adapters(settings, hardware, artifact)
        or why_no_adapters(settings, hardware, weights.architecture, weights.profile)
    ):
        rank = max(needed.lora_rank, settings.max_lora_rank)
        wanted = EngineLimits(needed.window, rank, settings.max_loras)
    window = window_of(_with_window(spec, settings.shared_window_tokens), weights)
    cache_is_fixed = machine and machine.runs_vllm and not hardware.traits.gpu
    if not (cache_is_fixed and window * shape.cache_bytes_per_token > SHARED_KV_CACHE / 2):
        wanted = wanted._replace(window=window)

    def allocate(limits: EngineLimits) -> Allocated:
        sizing = size_engine(hardware, shape, spec, needed, limits)
        allocation = Allocated(
            deployment=name,
            role=role,
            hardware_class=hardware.name,
            gpu=hardware.traits.gpu,
            gpus=sizing.gpus,
            context_length=sizing.limits.window,
            price_per_gpu_hour=hardware.traits.price_per_gpu_hour,
            image=image_of(settings),
            max_lora_rank=sizing.limits.lora_rank,
            max_loras=sizing.limits.lora_slots,
            max_num_seqs=_within_one_step(sizing.max_num_seqs, settings),
            language_model_only=shape.has_towers,
        )
        footprint = machine and footprint_of(machine, allocation, spec, config, stored)
        return allocation.model_copy(update={"footprint": footprint})

    need = allocate(needed)
    if need.places > (size := Pool.of(need).size(settings)):
        raise PermanentError(
            f"It needs {need.places} GPUs; the {role} pool of {hardware.name} has {size:g}.",
            "Raise that class's budget.",
        )
    return Sized(need, allocate(wanted))


def _supported_rank(rank: int) -> int:
    """vLLM's `--max-lora-rank` is a power of two."""
    return max(8, 1 << (rank - 1).bit_length())


def _with_window(spec: SubmissionSpec, tokens: int) -> SubmissionSpec:
    params = spec.generation_params
    longest = max(params.max_input_tokens, tokens - params.max_output_tokens)
    wider = params.model_copy(update={"max_input_tokens": longest})
    return spec.model_copy(update={"generation_params": wider})


def _within_one_step(sequences: int | None, settings: Settings) -> int | None:
    """vLLM refuses more sequences than the tokens that the operator allows in one step."""
    stated = _STEP_TOKENS.findall(" ".join(settings.engine_args))
    return min(sequences, int(stated[-1])) if sequences and stated else sequences


async def held_footprint(
    context: Context, submission: Submission, held: Allocated, machine: Machine
) -> Footprint:
    """Estimates again, since the engine or the GPUs may have changed since it was allocated."""
    assert submission.artifact
    artifact = submission.artifact.weights
    try:
        config = await _config(context, submission.id, artifact)
    except TiltyardError:
        if held.footprint:
            return held.footprint
        config = {}
    shape = Shape.of(config, artifact.num_parameters, artifact.size_bytes)
    return footprint_of(machine, held, submission.spec, config, shape)


async def _config(context: Context, submission_id: str, artifact: Artifact) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        data = verifying_reader(context.store, submission_id, artifact)("config.json")
        return dict(json.loads(data or b"{}"))

    return await context.in_thread(read)


def image_of(settings: Settings) -> str | None:
    return None if settings.cluster == "local" else settings.engine_image
