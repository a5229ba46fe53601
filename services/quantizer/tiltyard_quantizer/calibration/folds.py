"""This module finds where a layer can divide a matrix's inputs at no cost when it is served.

A fold divides each output channel of a norm or a matrix by a factor, and multiplies the columns of
all that read it by the same. Families differ too much for a table, so folds are proposed from a
trace of the layer, and each is kept only if the layer's output stays the same.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Fold:
    writer: str
    """This names the module whose last `channels` outputs are divided."""
    readers: tuple[str, ...]
    """These name the parameters whose columns are multiplied."""
    channels: int
    head_size: int = 1
    repeats: int = 1
    """With grouped-query attention, the readers see each head of channels this many times."""
    offset: float = 0.0
    """Gemma's norms multiply by one more than their weight."""

    def per_column(self, factors: torch.Tensor) -> torch.Tensor:
        return factors.view(-1, 1, self.head_size).expand(-1, self.repeats, -1).flatten()

    def per_channel(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the largest of the values of each channel's columns."""
        return values.view(-1, self.repeats, self.head_size).amax(1).flatten()

    def parameters(self, layer: nn.Module) -> list[torch.Tensor]:
        written = layer.get_submodule(self.writer).parameters(recurse=False)
        return [*written, *map(layer.get_parameter, self.readers)]

    def apply(self, layer: nn.Module, factors: torch.Tensor, dtype: torch.dtype) -> None:
        """A norm's factors are adjusted, so that `dtype` holds its new weights exactly."""
        writer: Any = layer.get_submodule(self.writer)
        weight = writer.weight[-self.channels :]
        if weight.dim() == 1:
            before = weight + self.offset
            rounded = (before / factors - self.offset).to(dtype).float()
            exact = before / (rounded + self.offset)
            usable = exact.isfinite() & (exact > 0)
            factors = torch.where(usable, exact, 1)
            weight.copy_(torch.where(usable, rounded, weight))
        else:
            weight.div_(factors[:, None])
        if getattr(writer, "bias", None) is not None:
            writer.bias[-self.channels :] /= factors
        for reader in self.readers:
            layer.get_parameter(reader).mul_(self.per_column(factors))


def find_folds(layer: nn.Module, run: Callable[[], torch.Tensor], heads: int) -> list[Fold]:
    """`run` passes a few tokens through the layer, which has this many attention heads."""
    trace = _Trace(layer)
    expected = trace.record(run)
    found = (
        next((fold for fold in proposed if _keeps_output(fold, layer, run, expected)), None)
        for proposed in trace.proposals(heads)
    )
    return [fold for fold in found if fold]


def _keeps_output(
    fold: Fold, layer: nn.Module, run: Callable[[], torch.Tensor], expected: torch.Tensor
) -> bool:
    # Powers of two change no digit of a product, so a true fold gives the same output exactly.
    powers = torch.randint(-2, 3, (fold.channels,), generator=torch.Generator().manual_seed(0))
    saved = [(parameter, parameter.clone()) for parameter in fold.parameters(layer)]
    fold.apply(layer, 2.0 ** powers.to(expected.device), torch.float32)
    difference = torch.linalg.vector_norm(run() - expected, dim=-1)
    for parameter, original in saved:
        parameter.copy_(original)
    return bool((difference <= _TOLERANCE * torch.linalg.vector_norm(expected, dim=-1)).all())


class _Trace:
    """This records, in order, what each module with weights of its own reads and writes."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._calls: list[tuple[str, Any, torch.Tensor, Any]] = []

    def record(self, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        names = {m: name for name, m in self._layer.named_modules() if name and _own_weights(m)}

        def note(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
            if arguments and isinstance(arguments[0], torch.Tensor):
                self._calls.append((names[module], module, arguments[0], output))

        hooks = [module.register_forward_hook(note) for module in names]
        try:
            return run()
        finally:
            for hook in hooks:
                hook.remove()

    def proposals(self, heads: int) -> Iterator[list[Fold]]:
        """Yields the folds that might suit each input, the likeliest first."""
        normalized: set[str] = set()
        for name, module, _, output in self._calls:
            weight = getattr(module, "weight", None)
            is_norm = weight is not None and weight.dim() == 1 and isinstance(output, torch.Tensor)
            if is_norm and (readers := self._readers(output)):
                normalized.update(readers)
                yield [Fold(name, readers, output.shape[-1], offset=offset) for offset in (0, 1)]
        for position, (name, module, given, _) in enumerate(self._calls):
            if isinstance(module, nn.Linear) and f"{name}.weight" not in normalized:
                yield list(self._between_matrices(position, name, given.shape[-1], heads))

    def _readers(self, output: torch.Tensor) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(
                f"{name}.{part}"
                for name, module, given, _ in self._calls
                if given.data_ptr() == output.data_ptr()
                for part, weight in _own_weights(module).items()
                if weight.dim() > 1 and weight.shape[-1] == output.shape[-1]
                if part != "down_proj" and "bias" not in part
            )
        )

    def _between_matrices(
        self, position: int, name: str, columns: int, heads: int
    ) -> Iterator[Fold]:
        """Proposes up for down and V for O. Where they are fused with others, each comes last."""
        readers, block = (f"{name}.weight",), name.rpartition(".")[0]
        for earlier, module, _, _ in reversed(self._calls[:position]):
            if not (isinstance(module, nn.Linear) and earlier.rpartition(".")[0] == block):
                continue
            if module.out_features >= columns:
                yield Fold(earlier, readers, columns)
            for repeats in range(2, heads + 1):
                channels = columns // repeats
                fits = module.out_features in (channels, columns + 2 * channels)
                if fits and heads % repeats == 0 and columns % heads == 0:
                    yield Fold(earlier, readers, channels, columns // heads, repeats)


def _own_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False))
