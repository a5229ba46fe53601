"""This module reads a checkpoint's tensors for torch, straight from its source."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from tiltyard_quantizer.inspection.configs import Config
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.sources import ByteReader, Source
from tiltyard_quantizer.sources.runs import RunReader

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Weights:
    def __init__(self, source: Source, config: Config, tensors: list[Tensor]) -> None:
        self.source, self.config, self.tensors = source, config, tensors

    def read(self, tensor: Tensor) -> torch.Tensor:
        with self.source.open(tensor.file, tensor.start, tensor.stop) as reader:
            return _next_values(reader, tensor)

    @contextmanager
    def reading(self, tensors: Iterable[Tensor]) -> Iterator[Callable[[Tensor], torch.Tensor]]:
        """Yields a `read` for these tensors that takes fewer requests."""
        with RunReader(self.source, tensors) as runs:
            yield lambda tensor: _next_values(runs.at(tensor), tensor)

    def row_blocks(self, tensor: Tensor, rows: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields a matrix in blocks of rows, each with the number of its first row."""
        count, width = tensor.shape
        with self.source.open(tensor.file, tensor.start, tensor.stop) as reader:
            for first in range(0, count, rows):
                block = tensor._replace(shape=(min(rows, count - first), width))
                yield first, _next_values(reader, block)

    def input_rounding(self, name: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Returns what an engine does to this matrix's inputs, if it quantizes them."""
        return None


def _next_values(reader: ByteReader, tensor: Tensor) -> torch.Tensor:
    data = torch.empty(tensor.size, dtype=torch.uint8)
    reader.fill(data.numpy().data)
    return data.view(_DTYPES[tensor.dtype]).view(tensor.shape)
