"""These are GPTQ's two inner loops on a GPU. `cpu_kernels` describes each."""

# Triton's own types are not Python's, so mypy has nothing to check in the kernels.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl

SEARCHED_GROUPS = 16
ROUNDED_ROWS = 32


def search_scales(
    groups: torch.Tensor, importance: torch.Tensor, reaches: torch.Tensor, high: int
) -> torch.Tensor:
    scales = groups.new_empty(groups.shape[:2])
    with torch.cuda.device_of(groups):
        search_kernel[(triton.cdiv(scales.numel(), SEARCHED_GROUPS),)](
            groups,
            importance,
            reaches,
            scales,
            scales.numel(),
            len(importance),
            REACHES=len(reaches),
            WIDTH=groups.shape[2],
            GROUPS=SEARCHED_GROUPS,
            HIGH=high,
        )
    return scales


def round_block(
    targets: torch.Tensor,
    weights: torch.Tensor,
    steps: torch.Tensor,
    feedback: torch.Tensor,
    values: torch.Tensor,
    high: int,
) -> None:
    columns, rows = targets.shape
    with torch.cuda.device_of(targets):
        round_kernel[(triton.cdiv(rows, ROUNDED_ROWS),)](
            targets,
            weights,
            steps,
            feedback,
            values,
            rows,
            COLUMNS=columns,
            PADDED=triton.next_power_of_2(columns),
            ROWS=ROUNDED_ROWS,
            HIGH=high,
        )


@triton.jit
def _nearest(exact, HIGH: tl.constexpr):
    return tl.floor(tl.minimum(tl.maximum(exact, -HIGH - 1.0), HIGH + 0.0) + 0.5)


@triton.jit(do_not_specialize=["count", "per_row"])
def search_kernel(
    groups,
    importance,
    reaches,
    scales,
    count,
    per_row,
    REACHES: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    HIGH: tl.constexpr,
):
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    column = tl.arange(0, WIDTH)[None, :]
    weights = tl.load(groups + group[:, None] * WIDTH + column, group[:, None] < count, 0.0)
    matters = tl.load(importance + (group % per_row)[:, None] * WIDTH + column)
    least, most = tl.min(weights, 1), tl.max(weights, 1)
    extreme = tl.where(-least >= most, least, most)
    empty = tl.abs(extreme) < 1e-30
    unit = weights / tl.where(empty, 1.0, extreme)[:, None]
    best = tl.full((GROUPS,), 1.0, tl.float32)
    lowest = tl.full((GROUPS,), float("inf"), tl.float32)
    for n in range(REACHES):
        reach = tl.load(reaches + n)
        error = unit * reach - _nearest(unit * reach, HIGH)
        cost = tl.sum(error * error * matters, 1) / (reach * reach)
        best, lowest = tl.where(cost < lowest, reach, best), tl.minimum(cost, lowest)
    tl.store(scales + group, tl.where(empty, 0.0, extreme / best), group < count)


@triton.jit(do_not_specialize=["rows"])
def round_kernel(
    targets,
    weights,
    steps,
    feedback,
    values,
    rows,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    HIGH: tl.constexpr,
):
    """Each program keeps the targets of ROWS rows in registers, and walks along their columns."""
    row, later = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    inside = row < rows
    places = targets + later[:, None] * rows + row[None, :]
    held = (later[:, None] < COLUMNS) & inside[None, :]
    tile = tl.load(places, held, 0.0)
    for column in range(COLUMNS):
        here, at = later[:, None] == column, column * rows + row
        step = tl.load(steps + at, inside, 1.0)
        value = _nearest(tl.sum(tl.where(here, tile, 0.0), 0) / step, HIGH)
        tl.store(values + at, value.to(tl.int8), inside)
        error = (tl.load(weights + at, inside, 0.0) - value * step)[None, :]
        shares = tl.load(
            feedback + column * COLUMNS + later, (later > column) & (later < COLUMNS), 0.0
        )
        tile = tl.where(here, error, tile + shares[:, None] * error)
    tl.store(places, tile, held)
