"""This module rounds the matrices of one layer, each just before the layer uses it.

So each sees the inputs that it will be served with, and one pass both calibrates the layer and
gives the next one's inputs. If the text takes several batches, that holds for the last. The others
are measured on the original layer first, and run again once it is rounded.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from tiltyard_quantizer.calibration import gptq
from tiltyard_quantizer.calibration.hessians import InputCollector, Inputs
from tiltyard_quantizer.calibration.layers import LayeredModel
from tiltyard_quantizer.calibration.precision import DTYPES, fast_products
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.planning.profiles import MIN_SCALE, Scheme


class Rounded(NamedTuple):
    values: torch.Tensor
    """Four-bit values are packed."""
    scales: torch.Tensor
    squared_error: float
    squared_norm: float


def round_layer(
    model: LayeredModel,
    index: int,
    batches: Sequence[int],
    matrices: Mapping[Tensor, torch.Tensor],
    scheme: Scheme,
    check_stop: Callable[[], None],
) -> dict[Tensor, Rounded]:
    """`matrices` are views of the loaded layer. The batches' hidden states move past it."""
    pending, rounded = {view.data_ptr(): tensor for tensor, view in matrices.items()}, {}

    def round_one(address: int, inputs: Inputs) -> None:
        check_stop()
        if tensor := pending.pop(address, None):
            rounded[tensor] = round_matrix(tensor, matrices[tensor], scheme, inputs)

    *stale, last = batches
    with InputCollector(model.layers[index], pending) as collector, fast_products(model.device):
        for batch in stale:
            model.run_batch(index, batch)
            check_stop()
        collector.before_use = round_one
        output = model.run_batch(index, last)
    if pending:  # The hooks did not see these, so they ran unrounded.
        stale.append(last)
    else:
        model.set_states(last, output)
    for address, tensor in list(pending.items()):
        round_one(address, collector.inputs.get(address) or Inputs(matrices[tensor]))
    pass_through(model, index, stale, check_stop)
    return rounded


def pass_through(
    model: LayeredModel, index: int, batches: Sequence[int], check_stop: Callable[[], None]
) -> None:
    with fast_products(model.device):
        for batch in batches:
            model.set_states(batch, model.run_batch(index, batch))
            check_stop()


def round_matrix(tensor: Tensor, weight: torch.Tensor, scheme: Scheme, inputs: Inputs) -> Rounded:
    """Replaces `weight` by the values that will be served."""
    feedback, dtype = inputs.feedback, tensor.dtype
    scales = gptq.choose_scales(
        weight, feedback.importance, scheme, DTYPES[dtype], MIN_SCALE[dtype]
    )
    values = gptq.round_with_feedback(weight, scales, feedback, scheme)
    served = gptq.dequantize(values, scales)
    norm = torch.linalg.vector_norm(weight).item()
    error = torch.linalg.vector_norm(weight.sub_(served)).item()
    weight.copy_(served)
    return Rounded(gptq.pack(values) if scheme.bits == 4 else values, scales, error**2, norm**2)
