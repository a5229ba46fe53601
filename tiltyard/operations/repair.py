"""A repair makes a live submission's artifact again. Its id, rating and aliases are untouched."""

import threading
from functools import partial
from typing import NamedTuple

from tiltyard_chassis.errors import BadInputError, PermanentError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.settings.small import SMALL
from tiltyard_chassis.store.integrity import MANIFEST, DamagedArtifactError, verify
from tiltyard_quantizer.adapters.fitting import fit
from tiltyard_quantizer.adapters.merging import merged_checkpoint
from tiltyard_quantizer.adapters.normalizing import adapter_plan
from tiltyard_quantizer.backends.devices import choose_device
from tiltyard_quantizer.calibration.text import calibration_for
from tiltyard_quantizer.inspection.checkpoint import inspect
from tiltyard_quantizer.manifest import (
    Manifest,
    fingerprint_of,
    rounding_version,
    stored_rounding_version,
)
from tiltyard_quantizer.planning.fitting import with_smaller_groups
from tiltyard_quantizer.planning.plan import Plan, make_plan
from tiltyard_quantizer.sources import Source
from tiltyard_quantizer.sources.locate import open_source
from tiltyard_quantizer.writing.artifact import RunOptions, quantize
from tiltyard_quantizer.writing.restoring import (
    restore,
    source_changed_error,
    with_earlier_roundings,
)
from tiltyard_schemas import RedeployRequested, SubmissionSpec
from tiltyard_schemas.events.quantize import Artifact
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.repos import split_repo


class Repaired(NamedTuple):
    submission_id: str
    files: list[str]
    """These files were replaced. There are none if the artifact was intact."""


async def repair(context: Context, submission: Submission) -> Repaired:
    """Restores the artifact, and redeploys its engine, which may have loaded damaged weights."""
    artifact, store = submission.artifact, context.store
    if artifact is None or submission.ended:
        raise BadInputError(
            f"{submission.id} has no artifact to repair.", f"See `tiltyard status {submission.id}`."
        )
    files: list[str] = []
    redeploy = False
    for part in artifact.parts:
        try:
            await context.in_thread(partial(verify, store, submission.id, part.folder))
        except DamagedArtifactError:
            live = (each.artifact for each in context.view.state.live())
            others = (other for each in live if each for other in each.parts)
            identical = {a.folder for a in others if a.fingerprint == part.fingerprint}
            write = partial(_write, context, submission.spec, artifact, part)
            copies = sorted(identical - {part.folder})
            restored, _ = await context.in_thread(
                partial(restore, store, part.folder, str(part.fingerprint), copies, write)
            )
            files += restored or [MANIFEST]
            # An adapter is verified before it is loaded, so it gives no cause to restart an engine.
            redeploy |= bool(restored) and part.base is None
    if redeploy and submission.wanted_roles:
        await context.request(submission.id, RedeployRequested(reason="Its artifact was repaired."))
    return Repaired(submission.id, files)


def _write(
    context: Context, spec: SubmissionSpec, artifact: Artifact, part: Artifact, folder: str
) -> Manifest:
    plan, options = _prepare(context, spec, artifact, part)
    return quantize(plan, context.store, folder, options)


def _prepare(
    context: Context, spec: SubmissionSpec, artifact: Artifact, part: Artifact
) -> tuple[Plan, RunOptions]:
    settings = context.settings
    plan = _plan(settings, spec, artifact, part)
    # `tiltyard up` gives its services the small preset, which this command may not have.
    calibrations = [
        calibration_for(plan.profile, settings.calibration_file, tokens)
        for tokens in (settings.calibration_tokens, SMALL["calibration_tokens"])
    ]
    same = (
        (each, calibration)
        for sized in with_smaller_groups(plan)
        for each in with_earlier_roundings(sized)
        for calibration in calibrations
        if fingerprint_of(each, calibration) == part.fingerprint
    )
    # No fingerprint matches if the source's files were touched.
    version = stored_rounding_version(context.store, part.folder)
    alike = [each for each in with_earlier_roundings(plan) if rounding_version(each) == version]
    if version and calibrations[0] and not alike:
        raise PermanentError(
            f"Another release calibrated {part.folder}, and this one would give other weights.",
            "Restore the artifact from a backup, or submit the model again under a new id.",
        )
    plan, calibration = next(same, ((alike or [plan])[0], calibrations[0]))
    return plan, RunOptions(
        device=choose_device(settings.quantize_device),
        threads=settings.quantize_threads,
        durable=True,
        calibration=calibration,
    )


def _plan(settings: Settings, spec: SubmissionSpec, artifact: Artifact, part: Artifact) -> Plan:
    """Plans one part of the artifact. A branch may have moved on, so its own commits are read."""
    source = _source(settings, str(spec.model_repo), artifact.revision)
    profile = spec.profile or artifact.profile
    if not (artifact.base or artifact.merged_into):
        return make_plan(inspect(source), profile)
    commit = artifact.base.revision if artifact.base else split_repo(str(artifact.merged_into))[1]
    fitted = fit(source, spec.base_model, lambda base, _: _source(settings, base, commit))
    if artifact.base is None:
        return make_plan(merged_checkpoint(fitted), profile)
    if part is artifact.base:
        return make_plan(fitted.base, profile)
    if fitted.why_not_loadable(artifact.lora_rank or 0):
        raise source_changed_error(source.name)
    return adapter_plan(fitted, str(artifact.base.fingerprint))


def _source(settings: Settings, repo: str, commit: str | None) -> Source:
    if repo.startswith("s3://"):
        from tiltyard_quantizer.sources.s3 import S3Source

        return S3Source(repo, settings)
    revision = None if repo.startswith("/") else commit
    return open_source(repo, revision, threading.Event(), settings.local_roots or None)
