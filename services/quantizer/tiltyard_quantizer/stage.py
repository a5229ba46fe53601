"""The quantize stage holds the models that a spec names, validates its model, and quantizes it."""

from dataclasses import replace
from functools import partial
from statistics import fmean
from time import perf_counter

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.runtime.job import Job
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.state.named_models import NamedModels, named_models
from tiltyard_quantizer.adapters.base_model import label_of
from tiltyard_quantizer.adapters.fitting import FittedAdapter
from tiltyard_quantizer.adapters.merging import MergedSource
from tiltyard_quantizer.adapters.normalizing import adapter_plan, base_files
from tiltyard_quantizer.backends.devices import choose_device
from tiltyard_quantizer.calibration.text import calibration_for
from tiltyard_quantizer.fidelity.original import original_of
from tiltyard_quantizer.manifest import Manifest, fingerprint_of, summary
from tiltyard_quantizer.planning.plan import Plan
from tiltyard_quantizer.preparation import prepare
from tiltyard_quantizer.sharing import obtain
from tiltyard_quantizer.writing.artifact import RunOptions, quantize
from tiltyard_schemas.events.control import ProtectionRequested
from tiltyard_schemas.events.quantize import AdapterQuantized, Artifact, Quantized, ShardWritten


async def quantize_submission(job: Job) -> Quantized:
    named = await _hold_named_models(job)
    artifact = await _make_artifact(job) if job.submission.spec.model_repo else None
    outcome = AdapterQuantized if artifact and artifact.base else Quantized
    return outcome(artifact=artifact, **named._asdict())


async def _hold_named_models(job: Job) -> NamedModels:
    """Holds each model that the job's submission names, and reads the hold back."""
    context, holder = job.context, job.submission.id
    named = named_models(context.view.state, context.settings, job.submission.spec)
    for target in filter(None, (named.reward_model, named.guard_model, *named.members)):
        hold = ProtectionRequested(holder=holder)
        answer = await context.request(target, hold, id=f"{holder}/hold")
        if answer.void:
            raise BadInputError(f"It cannot hold {target}. {answer.void}", "Name another model.")
    return named


async def _make_artifact(job: Job) -> Artifact:
    settings = job.context.settings
    run = RunOptions(
        threads=settings.quantize_threads,
        durable=True,
        stop=job.stop,
        on_progress=lambda done, total: job.progress("Quantizing", done, total),
        on_shard=lambda file: job.checkpoint_from_thread(ShardWritten(file=file)),
        on_warning=lambda warning: job.log(warning, "warning"),
    )
    plan, adapter, why_merged = await job.in_thread(
        partial(prepare, settings, job.submission.spec, job.stop)
    )
    if why_merged:
        job.log(f"The adapter is merged into its base, because {why_merged}.")
    checkpoint = await _obtain_checkpoint(job, plan, run)
    return await _obtain_adapter(job, adapter, checkpoint, run) if adapter else checkpoint


async def _obtain_checkpoint(job: Job, plan: Plan, run: RunOptions) -> Artifact:
    context = job.context
    run = await job.in_thread(partial(_completed, run, context.settings, plan))
    fingerprint = fingerprint_of(plan, run.calibration)
    artifacts = (each.artifact.weights for each in context.view.state.live() if each.artifact)
    identical = {a.folder: a for a in artifacts if a.fingerprint == fingerprint}
    run = replace(run, identical_artifacts=list(identical))
    write = partial(quantize, plan, context.store, options=run)
    folder, manifest = await obtain(job, fingerprint, plan.checkpoint.source.name, write)
    for warning in manifest["warnings"]:
        job.log(warning, "warning")
    shared = manifest["reused_from"] == folder
    for line in [f"It shares the artifact {folder}."] if shared else summary(manifest):
        job.log(line)
    return _artifact(folder, manifest, original_of(plan.checkpoint.source))


def _completed(run: RunOptions, settings: Settings, plan: Plan) -> RunOptions:
    calibration = calibration_for(
        plan.profile, settings.calibration_file, settings.calibration_tokens
    )
    device = choose_device(settings.quantize_device, run.on_warning)
    return replace(run, device=device, calibration=calibration)


async def _obtain_adapter(
    job: Job, fitted: FittedAdapter, base: Artifact, run: RunOptions
) -> Artifact:
    plan = await job.in_thread(partial(adapter_plan, fitted, str(base.fingerprint)))
    write = partial(quantize, plan, job.context.store, options=replace(run, began=perf_counter()))
    fingerprint = fingerprint_of(plan, None)
    folder, manifest = await obtain(job, fingerprint, fitted.adapter.name, write, is_adapter=True)
    for warning in fitted.warnings:
        job.log(warning, "warning")
    job.log(
        f"The adapter takes {manifest['size_bytes'] / 1e6:,.1f} MB at rank {fitted.rank}. It will "
        f"be loaded into an engine of {label_of(fitted.base.source)}."
    )
    own = {
        "folder": folder,
        "revision": manifest["revision"],
        "fingerprint": fingerprint,
        "original": original_of(MergedSource(fitted)),
        "size_bytes": manifest["size_bytes"],
        "source_bytes": None,
        "warnings": (*base.warnings, *fitted.warnings),
        "base": base,
        "base_files": base_files(fitted),
        "lora_rank": fitted.rank,
        "lora_parameters": fitted.parameters,
    }
    return base.model_copy(update=own)


def _artifact(folder: str, manifest: Manifest, original: str) -> Artifact:
    errors = manifest["relative_errors"].values()
    return Artifact.model_validate(
        {
            **{name: value for name, value in manifest.items() if name in Artifact.model_fields},
            "folder": folder,
            "original": original,
            "mean_relative_error": fmean(errors) if errors else None,
            "max_relative_error": max(errors, default=None),
        }
    )
