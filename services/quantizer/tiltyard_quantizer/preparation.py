"""This module decides what to make of a spec's model, from headers and small files alone.

So a bad model fails within seconds, before anything is claimed or written.
"""

import threading
from functools import partial
from typing import NamedTuple

from tiltyard_chassis.capacity.hardware import hardware_of
from tiltyard_chassis.capacity.lora import why_no_adapters
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.prompting.model_files import check_model_files
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.store.model_origins import check_location
from tiltyard_quantizer.adapters import is_adapter
from tiltyard_quantizer.adapters.fitting import FittedAdapter, fit
from tiltyard_quantizer.adapters.merging import merged_checkpoint
from tiltyard_quantizer.inspection.checkpoint import (
    ADD_TOKENIZER,
    TOKENIZER,
    ModelCheckpoint,
    inspect,
)
from tiltyard_quantizer.inspection.configs import architecture
from tiltyard_quantizer.planning.fitting import plan_for
from tiltyard_quantizer.planning.plan import Plan
from tiltyard_quantizer.sources import Source
from tiltyard_quantizer.sources.locate import open_source
from tiltyard_schemas.spec import SubmissionSpec


class Preparation(NamedTuple):
    plan: Plan
    """An engine is started on this checkpoint."""
    adapter: FittedAdapter | None = None
    """The engine then loads this adapter."""
    why_merged: str | None = None


def prepare(settings: Settings, spec: SubmissionSpec, stop: threading.Event) -> Preparation:
    hardware, open_model = hardware_of(settings, spec), partial(open_allowed, settings, stop)

    def plan_of(checkpoint: ModelCheckpoint) -> Plan:
        plan = plan_for(checkpoint, spec, hardware)
        _check_small_files(checkpoint)
        return plan

    source = open_model(str(spec.model_repo), spec.revision)
    asked_by = "base_model" if spec.base_model else "merge_adapter" if spec.merge_adapter else None
    if not is_adapter(source, asked_by):
        return Preparation(plan_of(inspect(source)))
    fitted = fit(source, spec.base_model, open_model)
    why = "the spec sets merge_adapter" if spec.merge_adapter else None
    if not (why := why or fitted.why_not_loadable(settings.max_lora_rank)):
        base = plan_of(fitted.base)
        why = why_no_adapters(settings, hardware, architecture(fitted.base.config), base.profile)
        if not why:
            check_model_files(fitted.small_files.files.get)
            return Preparation(base, fitted)
    return Preparation(plan_of(merged_checkpoint(fitted)), why_merged=why)


def open_allowed(
    settings: Settings, stop: threading.Event, model: str, revision: str | None
) -> Source:
    """Opens a repo, or a folder that the operator allows, whoever has named it."""
    if not model.startswith("s3://"):
        return open_source(model, revision, stop, settings.local_roots)
    from tiltyard_quantizer.sources.s3 import S3Source

    check_location(settings, model, revision)
    return S3Source(model, settings)


def _check_small_files(checkpoint: ModelCheckpoint) -> None:
    if TOKENIZER not in checkpoint.auxiliary_files:
        raise BadInputError(
            f"{checkpoint.source.name} has no tokenizer.json, which is needed to count a prompt's "
            "tokens.",
            ADD_TOKENIZER,
        )
    check_model_files(checkpoint.auxiliary_files.get)
