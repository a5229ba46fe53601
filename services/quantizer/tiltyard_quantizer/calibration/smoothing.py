"""Smoothing (SmoothQuant: Xiao et al., 2023) moves the range of outlying inputs into the weights.

With 8-bit activations, a token's largest channel sets the step of all its others. How much of it to
move is chosen for each input, by the rounding noise that each choice would cause.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from tiltyard_quantizer.calibration.folds import Fold, find_folds
from tiltyard_quantizer.calibration.layers import LayeredModel
from tiltyard_quantizer.calibration.precision import DTYPES, fast_products
from tiltyard_quantizer.inspection.headers import Tensor

_STRENGTHS = (0.0, 0.4, 0.55, 0.7, 0.85, 1.0)
# The factors' median is 1. These bounds keep activations and scales within fp16's range.
_LEAST, _MOST = 1 / 8, 256
_MOST_FOR_FIRST = 8
_SAMPLED_ROWS = 256
_SAMPLED_TOKENS = 1024
_PROBE_TOKENS = 8
# Error feedback removes about half of the weights' rounding noise.
_WEIGHT_NOISE = 0.5
# An input is long at this many times the median's length.
_LONG = 2


class Smoother:
    """The model must embed this smoother's own `batches` after those of the calibration."""

    def __init__(self, model: LayeredModel, batches: list[list[list[int]]], heads: int) -> None:
        rows = batches[-1][: -(-_SAMPLED_TOKENS // len(batches[-1][0]))]
        self.batches = [[rows[0][:_PROBE_TOKENS]], rows]
        """Folds are tried on a few tokens. Factors are measured on the last batch's first rows."""
        self._last, self._probe, self._sampled = range(len(batches) - 1, len(batches) + 2)
        self._model = model
        self._heads = heads
        self._folds: dict[tuple[object, ...], list[Fold]] = {}

    def smooth(self, index: int, kept: Mapping[Tensor, torch.Tensor]) -> set[Tensor]:
        """Smooths a loaded layer. `kept` has views of its tensors that will not be quantized.

        Returns those that it changed, each rounded to its dtype.
        """
        layer, changed = self._model.layers[index], set()
        for fold, sample in self._samples(index).items():
            touched = {_storage(parameter) for parameter in fold.parameters(layer)}
            others = [tensor for tensor, view in kept.items() if _storage(view) in touched]
            if any(tensor.transposed for tensor in others):  # These can only be copied.
                continue
            readers = [layer.get_parameter(name).data for name in fold.readers]
            dtype = DTYPES[others[0].dtype] if others else torch.float32
            factors = smoothing_factors(fold, _evened(sample.flatten(0, -2)), readers)
            if sample.dim() == 3 and fold.parameters(layer)[0].dim() == 1:
                factors = _heeding_first_tokens(fold, sample, factors)
            fold.apply(layer, factors, dtype)
            changed.update(others)
        for tensor in changed:
            kept[tensor].copy_(kept[tensor].to(DTYPES[tensor.dtype]))
        return changed

    def _samples(self, index: int) -> dict[Fold, torch.Tensor]:
        layer, samples = self._model.layers[index], {}

        def sample(fold: Fold, module: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
            samples[fold] = arguments[0].to(torch.float32, copy=True)

        # Layers with the same modules and shapes have the same folds.
        kind = (str(layer), *((name, each.shape) for name, each in layer.named_parameters()))
        if kind not in self._folds:
            run = partial(self._model.run_batch, index, self._probe)
            self._folds[kind] = find_folds(layer, run, self._heads)
        self._model.set_states(
            self._sampled, self._model.states(self._last)[: len(self.batches[1])]
        )
        with ExitStack() as hooks, fast_products(self._model.device):
            for fold in self._folds[kind]:
                reader = layer.get_submodule(fold.readers[0].rpartition(".")[0])
                hooks.enter_context(reader.register_forward_pre_hook(partial(sample, fold)))
            self._model.run_batch(index, self._sampled)
        return samples


def _evened(rows: torch.Tensor) -> torch.Tensor:
    """Shortens the few tokens whose inputs are huge. Each token is rounded with its own step."""
    lengths: torch.Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return rows * (_LONG * lengths.median() / lengths).nan_to_num_(1).clamp_(max=1)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def smoothing_factors(
    fold: Fold, sample: torch.Tensor, readers: list[torch.Tensor]
) -> torch.Tensor:
    """`sample` holds some tokens' inputs to the `readers`. Returns a factor for each channel."""
    matrices = [reader.flatten(0, -2) for reader in readers]
    stride = -(-sum(map(len, matrices)) // _SAMPLED_ROWS)
    inputs, weights = sample.square(), torch.cat([each[::stride] for each in matrices]).square()
    # A fourth moment heeds a channel's peaks, and is steadier than its maximum.
    input_range, weight_range = (
        fold.per_channel(_relative(_relative(each).square().mean(0)) ** 0.25)
        for each in (inputs, weights)
    )
    candidates = [
        _relative(input_range**strength / weight_range ** (1 - strength)).clamp(_LEAST, _MOST)
        for strength in _STRENGTHS
    ]
    candidates[0] = torch.ones_like(input_range)
    noise = [_noise(inputs, weights, fold.per_column(each).square()) for each in candidates]
    return candidates[int(torch.stack(noise).nan_to_num(torch.inf).argmin())]


def _heeding_first_tokens(fold: Fold, sample: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """After a norm, a first token's input is often nearly all one channel, whose step erases the
    others. That matters only where the input is also long, so that the layer acts on it strongly.
    There the channel is divided until it is near the other tokens' peaks."""
    lengths = torch.linalg.vector_norm(sample, dim=-1)
    if lengths[:, 0].median() <= _LONG * lengths.median():
        return factors
    inputs = sample.abs() / fold.per_column(factors)
    excess = fold.per_channel(inputs[:, 0].amax(0)) / (1.25 * inputs.amax(-1).median())
    return (factors * excess.nan_to_num(1).clamp(1, _MOST_FOR_FIRST)).clamp(max=_MOST)


def _relative(values: torch.Tensor) -> torch.Tensor:
    typical = values.median() if values.dim() == 1 else values.mean()
    return (values / typical.clamp(min=1e-30)).clamp(min=1e-8)


def _noise(inputs: torch.Tensor, weights: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """All three are squared. Each side's step follows its peak, and meets the other's energy."""
    inputs, weights = inputs / factors, weights * factors
    return (
        inputs.amax(1).sum() * weights.sum() + _WEIGHT_NOISE * weights.amax(1).sum() * inputs.sum()
    )
