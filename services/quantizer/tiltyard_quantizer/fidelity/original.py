"""This module opens the model that an artifact was made from, and runs it."""

import threading
from collections import Counter
from collections.abc import Callable

from xxhash import xxh3_64_hexdigest

from tiltyard_chassis.capacity.machine import memory
from tiltyard_chassis.errors import BadInputError, PermanentError, require_extra
from tiltyard_chassis.fidelity import UnmeasurableError
from tiltyard_chassis.fidelity.predictions import Predictions
from tiltyard_chassis.settings import Settings
from tiltyard_quantizer.adapters.base_model import is_folder
from tiltyard_quantizer.adapters.fitting import fit
from tiltyard_quantizer.adapters.merging import merged_checkpoint, unrounded
from tiltyard_quantizer.inspection.checkpoint import ModelCheckpoint, inspect
from tiltyard_quantizer.inspection.configs import architecture
from tiltyard_quantizer.inspection.names import LAYER
from tiltyard_quantizer.preparation import open_allowed
from tiltyard_quantizer.sources import Source
from tiltyard_schemas.events.quantize import Artifact
from tiltyard_schemas.record import byte_size
from tiltyard_schemas.repos import split_repo
from tiltyard_schemas.spec import SubmissionSpec

_LIBRARY_BYTES = 2**29


def original_of(source: Source) -> str:
    """Returns an artifact's `original`. An adapter's source is the one that merges it."""
    return xxh3_64_hexdigest(source.version.encode())


def open_original(
    settings: Settings, spec: SubmissionSpec, whole: Artifact, part: Artifact, stop: threading.Event
) -> ModelCheckpoint:
    """Opens the source of an artifact or its base, at the commit that was quantized."""

    def open_at(model: str, commit: str | None) -> Source:
        return open_allowed(settings, stop, model, None if is_folder(model) else commit)

    source = open_at(str(spec.model_repo), whole.revision)
    if whole.base or whole.merged_into:
        commit = whole.base.revision if whole.base else split_repo(str(whole.merged_into))[1]
        fitted = fit(source, spec.base_model, lambda base, _: open_at(base, commit))
        checkpoint = fitted.base if part is whole.base else merged_checkpoint(fitted)
    else:
        checkpoint = inspect(source)
    if part.original not in (None, original_of(checkpoint.source)):
        raise PermanentError(
            f"The files of {checkpoint.source.name} have changed since it was quantized.",
            "Submit it again, and leave them as they are until it is measured.",
        )
    return checkpoint


def check_can_run(checkpoint: ModelCheckpoint | None = None) -> None:
    try:
        require_extra("engine", "Measuring fidelity", "torch", "transformers")
    except BadInputError as error:
        raise UnmeasurableError(error.cause, error.remedy) from None
    if checkpoint and checkpoint.quantization:
        raise UnmeasurableError(
            f"{checkpoint.source.name} is already quantized, so it is no original to compare with.",
            "Use the bf16, fp16 or fp32 model.",
        )
    if checkpoint and architecture(checkpoint.config).endswith(("Classification", "RewardModel")):
        raise UnmeasurableError(
            f"{checkpoint.source.name} is a classifier.", "Only chat models are measured."
        )


def run_original(
    checkpoint: ModelCheckpoint,
    sequences: list[list[int]],
    device: str,
    progress: Callable[[int, int], None],
    warn: Callable[[str], None],
) -> Predictions:
    """Blocks for one pass over the weights. This is where torch is first imported."""
    check_can_run(checkpoint)
    tokens = len(sequences) * max(map(len, sequences))

    def before_falling_back(warning: str) -> None:
        warn(warning)
        _check_memory(checkpoint, tokens)

    if device == "cpu":
        _check_memory(checkpoint, tokens)
    from tiltyard_quantizer.fidelity.forward import predict
    from tiltyard_quantizer.fidelity.weights import Weights

    checkpoint = unrounded(checkpoint)
    weights = Weights(checkpoint.source, checkpoint.config, checkpoint.tensors)
    return predict(weights, sequences, device, progress, warn=before_falling_back)


def _check_memory(checkpoint: ModelCheckpoint, tokens: int) -> None:
    """The kernel would kill the quantizer, and with it a model that it is quantizing."""
    layers, widest = Counter[str](), 0
    for tensor in checkpoint.tensors:
        if layer := LAYER.search(tensor.name):
            layers[tensor.name[: layer.end()]] += tensor.elements
            widest = max((widest, *tensor.shape[-2:]))
    needed = 5 * max(layers.values(), default=0) + 16 * tokens * widest + _LIBRARY_BYTES
    if needed > (free := memory().available):
        raise UnmeasurableError(
            f"Running one layer of {checkpoint.source.name} needs about {byte_size(needed)} of "
            f"memory, and {byte_size(free)} is free.",
            "Give the quantizer more memory or a GPU, or use fewer tokens.",
        )
