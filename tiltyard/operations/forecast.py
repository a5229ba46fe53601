"""A forecast says what submitting a spec would do. The services' own functions decide it."""

import asyncio
import json
import threading
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from tiltyard.operations.doctor import has_run
from tiltyard.operations.hardware_checks import class_finding
from tiltyard.running_roots import roots_of
from tiltyard_chassis.capacity.deployments import held_deployments
from tiltyard_chassis.capacity.hardware import hardware_of
from tiltyard_chassis.capacity.lora import must_avoid_adapters
from tiltyard_chassis.capacity.machine import Machine
from tiltyard_chassis.capacity.placement import fitting_engine, is_dedicated, new_engine
from tiltyard_chassis.capacity.pools import Pool, in_use
from tiltyard_chassis.capacity.resource_names import (
    artifact_folder,
    deployment_name,
    shared_folders,
)
from tiltyard_chassis.capacity.sizing import EngineLimits, fit_on
from tiltyard_chassis.cluster import Deployment
from tiltyard_chassis.cluster.kserve_manifest import render
from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.prompting.window import shortened_limits
from tiltyard_chassis.runtime.wiring import cluster_of, open_context, store_of
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.settings.endpoints import endpoint_named
from tiltyard_chassis.settings.small import SMALL
from tiltyard_chassis.state.named_models import named_models
from tiltyard_deployer.planning.allocations import allocations_for
from tiltyard_quantizer.adapters.normalizing import adapter_plan
from tiltyard_quantizer.calibration.text import calibration_for
from tiltyard_quantizer.inspection.checkpoint import CONFIG
from tiltyard_quantizer.manifest import fingerprint_of
from tiltyard_quantizer.planning.fitting import planned_artifact, shape_of
from tiltyard_quantizer.planning.plan import Plan
from tiltyard_quantizer.preparation import Preparation, prepare
from tiltyard_schemas import Allocated, SubmissionSpec
from tiltyard_schemas.events.quantize import Artifact
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.record import model_size

SUBMISSION = "new-submission"
"""This stands for the id that the submission has not got yet."""
STATE_SECONDS = 120


class EngineForecast(BaseModel):
    placement: Literal["joins", "new", "dedicated", "unknown"]
    why_unknown: str | None = None
    shared_with: list[str] = []
    allocation: Allocated
    concurrent_requests: float | None
    """So many of the spec's longest requests fit one replica's GPUs."""
    cost_per_hour: float | None
    """This is the submission's share of the engine's price."""
    inference_service: dict[str, Any]


class Forecast(BaseModel):
    model: str
    cluster: str
    artifact: Artifact | None = None
    group_size: int | None = None
    stored: list[str] = []
    """These folders of the artifact are in the store already."""
    engine: EngineForecast | None = None
    warnings: list[str] = []


async def forecast(settings: Settings, spec: SubmissionSpec) -> Forecast:
    """Raises what admission, the quantizer or the deployer would refuse the spec with."""
    hardware_of(settings, spec)
    state, why_unknown = await _read_state(settings)
    members = named_models(state, settings, spec).members if state else spec.members
    warnings = []
    if "url" in settings.model_fields_set and not state:
        warnings.append("This follows this machine's settings, and not those of the gateway.")
    if not spec.model_repo:
        if spec.endpoint:
            asked = endpoint_named(settings.endpoints, spec.endpoint).model
            model = f"{asked} at the endpoint {spec.endpoint}, which bills by its own prices"
        else:
            model = f"a blend of {', '.join(members)}"
            warnings += [] if state else [f"Its members were not checked: {why_unknown}."]
        return Forecast(model=model, cluster=settings.cluster, warnings=warnings)

    roots = roots_of(settings)
    rooted = settings.model_copy(update={"local_roots": (Path("/"),) if roots is None else roots})
    made = await asyncio.to_thread(prepare, rooted, spec, threading.Event())
    if spec.model_repo.startswith("/") and roots is None:
        warnings.append("A folder can be submitted only from under the services' local_roots.")
    local = settings.cluster == "local"
    machine = await cluster_of(settings, store_of(settings)).machine() if local else None
    artifact = _artifact(settings, spec, state, made)
    engine = _engine(settings, spec, state, artifact, made.plan, machine)
    if engine.placement == "unknown":
        engine.why_unknown = why_unknown
    if shortened := shortened_limits(spec, artifact.weights):
        warnings.append(shortened)
    if made.why_merged:
        warnings.append(f"The adapter would be merged into its base, because {made.why_merged}.")
    scheme, claimed = made.plan.selection.scheme, state.claims.artifacts if state else {}
    return Forecast(
        model=f"{spec.model_repo}: {artifact.architecture}, {model_size(artifact.num_parameters)}",
        cluster=settings.cluster,
        artifact=artifact,
        group_size=scheme.group_size or None if scheme else None,
        stored=[part.folder for part in artifact.parts if part.folder in claimed],
        engine=engine,
        warnings=[*artifact.warnings, *warnings, *_about_gpus(settings, spec, state, engine)],
    )


async def _read_state(settings: Settings) -> tuple[State | None, str | None]:
    """Returns the installation's state, or else why there is none."""
    if not settings.on_kafka and not settings.log_path.exists():
        return None, f"no installation has run in {settings.home}"
    try:
        async with asyncio.timeout(STATE_SECONDS):
            if not await has_run(settings):
                return None, "no service has run on this bus"
            async with open_context("command", settings) as context:
                return context.view.state, None
    except TiltyardError as error:
        return None, f"the bus cannot be read ({error.cause.rstrip('.')})"
    except TimeoutError:
        return None, f"the bus was not read within {STATE_SECONDS} s"


def _installation(state: State | None) -> str:
    return str(state.control.installation) if state else "installation"


def _artifact(
    settings: Settings, spec: SubmissionSpec, state: State | None, made: Preparation
) -> Artifact:
    plan, dedicated = made.plan, is_dedicated(settings, spec)
    claims = state.claims.artifacts.values() if state and not dedicated else ()
    folders = {each.key: each.id for each in claims if not each.released}

    def folder_of(fingerprint: str, source: str) -> str:
        new = shared_folders(_installation(state), source, fingerprint)
        free = (name for name in new if not (state and state.claims.is_taken(name)))
        return folders.get(fingerprint) or next(free)

    # `tiltyard up` gives its services the small preset, which this command may not have.
    fingerprints = [
        fingerprint_of(plan, calibration_for(plan.profile, settings.calibration_file, tokens))
        for tokens in dict.fromkeys((settings.calibration_tokens, SMALL["calibration_tokens"]))
    ]
    fingerprint = next((each for each in fingerprints if each in folders), fingerprints[0])
    own = artifact_folder(_installation(state), SUBMISSION)
    weights = planned_artifact(
        plan, own if dedicated else folder_of(fingerprint, plan.checkpoint.source.name)
    )
    if (fitted := made.adapter) is None:
        return weights
    adapter = adapter_plan(fitted, fingerprint)
    return weights.model_copy(
        update={
            "folder": folder_of(fingerprint_of(adapter, None), fitted.adapter.name),
            "size_bytes": adapter.size,
            "source_bytes": None,
            "warnings": (*weights.warnings, *fitted.warnings),
            "base": weights,
            "lora_rank": fitted.rank,
        }
    )


def _engine(
    settings: Settings,
    spec: SubmissionSpec,
    state: State | None,
    artifact: Artifact,
    plan: Plan,
    machine: Machine | None,
) -> EngineForecast:
    installation, weights = _installation(state), artifact.weights
    name = deployment_name(installation, SUBMISSION, "serving")
    config = json.loads(plan.small_files[CONFIG])
    sized = allocations_for(settings, spec, artifact, config, name, machine=machine)
    placement: Literal["joins", "new", "dedicated", "unknown"]
    hardware, others = hardware_of(settings, spec), []
    avoids = must_avoid_adapters(settings, hardware, artifact)
    if is_dedicated(settings, spec):
        placement, allocation = "dedicated", sized.need
    elif state is None:
        placement, allocation = "unknown", sized.shared
    elif engine := fitting_engine(state, weights.folder, sized.need, avoids_adapters=avoids):
        placement, allocation = "joins", engine.allocation
        others = [each.id for each in state.placed_on(engine)]
    else:
        placement, allocation = "new", new_engine(state, weights.folder, sized.shared)

    limits = EngineLimits(allocation.context_length, allocation.max_lora_rank, allocation.max_loras)
    gpus = allocation.gpus
    fit = fit_on(hardware, shape_of(plan), spec, gpus, limits) if gpus else None
    price = allocation.price_per_replica_hour
    owner = SUBMISSION if placement == "dedicated" else None
    return EngineForecast(
        placement=placement,
        shared_with=others,
        allocation=allocation,
        concurrent_requests=fit.requests if fit else None,
        cost_per_hour=price and price * allocation.min_replicas / (len(others) + 1),
        inference_service=_manifest(settings, Deployment(installation, owner, weights, allocation)),
    )


def _manifest(settings: Settings, deployment: Deployment) -> dict[str, Any]:
    """Renders the InferenceService, with placeholders for what a local installation lacks."""
    if settings.cluster == "local":
        on_s3 = str(settings.store).startswith("s3://")
        placeholders = {
            "store": settings.store if on_s3 else "s3://BUCKET/FOLDER",
            "kserve_sidecar_image": settings.kserve_sidecar_image or "TILTYARD-IMAGE",
        }
        settings = settings.model_copy(update=placeholders)
    manifest = render(settings, deployment, settings.kserve_namespace or "default")
    return dict.fromkeys(("apiVersion", "kind")) | manifest


def _about_gpus(
    settings: Settings, spec: SubmissionSpec, state: State | None, engine: EngineForecast
) -> list[str]:
    hardware, allocation, found = hardware_of(settings, spec), engine.allocation, []
    if hardware.traits.gpu and hardware.capability is None:
        finding = class_finding(hardware)
        found.append(f"{finding.detail} {finding.remedy}")
    pool = Pool.of(allocation)
    used = in_use(held_deployments(state))[pool] if state else 0
    if engine.placement != "joins" and used + allocation.places > (size := pool.size(settings)):
        found.append(f"It would wait: {used} of the {size:g} in the serving pool are in use.")
    profiling = pool._replace(role="profiler").size(settings)
    if allocation.gpus > profiling and "profile" not in spec.skip:
        found.append(f"It could not be profiled: that pool has only {profiling:g} GPUs.")
    return found
