"""These are the CPU kernels, written in numba. `kernel_cache` compiles and caches them.

Floats are handled as their bits: magnitudes order as integers do, with infinity and NaN above all
others, so the search for a group's largest is also the check that it is finite. Numba widens
integer arithmetic to 64 bits; the casts back keep the vectors full.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import float32, float64, int8, int16, int32, int64, types, uint16, uint32
from numba.core import cgutils
from numba.extending import intrinsic

from tiltyard_quantizer.backends.scales import (
    CANDIDATE_STEP,
    CANDIDATES,
    ERROR_UNITS,
    LAST_TOP,
    MAX_ERROR,
    PEAKS,
    scale_rule,
)
from tiltyard_quantizer.planning.profiles import MIN_SCALE, Scheme

# Numba's own types are not Python's, so mypy has nothing to check below.
# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators

_inlined = numba.njit(inline="always", error_model="numpy")

_STORAGE = {"BF16": int16, "F16": int16, "F32": int32}
_UNSIGNED = {"BF16": uint16, "F16": uint16, "F32": uint32}
_INFINITY = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}
# Floats of this size are 1 apart: adding it rounds to even, and leaves the integer in the low bits.
_ROUNDER = 1.5 * 2**23


@intrinsic
def _as_float(typing, bits):
    def emit(context, builder, signature, arguments):
        return builder.bitcast(arguments[0], context.get_value_type(float32))

    return float32(int32), emit


@intrinsic
def _as_bits(typing, value):
    def emit(context, builder, signature, arguments):
        return builder.bitcast(arguments[0], context.get_value_type(int32))

    return int32(float32), emit


@intrinsic
def _add_square(typing, total, value):
    """Adds a square, and lets only this sum be reordered. `fastmath` would fold rounding away."""

    def emit(context, builder, signature, arguments):
        flags = ("reassoc", "contract", "nsz")
        square = builder.fmul(arguments[1], arguments[1], flags=flags)
        return builder.fadd(arguments[0], square, flags=flags)

    return float32(float32, float32), emit


@intrinsic
def _peaks(typing, source, start, runs):
    """Returns a buffer on the stack with each lane's largest magnitude, over whole runs of PEAKS
    elements. LLVM does not find this vector loop by itself."""

    def emit(context, builder, signature, arguments):
        item = context.get_value_type(source.dtype)
        vector = ir.VectorType(item, PEAKS)
        peaks = cgutils.alloca_once_value(builder, vector(None))
        first = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), vector.as_pointer())
        with cgutils.for_range(builder, arguments[2]) as loop:
            run = builder.load(builder.gep(first, [loop.index]), align=1)
            new = builder.and_(run, vector([2 ** (item.width - 1) - 1] * PEAKS))
            old = builder.load(peaks)
            builder.store(builder.select(builder.icmp_signed(">", new, old), new, old), peaks)
        return builder.bitcast(peaks, item.as_pointer())

    return source(source, int64, int64), emit


@_inlined
def _to_integer(value, low, high, offset):
    """Rounds and clamps. Clamping the bits takes half the instructions of clamping the float."""
    rounder = float32(_ROUNDER + offset)
    zero = _as_bits(rounder)
    bits = min(max(_as_bits(value + rounder), int32(zero + low)), int32(zero + high))
    return bits, value - (_as_float(bits) - rounder)


@_inlined
def _to_small_float(magnitude, mantissa_bits, least_exponent):
    """Rounds to even in a narrower float, subnormals included. Returns its bits and value."""
    least = int32((127 + least_exponent) << 23)
    power = max(int32(_as_bits(magnitude) & 0x7F800000), least)
    rounder = _as_float(int32(power + ((23 - mantissa_bits) << 23)))
    shifted = magnitude + rounder
    exponent = int32(int32(power - least) >> (23 - mantissa_bits))
    return int32(_as_bits(shifted) + exponent), shifted - rounder


@_inlined
def _from_bf16(bits):
    return _as_float(int32(bits << 16))


@_inlined
def _from_f16(bits):
    # By hand, because LLVM calls a library for this on an x86 without F16C.
    magnitude = int32(bits & 0x7FFF)
    normal = _as_float(int32((magnitude << 13) + (112 << 23)))
    value = float32(magnitude) * float32(2.0**-24) if magnitude < 0x400 else normal
    return _as_float(int32(_as_bits(value) | (int32(bits) & -0x80000000)))


@_inlined
def _from_f32(bits):
    return _as_float(int32(bits))


@_inlined
def _to_bf16(value):
    bits = _as_bits(value)
    return int16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@_inlined
def _to_f16(value):
    return int16(_to_small_float(value, 10, -14)[0])


@_inlined
def _to_f32(value):
    return _as_bits(value)


@_inlined
def _to_int8(value):
    return _to_integer(value, -128, 127, 0)


@_inlined
def _to_int4(value):
    return _to_integer(value, -8, 7, 8)


@_inlined
def _to_fp8(value):
    magnitude = abs(value)
    clamped = _as_float(min(_as_bits(magnitude), _as_bits(float32(448))))
    bits, rounded = _to_small_float(clamped, 3, -6)
    return int32(bits | ((_as_bits(value) >> 24) & 0x80)), magnitude - rounded


_DECODE = {"BF16": _from_bf16, "F16": _from_f16, "F32": _from_f32}
_ENCODE = {"BF16": _to_bf16, "F16": _to_f16, "F32": _to_f32}
_ROUND = {"int8": _to_int8, "fp8": _to_fp8, "int4": _to_int4}


def _absmax_function(dtype: str) -> Callable[..., Any]:
    storage = _STORAGE[dtype]
    mask = 2 ** (storage.bitwidth - 1) - 1

    @_inlined
    def largest(source, start, count):
        found = storage(0)
        for i in range(count):
            found = max(found, storage(source[start + i] & mask))
        return found

    return largest  # type: ignore[no-any-return]


def _scale_function(dtype: str, scheme: Scheme) -> Callable[..., Any]:
    """Builds a function that returns the bits of a group's scale, or 0 if it is not finite."""
    largest, infinity = _absmax_function(dtype), _INFINITY[dtype]
    storage, unsigned = _STORAGE[dtype], _UNSIGNED[dtype]
    decode, encode, sign = _DECODE[dtype], _ENCODE[dtype], 2 ** (storage.bitwidth - 1)
    qmax, min_scale = scheme.qmax, MIN_SCALE[dtype]

    @_inlined
    def stored(scale):
        return encode(max(scale, float32(min_scale)))

    @_inlined
    def by_absmax(source, start, count):
        absmax = largest(source, start, count)
        return stored(decode(absmax) / float32(qmax)) if absmax < infinity else storage(0)

    @_inlined
    def signed(source, start, count):
        # As signed integers the positive weights are the largest, and as unsigned the negative.
        above, below = storage(0), unsigned(sign)
        for i in range(count):
            above = max(above, source[start + i])
            below = max(below, unsigned(source[start + i]))
        magnitude = storage(below - sign)
        absmax = max(above, magnitude)
        scale = stored(decode(absmax) * float32(0.125))
        return storage(scale | (sign * (above > magnitude))) if absmax < infinity else storage(0)

    @_inlined
    def top(k):
        return max(float32(qmax) - float32(CANDIDATE_STEP) * float32(int32(k)), float32(LAST_TOP))

    @_inlined
    def by_search(source, start, count):
        peaks = _peaks(source, start, count // PEAKS)
        for lane in range(count % PEAKS):
            weight = source[start + count // PEAKS * PEAKS + lane]
            peaks[lane] = max(peaks[lane], storage(weight & (sign - 1)))
        absmax = largest(peaks, 0, PEAKS)
        best = int32(2**31 - 1)
        for k in range(CANDIDATES):
            inverse = float32(1) / decode(stored(decode(absmax) / top(k)))
            unit, loss = float32(ERROR_UNITS) / top(k), int32(0)
            for lane in range(PEAKS):
                error = abs(_to_fp8(decode(peaks[lane]) * inverse)[1]) * unit
                whole = int32(_as_float(min(_as_bits(error), _as_bits(float32(MAX_ERROR)))))
                loss = int32(loss + int32(whole * whole))
            best = min(best, int32(loss * CANDIDATES + k))
        scale = stored(decode(absmax) / top(best % CANDIDATES))
        return scale if absmax < infinity else storage(0)

    rules = {"absmax": by_absmax, "signed": signed, "search": by_search}
    return rules[scale_rule(scheme)]  # type: ignore[no-any-return]


def finite_kernel(dtype: str) -> Any:
    """Builds a kernel `(source, count)` that returns 1 if every element is finite, else 0."""
    largest, infinity = _absmax_function(dtype), _INFINITY[dtype]

    def finite(source, count):
        return largest(source, 0, count) < infinity

    return numba.cfunc(int64(types.CPointer(_STORAGE[dtype]), int64), error_model="numpy")(finite)


def quantize_kernel(dtype: str, scheme: Scheme) -> Any:
    """Builds the kernel `(source, rows, columns, values, scales, sums)`.

    The kernel returns 1 if every element is finite, else 0, and adds the squared error and the
    squared norm to `sums`. It reads each row twice, the second time from the L1 cache.
    """
    scale_of = _scale_function(dtype, scheme)
    decode, round_to_type = _DECODE[dtype], _ROUND[scheme.weight_type]
    group_size, packs = scheme.group_size, scheme.bits == 4

    def quantize(source, rows, columns, values, scales, sums):
        width = group_size if group_size else columns
        groups = columns // width
        for row in range(rows):
            for group in range(row * groups, (row + 1) * groups):
                scales[group] = scale_of(source, group * width, width)
                if scales[group] == 0:
                    return 0
            row_error = row_norm = 0.0
            for group in range(row * groups, (row + 1) * groups):
                scale = decode(scales[group])
                inverse = float32(1) / scale
                error = norm = float32(0)
                if packs:
                    for j in range(width // 2):
                        i = group * (width // 2) + j
                        even = decode(source[2 * i]) * inverse
                        odd = decode(source[2 * i + 1]) * inverse
                        low, low_residual = round_to_type(even)
                        high, high_residual = round_to_type(odd)
                        values[i] = int8(low | (high << 4))
                        error = _add_square(_add_square(error, low_residual), high_residual)
                        norm = _add_square(_add_square(norm, even), odd)
                else:
                    for j in range(width):
                        i = group * width + j
                        value = decode(source[i]) * inverse
                        bits, residual = round_to_type(value)
                        values[i] = int8(bits)
                        error = _add_square(error, residual)
                        norm = _add_square(norm, value)
                row_error += float64(scale) * float64(scale) * error
                row_norm += float64(scale) * float64(scale) * norm
            sums[0] += row_error
            sums[1] += row_norm
        return 1

    stored, pointer = types.CPointer(_STORAGE[dtype]), types.CPointer
    signature = int64(stored, int64, int64, pointer(int8), stored, pointer(float64))
    return numba.cfunc(signature, error_model="numpy")(quantize)
