"""This module presents a base and its adapter as one checkpoint, which is merged as it is read.

A reader holds one module's factors and one block of rows, so memory does not grow with the model.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from copy import copy
from functools import cache
from math import prod

import numpy as np
from threadpoolctl import ThreadpoolController

from tiltyard_chassis.errors import BadInputError
from tiltyard_quantizer.adapters.arrays import (
    Blocks,
    Floats,
    encode,
    read_arrays,
    read_rows,
    reading,
)
from tiltyard_quantizer.adapters.base_model import label_of
from tiltyard_quantizer.adapters.changes import Change
from tiltyard_quantizer.adapters.fitting import FittedAdapter
from tiltyard_quantizer.inspection.checkpoint import ModelCheckpoint
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.inspection.structure import faults
from tiltyard_quantizer.sources import ByteReader

# Increase this when a change alters the merged values, so that old artifacts are not reused.
MERGE_VERSION = 1
_BLOCK_VALUES = 2**18


def merged_checkpoint(fitted: FittedAdapter) -> ModelCheckpoint:
    base, (config, kept, changes) = fitted.base, fitted.model
    _use_one_blas_thread()
    source = MergedSource(fitted)
    merged = {t.name: t for t in kept} | {
        name: Tensor(name, change.base.dtype, change.shape, _file_of(name))
        for name, change in changes.items()
    }
    ordered = [merged.pop(t.name) for t in base.tensors if t.name in merged] + [*merged.values()]
    for cause, _ in faults(config, ordered, quantized=False):
        remedy = "Check that base_model is the model that the adapter was trained on."
        raise BadInputError(f"Merged into {base.source.name}, {source.name} {cause}", remedy)
    return ModelCheckpoint(
        source,
        config,
        ordered,
        fitted.small_files.files,
        warnings=(*base.warnings, *fitted.warnings),
        merged_into=label_of(base.source),
    )


def unrounded(checkpoint: ModelCheckpoint) -> ModelCheckpoint:
    """Returns a merged checkpoint with its changed tensors in float32, and any other as it is."""
    if not isinstance(checkpoint.source, MergedSource):
        return checkpoint
    source = copy(checkpoint.source)
    source.dtype = "F32"
    tensors = [
        t._replace(dtype="F32") if t.file == _file_of(t.name) else t for t in checkpoint.tensors
    ]
    return checkpoint._replace(source=source, tensors=tensors)


@cache
def _use_one_blas_thread() -> None:
    """The shards' threads already use every core, and would queue for numpy's own pool."""
    ThreadpoolController().select(prefix="libscipy_openblas").limit(limits=1)


def _file_of(name: str) -> str:
    return f"/merged/{name}"


class MergedSource:
    """This source has the base's files, and one more for each tensor that the adapter changes."""

    dtype: str | None = None
    """If this is set, changed tensors have it, and not their base's."""

    def __init__(self, fitted: FittedAdapter) -> None:
        self._adapter, self._base = fitted.adapter.source, fitted.base.source
        self._changes = {_file_of(name): change for name, change in fitted.model.changes.items()}
        self.name, self.revision = self._adapter.name, self._adapter.revision
        self.version = repr((MERGE_VERSION, self._base.version, self._adapter.version))
        self.files: Collection[str] = self._base.files
        self.remote = self._base.remote or self._adapter.remote

    def peek(self, file: str, limit: int) -> tuple[bytes, int]:
        return self._base.peek(file, limit)

    def open(self, file: str, start: int, stop: int) -> AbstractContextManager[ByteReader]:
        if change := self._changes.get(file):
            return reading(self._merged(change), skip=start)
        return self._base.open(file, start, stop)

    def _merged(self, change: Change) -> Blocks:
        lora, bias, tokens = change.lora, change.bias, change.tokens
        small = [*((lora.a, lora.b, lora.magnitude) if lora else ())]
        small += [each[0] for each in (bias, tokens) if each]
        arrays = dict(read_arrays(self._adapter, [tensor for tensor in small if tensor]))
        magnitude = arrays[lora.magnitude] if lora and lora.magnitude else None
        factors = None
        if lora and lora.transposed and magnitude is not None:
            # An output's weights are a column here, so their norms take a pass of their own.
            squares = sum(np.square(b).sum(0, np.float64) for _, b in self._sums(change, arrays))
            factors = _ratio(magnitude, np.sqrt(squares).astype(np.float32))
        what = f"Merged with {self.name}, {change.base.name}"
        for rows, block in self._sums(change, arrays):
            if factors is not None:
                block *= factors
            elif magnitude is not None:
                block *= _ratio(magnitude[rows], np.linalg.norm(block, axis=1))[:, None]
            if bias:
                block += arrays[bias[0]][rows] * np.float32(bias[1])
            if tokens:
                indices = np.array(tokens[1]) - rows.start
                inside = (indices >= 0) & (indices < len(block))
                block[indices[inside]] = arrays[tokens[0]][inside]
            yield encode(block, self.dtype or change.base.dtype, what)

    def _sums(self, change: Change, arrays: dict[Tensor, Floats]) -> Iterator[tuple[slice, Floats]]:
        """Yields blocks of rows with the low-rank product added, and their positions."""
        lora = change.lora
        for rows, block in self._rows(change):
            if lora:
                a, b = arrays[lora.a], arrays[lora.b]
                left, right = (a.T, b.T) if lora.transposed else (b, a)
                block += (left[rows] * np.float32(lora.scale)) @ right
            yield rows, block

    def _rows(self, change: Change) -> Iterator[tuple[slice, Floats]]:
        tensor = change.saved or change.base
        (count, *width), source = tensor.shape, self._adapter if change.saved else self._base
        step = max(_BLOCK_VALUES // prod(width), 1)
        with source.open(tensor.file, tensor.start, tensor.stop) as reader:
            for first in range(0, count, step):
                last = min(first + step, count)
                yield slice(first, last), read_rows(reader, tensor.dtype, (last - first, *width))
        if added := change.shape[0] - count:
            yield slice(count, count + added), np.zeros((added, *width), np.float32)


def _ratio(magnitude: Floats, norms: Floats) -> Floats:
    """An output whose weights are all zero has no direction, and stays zero."""
    return np.divide(magnitude, np.where(norms == 0, 1, norms), dtype=np.float32)
