"""GPTQ (Frantar et al., 2022) rounds a column, then spreads its error over the later ones.

This is its LDL form (Chee et al., 2023), which needs one factorization and no inverse. Columns go
in the order of their inputs' energy. Scales are fixed beforehand, so the result is in the same
format as the plain profile's and is served by the same kernels.
"""

from importlib import import_module
from typing import Any, NamedTuple

import torch

from tiltyard_quantizer.calibration.precision import fast_dtype
from tiltyard_quantizer.planning.profiles import Scheme

_BLOCK_COLUMNS = 64
# A group's extreme weight is tried at each of these values. Past -8 it is clipped, and all the
# others are rounded more finely. A positive extreme gets a negative scale, so that it too has the
# longer side of -8..7, which takes a tenth off the squared error.
_REACHES = [-7 - step / 10 for step in range(32)]
# This share of the median input's energy is added to each. A few huge inputs would set a mean.
_DAMPING = 0.15
# A handful of tokens is outweighed by this many that favour no column.
_PRIOR_TOKENS = 32
# With few tokens for its width, a Hessian's correlations are partly noise.
_SHRINKAGE = 1.0
# This share of each input's own energy keeps the huge ones from defeating a 32-bit factorization.
_ROUNDOFF = 1e-5


class Feedback(NamedTuple):
    """All matrices that share their inputs share this."""

    order: torch.Tensor
    shares: torch.Tensor
    """In that order, [i, j] is the share of column i's error that the later column j makes up."""
    importance: torch.Tensor
    """This is the cost of each column's squared error, once later ones have made up for it."""


def feedback_for(hessian: torch.Tensor, ordinary: torch.Tensor, tokens: int) -> Feedback:
    """`hessian` sums the outer products of the inputs. `ordinary` is the part of its diagonal
    that comes from ordinary tokens, of which there were this many."""
    columns, energy = len(hessian), hessian.diagonal()
    order = energy.argsort(descending=True, stable=True)
    # With the order reversed, the lower factor is the upper one that the feedback needs.
    backwards = order.flip(0)
    damped = hessian.index_select(0, backwards).index_select(1, backwards)
    diagonal, typical = damped.diagonal(), (ordinary if tokens else energy).median()
    shrinkage, damping = (
        _SHRINKAGE * columns / max(tokens, 1),
        max(_DAMPING, _PRIOR_TOKENS / max(tokens, 1)),
    )
    added = shrinkage * ordinary[backwards] + damping * typical + _ROUNDOFF * diagonal
    for factor in (1, 10, 100):
        diagonal += factor * added
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            pivots = lower.diagonal().clone()
            importance = torch.empty_like(pivots).index_copy_(0, backwards, pivots.square())
            return Feedback(order, lower.div_(pivots).flip(0, 1), importance / importance.mean())
    # No input ever reached this matrix.
    return Feedback(order, torch.zeros_like(hessian), torch.ones_like(energy))


def choose_scales(
    weight: torch.Tensor, importance: torch.Tensor, scheme: Scheme, dtype: torch.dtype, floor: float
) -> torch.Tensor:
    """Returns a scale in `dtype` for each group of each row."""
    if scheme.group_size:
        groups = weight.contiguous().unflatten(1, (-1, scheme.group_size))
        by_group, reaches = importance.view(groups.shape[1:]), weight.new_tensor(_REACHES)
        scales = _kernels(weight).search_scales(groups, by_group, reaches, _highest(scheme))
    else:
        scales = weight.abs().amax(1, keepdim=True) / scheme.qmax
    return torch.where(scales.abs() < floor, floor, scales).to(dtype)


def round_with_feedback(
    weight: torch.Tensor, scales: torch.Tensor, feedback: Feedback, scheme: Scheme
) -> torch.Tensor:
    """Returns the matrix's values, as int8."""
    (order, shares, _), kernels = feedback, _kernels(weight)
    # Transposed, so that a column is contiguous.
    weights, steps = weight.T.contiguous(), scales.float().T.contiguous()
    errors = torch.empty_like(weights, dtype=fast_dtype(weight.device))
    values = torch.empty_like(weights, dtype=torch.int8)
    groups = order // (scheme.group_size or len(order))
    for start in range(0, len(order), _BLOCK_COLUMNS):
        block = slice(start, start + _BLOCK_COLUMNS)
        original = weights.index_select(0, order[block])
        targets = original + shares[:start, block].to(errors.dtype).T @ errors[:start]
        within, step = shares[block, block].contiguous(), steps.index_select(0, groups[block])
        kernels.round_block(targets, original, step, within, values[block], _highest(scheme))
        errors[block] = targets
    return values.index_select(0, order.argsort()).T.contiguous()


def _highest(scheme: Scheme) -> int:
    return (1 << scheme.bits - 1) - 1


def _kernels(weight: torch.Tensor) -> Any:
    """Each module imports its own compiler, and a machine may have only one of the two."""
    return import_module(f"{__package__}.{'gpu' if weight.is_cuda else 'cpu'}_kernels")


def pack(values: torch.Tensor) -> torch.Tensor:
    nibbles = (values + 8).to(torch.uint8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def unpack(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(torch.int8) - 8


def dequantize(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    groups = torch.unflatten(values, 1, (scales.shape[1], -1))
    return groups.float().mul_(scales.float()[..., None]).flatten(1)
