"""This fused Triton kernel does absmax, scale, round and pack from one load of the weights.

It follows `cpu/kernels.py` step for step. Floats come and go as their bits, and fp8 is rounded in
integer arithmetic, so a GPU with no fp8 unit can still make an fp8 checkpoint.
"""

# Triton's own types are not Python's, so mypy has nothing to check in the kernels.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tiltyard_quantizer.backends import scales as rules
from tiltyard_quantizer.planning.profiles import MIN_SCALE, Scheme

# A whole group is held in registers. The widest matrix of Llama 3.1 405B has 53,248 columns.
MAX_GROUP_SIZE = 2**16
_TILE_ELEMENTS = 4096
_ELEMENTS_PER_WARP = 1024

_PEAKS, _CANDIDATES = tl.constexpr(rules.PEAKS), tl.constexpr(rules.CANDIDATES)
_CANDIDATE_STEP, _LAST_TOP = tl.constexpr(rules.CANDIDATE_STEP), tl.constexpr(rules.LAST_TOP)
_ERROR_UNITS, _MAX_ERROR = tl.constexpr(rules.ERROR_UNITS), tl.constexpr(rules.MAX_ERROR)


@triton.jit
def _decode(bits, DTYPE: tl.constexpr):
    if DTYPE == "BF16":
        value = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "F16":
        value = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = bits.to(tl.float32, bitcast=True)
    return value


@triton.jit
def _encode(value, DTYPE: tl.constexpr):
    wide = value.to(tl.int32, bitcast=True)
    if DTYPE == "BF16":
        bits = ((wide + 0x7FFF + ((wide >> 16) & 1)) >> 16).to(tl.int16)
    elif DTYPE == "F16":
        bits = value.to(tl.float16).to(tl.int16, bitcast=True)
    else:
        bits = wide
    return bits


@triton.jit
def _to_integer(value, LOW: tl.constexpr, HIGH: tl.constexpr, OFFSET: tl.constexpr):
    shifted = tl.minimum(tl.maximum(value, LOW), HIGH) + (1.5 * 2**23 + OFFSET)
    return shifted.to(tl.int32, bitcast=True), value - (shifted - (1.5 * 2**23 + OFFSET))


@triton.jit
def _to_fp8(value):
    magnitude = tl.minimum(tl.abs(value), 448.0)
    power = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
    rounder = (power + (20 << 23)).to(tl.float32, bitcast=True)
    shifted = magnitude + rounder
    bits = shifted.to(tl.int32, bitcast=True) + ((power - (121 << 23)) >> 20)
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
    return bits | sign, tl.abs(value) - (shifted - rounder)


@triton.jit
def _divide(above, below):
    """Plain division is approximate on a GPU, and would not match the CPU."""
    above, below = tl.broadcast(above, below)
    return tl.div_rn(above, below)


@triton.jit
def _constant(VALUE: tl.constexpr):
    return tl.full((1, 1), VALUE, tl.float32)


@triton.jit
def _stored(scale, DTYPE: tl.constexpr, SCALE_FLOOR: tl.constexpr):
    return _encode(tl.maximum(scale, _constant(SCALE_FLOOR)), DTYPE)


@triton.jit
def _top(k, QMAX: tl.constexpr):
    return tl.maximum(QMAX - k.to(tl.float32) * _CANDIDATE_STEP, _LAST_TOP)


@triton.jit
def _searched_scale(weights, DTYPE: tl.constexpr, QMAX: tl.constexpr, SCALE_FLOOR: tl.constexpr):
    runs = tl.reshape(tl.abs(weights), (weights.shape[0], weights.shape[1] // _PEAKS, _PEAKS))
    peaks = tl.max(runs, axis=1)
    absmax = tl.max(peaks, axis=1, keep_dims=True)
    k = tl.arange(0, _CANDIDATES)[None, :]
    tops = _top(k, QMAX)
    candidates = _decode(_stored(_divide(absmax, tops), DTYPE, SCALE_FLOOR), DTYPE)
    inverses, units = _divide(_constant(1.0), candidates), _divide(_constant(_ERROR_UNITS), tops)
    _, residual = _to_fp8(inverses[:, :, None] * peaks[:, None, :])
    whole = tl.minimum(tl.abs(residual) * units[:, :, None], _MAX_ERROR).to(tl.int32)
    best = tl.min(tl.sum(whole * whole, axis=2) * _CANDIDATES + k, axis=1, keep_dims=True)
    return _divide(absmax, _top(best % _CANDIDATES, QMAX))


@triton.jit(do_not_specialize=["groups"])
def quantize_kernel(
    source,
    values,
    scales,
    sums,
    groups,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
    WEIGHT_TYPE: tl.constexpr,
    SCALE_RULE: tl.constexpr,
    QMAX: tl.constexpr,
    SCALE_FLOOR: tl.constexpr,
):
    """Each program takes ROWS groups of WIDTH. A non-finite weight makes its sums non-finite."""
    program = tl.program_id(0)
    group = program * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (group < groups) & (column < WIDTH)
    weights = _decode(tl.load(source + group * WIDTH + column, mask=inside, other=0), DTYPE)

    if SCALE_RULE == "search":
        exact = _searched_scale(weights, DTYPE, QMAX, SCALE_FLOOR)
    elif SCALE_RULE == "signed":
        above = tl.max(weights, axis=1, keep_dims=True)
        below = -tl.min(weights, axis=1, keep_dims=True)
        exact = tl.maximum(above, below) * 0.125
    else:
        exact = _divide(tl.max(tl.abs(weights), axis=1, keep_dims=True), _constant(QMAX))
    stored = _stored(exact, DTYPE, SCALE_FLOOR)
    if SCALE_RULE == "signed":
        sign = tl.full((1, 1), -(2**31) if DTYPE == "F32" else -(2**15), stored.dtype)
        stored = tl.where(above > below, stored | sign, stored)
    tl.store(scales + group, stored, mask=group < groups)
    scale = _decode(stored, DTYPE)
    scaled = weights * _divide(_constant(1.0), scale)

    if WEIGHT_TYPE == "int4":
        bits, residual = _to_integer(scaled, -8.0, 7.0, 8)
        low, high = tl.split(tl.reshape(bits, (ROWS, COLUMNS // 2, 2)))
        pair = group * (WIDTH // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        tl.store(values + pair, (low | (high << 4)).to(tl.int8), mask=group < groups)
    else:
        if WEIGHT_TYPE == "fp8":
            bits, residual = _to_fp8(scaled)
        else:
            bits, residual = _to_integer(scaled, -128.0, 127.0, 0)
        tl.store(values + group * WIDTH + column, bits.to(tl.int8), mask=inside)

    square = scale.to(tl.float64) * scale.to(tl.float64)
    error = tl.sum(residual * residual, axis=1, keep_dims=True).to(tl.float64)
    norm = tl.sum(scaled * scaled, axis=1, keep_dims=True).to(tl.float64)
    tl.store(sums + 2 * program, tl.sum(error * square))
    tl.store(sums + 2 * program + 1, tl.sum(norm * square))


class Launch(NamedTuple):
    constants: dict[str, Any]
    warps: int

    def programs(self, groups: int) -> int:
        return -(-groups // int(self.constants["ROWS"]))


def launch_for(dtype: str, scheme: Scheme, columns: int) -> Launch:
    width = scheme.group_size or columns
    rule = rules.scale_rule(scheme)
    padded = max(triton.next_power_of_2(width), rules.PEAKS if rule == "search" else 1)
    # A search holds an error for each peak and candidate, however short the row is.
    held = max(padded, rules.PEAKS * rules.CANDIDATES if rule == "search" else 0)
    rows = max(1, _TILE_ELEMENTS // held)
    constants = {
        "WIDTH": width,
        "ROWS": rows,
        "COLUMNS": padded,
        "DTYPE": dtype,
        "WEIGHT_TYPE": scheme.weight_type,
        "SCALE_RULE": rule,
        "QMAX": scheme.qmax,
        "SCALE_FLOOR": MIN_SCALE[dtype],
    }
    return Launch(constants, min(32, rows * held // _ELEMENTS_PER_WARP))
