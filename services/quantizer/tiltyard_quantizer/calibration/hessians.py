"""This module hooks a layer, and sums the outer products of each matrix's inputs."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tiltyard_quantizer.calibration.gptq import Feedback, feedback_for
from tiltyard_quantizer.calibration.precision import fast_dtype

# A few tokens have inputs up to a hundred times as long as the median, mostly a row's first ones.
# All later tokens attend to those, so their errors count for more. They would also drown the others
# in a sum of 16 bits, and in the damping, so they are summed apart.
_FIRST_TOKENS = 4
_FIRST_WEIGHT = 30.0
_LONGEST = 4.0
_STRIP_COLUMNS = 256


class Inputs:
    """This sums up the inputs of the matrices that share them, such as Q, K and V."""

    def __init__(self, like: torch.Tensor) -> None:
        self._tokens = 0
        self._lower = torch.zeros((like.shape[-1],) * 2, device=like.device)
        self._apart = [self._lower[:0].clone()]

    def add(self, given: torch.Tensor) -> "Inputs":
        """`given` is [rows, tokens, channels], or [tokens, channels] where positions are lost."""
        if not given.numel():
            return self
        lengths = torch.linalg.vector_norm(given, dim=-1)
        weights = (lengths > _LONGEST * lengths.median()).float()
        if given.dim() == 3:
            weights[:, :_FIRST_TOKENS] = _FIRST_WEIGHT**0.5
        rows, weights = given.flatten(0, -2), weights.flatten()
        apart = weights.nonzero()[:, 0]
        self._apart.append(rows[apart].float() * weights[apart, None])
        rows = rows.to(fast_dtype(rows.device), copy=True).index_fill_(0, apart, 0)
        # The sum is symmetric, so only the strips of its lower half are computed.
        for start in range(0, rows.shape[1], _STRIP_COLUMNS):
            stop = start + _STRIP_COLUMNS
            self._lower[start:stop, :stop] += rows[:, start:stop].T @ rows[:, :stop]
        self._tokens += len(rows) - len(apart)
        return self

    @cached_property
    def feedback(self) -> Feedback:
        """No inputs can be added after this."""
        lower, apart = self._lower.tril_(), torch.cat(self._apart)
        del self._lower, self._apart
        ordinary = lower.diagonal().clone()
        hessian = (lower + lower.tril(-1).T).addmm_(apart.T, apart)
        if not hessian.diagonal().isfinite().all():
            raise ArithmeticError("a matrix's inputs overflow")
        return feedback_for(hessian, ordinary, self._tokens)


class InputCollector:
    """This context manager hooks a layer. It knows a matrix by its `data_ptr`."""

    def __init__(self, layer: nn.Module, wanted: Collection[int]) -> None:
        self.inputs: dict[int, Inputs] = {}
        self.before_use: Callable[[int, Inputs], None] | None = None
        """Set this for the last batch, and it gets each matrix just before the layer uses it."""
        self._layer = layer
        self._wanted = wanted
        self._hooks: list[Any] = []
        self._last: tuple[torch.Tensor, Inputs] | None = None
        self._routed: dict[Any, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def __enter__(self) -> "InputCollector":
        for module in self._layer.modules():
            if isinstance(getattr(module, "gate_up_proj", None), nn.Parameter):
                self._hooks.append(module.register_forward_pre_hook(self._before_experts))
            elif (weight := getattr(module, "weight", None)) is not None and weight.dim() == 2:
                self._hooks.append(module.register_forward_pre_hook(self._before_matrix))
        return self

    def __exit__(self, *error: object) -> None:
        self._last = None
        for hook in self._hooks:
            hook.remove()

    def _before_matrix(self, module: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        if not arguments or (address := module.weight.data_ptr()) not in self._wanted:
            return
        given = arguments[0]
        with torch.autocast(given.device.type, enabled=False):
            if not (self._last and self._last[0] is given):
                inputs = self.inputs.get(address) or Inputs(given)
                self._last = given, inputs.add(given)
            self.inputs[address] = self._last[1]
            if self.before_use:
                self.before_use(address, self.inputs.pop(address))

    def _before_experts(self, module: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        # Hundreds of Hessians would not fit, so the inputs are kept and each is made in its turn.
        if len(arguments) == 1:  # Llama 4 gives each expert every token, and zeroes most of them.
            by_expert = arguments[0].unflatten(0, (len(module.gate_up_proj), -1))
            routed = by_expert.any(-1)
            arguments = by_expert[routed], routed.nonzero()[:, :1]
        if len(arguments) < 2:
            return
        self._routed.setdefault(module, []).append((arguments[0], arguments[1]))
        if self.before_use:
            with torch.autocast(arguments[0].device.type, enabled=False):
                for address, inputs in _each_expert(module, self._routed.pop(module)):
                    self.before_use(address, inputs)


def _each_expert(
    experts: Any, calls: list[tuple[torch.Tensor, torch.Tensor]]
) -> Iterator[tuple[int, Inputs]]:
    given, chosen = map(torch.cat, zip(*calls, strict=True))
    given, chosen = given.flatten(0, -2), chosen.flatten(0, -2)
    transposed = experts.gate_up_proj.shape[2] == 2 * experts.down_proj.shape[1]
    fused = experts.gate_up_proj.mT if transposed else experts.gate_up_proj
    if fused.shape[2] != given.shape[1] or chosen.is_floating_point():
        return
    for index, gate_up in enumerate(fused):
        rows = given[(chosen == index).any(-1)].to(fast_dtype(given.device))
        shared = Inputs(rows).add(rows)
        for half in gate_up.chunk(2):
            yield half.data_ptr(), shared
        both = rows @ gate_up.to(rows).T
        if getattr(experts, "has_bias", False):
            both += experts.gate_up_proj_bias[index]
        gate, up = both.chunk(2, -1)
        inner = (
            experts._apply_gate(both)
            if hasattr(experts, "_apply_gate")
            else experts.act_fn(gate) * up
        )
        yield experts.down_proj[index].data_ptr(), Inputs(inner).add(inner)
