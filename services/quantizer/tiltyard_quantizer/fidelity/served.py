"""This module reads an artifact's weights as an engine serves them."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from tiltyard_engine.models.loading import read_weights
from tiltyard_quantizer.fidelity.weights import Weights
from tiltyard_quantizer.inspection.checkpoint import CONFIG
from tiltyard_quantizer.inspection.configs import text_config
from tiltyard_quantizer.inspection.headers import Tensor, read_header
from tiltyard_quantizer.planning.layouts import CONV1D_TYPES
from tiltyard_quantizer.planning.plan import Plan
from tiltyard_quantizer.sources.folder import FolderSource


class ServedWeights(Weights):
    """With `activations`, the inputs of 8-bit matrices are quantized too, as vLLM does."""

    def __init__(self, plan: Plan, folder: Path, *, activations: bool) -> None:
        source, config = FolderSource(folder), plan.checkpoint.config
        super().__init__(source, config, [step.tensor for step in plan.steps])
        self._written = {
            t.name: t for shard in plan.shards for t in read_header(source, shard.file)
        }
        self._quantized = {step.tensor.name for step in plan.steps if step.quantizes}
        self._values = read_weights(folder, json.loads((folder / CONFIG).read_bytes()))
        self._conv1d = text_config(config).get("model_type") in CONV1D_TYPES
        scheme = plan.selection.scheme
        self._rounding = _ROUNDINGS.get(scheme.weight_type) if scheme and activations else None

    def read(self, tensor: Tensor) -> torch.Tensor:
        if tensor.name not in self._quantized:
            return super().read(self._written[tensor.name])
        values = torch.from_numpy(self._values[tensor.name])
        return values.T if self._conv1d else values

    @contextmanager
    def reading(self, tensors: Iterable[Tensor]) -> Iterator[Callable[[Tensor], torch.Tensor]]:
        yield self.read

    def row_blocks(self, tensor: Tensor, rows: int) -> Iterator[tuple[int, torch.Tensor]]:
        return super().row_blocks(self._written[tensor.name]._replace(shape=tensor.shape), rows)

    def input_rounding(self, name: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        return self._rounding if name in self._quantized else None


def _scales(inputs: torch.Tensor, largest: float) -> torch.Tensor:
    return inputs.abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest


def _as_int8(inputs: torch.Tensor) -> torch.Tensor:
    scales = _scales(inputs, 127)
    return (inputs / scales).round_().mul_(scales)


def _as_fp8(inputs: torch.Tensor) -> torch.Tensor:
    scales = _scales(inputs, 448)
    return (inputs / scales).clamp_(-448, 448).to(torch.float8_e4m3fn).float().mul_(scales)


_ROUNDINGS = {"int8": _as_int8, "fp8": _as_fp8}
