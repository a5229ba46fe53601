"""This module finds and inspects the model that an adapter was trained on."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath

from tiltyard_chassis.errors import BadInputError
from tiltyard_quantizer.adapters import is_adapter
from tiltyard_quantizer.adapters.reading import Adapter
from tiltyard_quantizer.inspection.checkpoint import ADAPTER_CONFIG, ModelCheckpoint, inspect
from tiltyard_quantizer.sources import Source
from tiltyard_schemas.repos import split_repo

OpenModel = Callable[[str, str | None], Source]
"""This opens a repo or folder at a revision, and refuses one that the caller may not read."""

NAME_BASE = (
    "Set base_model in the spec (--base-model for `tiltyard quantize`) to the unquantized model "
    "that the adapter was trained on."
)
_IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/")


def inspect_base(adapter: Adapter, given: str | None, open_model: OpenModel) -> ModelCheckpoint:
    """Inspects the `given` base, or else the one that the adapter's config names."""
    named = given or adapter.config.base_model_name_or_path.strip()
    if not named:
        raise BadInputError(f"The {ADAPTER_CONFIG} of {adapter.name} names no base.", NAME_BASE)
    repo, revision = split_repo(named)
    # As in transformers, a revision means nothing for a folder.
    if not (given or revision or is_folder(repo)):
        revision = adapter.config.revision or None
    try:
        if not f"{named}{revision}".isprintable():
            raise BadInputError("Its name holds a control character.", "")
        source = open_model(repo, revision)
        if is_adapter(source):
            raise BadInputError(f"{source.name} is itself an adapter.", "Merge that one first.")
        base = inspect(source)
        if base.quantization:
            raise BadInputError(f"{source.name} is already quantized ({base.quantization}).", "")
    except BadInputError as error:
        raise _unusable(adapter, named, given, error) from None
    return base


def is_folder(model: str) -> bool:
    return model.startswith("s3://") or PurePosixPath(model).is_absolute()


def label_of(source: Source) -> str:
    """Returns a model as `name@commit`, or as its folder."""
    return source.name if is_folder(source.name) else f"{source.name}@{source.revision}"


def _unusable(
    adapter: Adapter, named: str, given: str | None, error: BadInputError
) -> BadInputError:
    # An address may hold a token, so only a plain name or path is quoted.
    shown = f" ({named})" if re.fullmatch(r"[\w ./\\~-]{1,300}", named) else ""
    origin = "base_model" if given else ADAPTER_CONFIG
    cause = f"The base of {adapter.name}, from its {origin}{shown}, cannot be used. {error.cause}"
    cached = _IN_HUB_CACHE.search(named)
    hint = f" That path is a cached copy of {cached[1]}/{cached[2]}." if cached else ""
    other = f" If it is that model already: {error.remedy}" if error.remedy else ""
    return BadInputError(cause, f"{NAME_BASE}{hint}{other}")
