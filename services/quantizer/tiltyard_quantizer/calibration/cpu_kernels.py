"""These are GPTQ's two inner loops on a CPU: the search for scales, and a block's feedback."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch

from tiltyard_quantizer.threads import in_threads

# A block's errors for this many rows stay in a core's first cache.
_TILE_ROWS = 128
# Less work than this, in weights, is not worth a thread.
_THREAD_WEIGHTS = 2**18


def search_scales(
    groups: torch.Tensor, importance: torch.Tensor, reaches: torch.Tensor, high: int
) -> torch.Tensor:
    """For each group of each row, tries each scale that maps its extreme to one of `reaches`."""
    scales = groups.new_empty(groups.shape[:2])
    arrays = [each.numpy() for each in (groups, importance, reaches, scales)]
    _over_rows(lambda a, b: _search(*arrays, high, a, b), len(groups), groups.numel())
    return scales


def round_block(
    targets: torch.Tensor,
    weights: torch.Tensor,
    steps: torch.Tensor,
    feedback: torch.Tensor,
    values: torch.Tensor,
    high: int,
) -> None:
    """Rounds `targets` [columns, rows] into `values`, and replaces them by the weights' errors."""
    arrays = [each.numpy() for each in (targets, weights, steps, feedback, values)]
    _over_rows(lambda a, b: _round(*arrays, high, a, b), targets.shape[1], targets.numel())


def _over_rows(work: Callable[[int, int], None], rows: int, weights: int) -> None:
    count = max(1, min(torch.get_num_threads(), weights // _THREAD_WEIGHTS))
    in_threads(lambda n: work(rows * n // count, rows * (n + 1) // count), range(count), count)


def _kernel(function: Callable[..., None]) -> Any:
    compiled = numba.njit(nogil=True, fastmath=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # With no writable folder, each process compiles its own.
        compiled.enable_caching()
    return compiled


@_kernel
def _search(
    groups: Any, importance: Any, reaches: Any, scales: Any, high: int, first: int, last: int
) -> None:
    top, bottom = np.float32(high), np.float32(-high - 1)
    costs = np.empty_like(reaches)
    for row in range(first, last):
        for group in range(groups.shape[1]):
            weights, least, most = groups[row, group], np.float32(0), np.float32(0)
            for weight in weights:
                least, most = min(least, weight), max(most, weight)
            extreme = least if -least >= most else most
            if abs(extreme) < 1e-30:
                scales[row, group] = 0
                continue
            matters = importance[group]
            for n in range(len(reaches)):
                inverse, cost = reaches[n] / extreme, np.float32(0)
                for column in range(len(weights)):
                    exact = weights[column] * inverse
                    error = exact - min(max(np.rint(exact), bottom), top)
                    cost += error * error * matters[column]
                costs[n] = cost / (reaches[n] * reaches[n])
            scales[row, group] = extreme / reaches[costs.argmin()]


@_kernel
def _round(
    targets: Any,
    weights: Any,
    steps: Any,
    feedback: Any,
    values: Any,
    high: int,
    first: int,
    last: int,
) -> None:
    top, bottom = np.float32(high), np.float32(-high - 1)
    for start in range(first, last, _TILE_ROWS):
        stop = min(start + _TILE_ROWS, last)
        for column in range(len(targets)):
            target = targets[column, start:stop]
            for earlier in range(column):
                share, error = feedback[earlier, column], targets[earlier, start:stop]
                for row in range(stop - start):
                    target[row] += share * error[row]
            weight, step = weights[column, start:stop], steps[column, start:stop]
            value = values[column, start:stop]
            for row in range(stop - start):
                rounded = min(max(np.rint(target[row] / step[row]), bottom), top)
                value[row] = rounded
                target[row] = weight[row] - rounded * step[row]
