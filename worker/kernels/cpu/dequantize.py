"""Emitting LLVM IR that decodes quantized weights in registers.

A panel is `LANES` output features. Its codes are `[units, LANES]`, where a unit is one 8-bit code
or `STEP` 4-bit ones, so a vector holds the same input columns of each feature. Its scales and zero
points are `[groups, LANES]`.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from llvmlite import ir
from numba.core.cgutils import alloca_once_value, for_range, for_range_slice

from lora.kernels.simd import float8
from lora.kernels.simd.float16 import I16, I32
from lora.kernels.simd.vectors import I64, LANES, VECTOR, WORDS, Matrix, call, emits
from worker.kernels.cpu import avx2

STEP = 4  # The input columns that are decoded at once. Every group ends at a multiple of this
PREFETCH = 2048  # In bytes
SUM, UNIT = 0, 1  # The columns of `dot_row`'s `x_groups`


class Decoding(IntEnum):
    """How the CPU reads an `Encoding`. FP4 is read as a table."""

    INT4 = 0
    INT8 = 1
    FP8 = 2
    TABLE = 3
    # With these two, `dot_row` works in 16-bit fixed point (see `avx2`).
    FIXED_INT4 = 4
    FIXED_TABLE = 5


@emits
def dot_row(
    builder: Any, out: Matrix, x: Matrix, x_groups: Matrix, codes: Matrix, scales: Matrix,
    zeros: Matrix, row_scales: Matrix, table: Matrix, ends: Matrix, groups: Any, decoding: Any,
    count: Any,
) -> None:  # fmt: skip
    """Multiply one row by a panel, and store the first `count` results.

    `ends` has the column at which each group ends. A group's scale and zero point are applied once,
    to its sum. For that, `x_groups` has the sum of its inputs. In fixed point it also has their
    unit, and the bits of `x` are int16 in the order of `avx2`'s pairs.
    """
    for own in _each_decoding(builder, decoding):
        total, start = alloca_once_value(builder, VECTOR(None)), alloca_once_value(builder, I64(0))
        with for_range(builder, groups) as group:
            stop = builder.sext(builder.load(ends.address(0, group.index), typ=I32), I64)
            operands = builder, own, x, codes, table, builder.load(start), stop
            if own >= Decoding.FIXED_INT4:
                dot = builder.fmul(_fixed_dot(*operands), x_groups.broadcast(group.index, UNIT))
            else:
                dot = _float_dot(*operands)
            if own not in (Decoding.FP8, Decoding.TABLE, Decoding.FIXED_TABLE):
                shift = _minus_zeros(builder, zeros, group.index)
                dot = _multiply_add(builder, shift, x_groups.broadcast(group.index, SUM), dot)
            _add(builder, total, dot, scales.load(group.index, 0))
            builder.store(stop, start)
        out.store(0, 0, builder.fmul(builder.load(total), row_scales.load(0, 0)), count)


def _float_dot(
    builder: Any, decoding: Decoding, x: Matrix, codes: Matrix, table: Matrix, start: Any, stop: Any
) -> Any:
    # Several sums, so that a multiply-add does not wait for the one before it.
    factors = _factors(decoding)[: STEP if decoding is Decoding.INT4 else 2]
    sums = [alloca_once_value(builder, VECTOR(None)) for _ in factors]
    with for_range_slice(builder, start, stop, I64(STEP)) as (k, _):
        for i, values in enumerate(_decode(builder, decoding, codes, k, table)):
            _add(builder, sums[i % len(sums)], values, x.broadcast(0, builder.add(k, I64(i))))
    total = builder.fmul(builder.load(sums[0]), VECTOR(factors[0]))
    for other, factor in zip(sums[1:], factors[1:], strict=True):
        total = _multiply_add(builder, builder.load(other), VECTOR(factor), total)
    return total


def _fixed_dot(
    builder: Any, decoding: Decoding, x: Matrix, codes: Matrix, table: Matrix, start: Any, stop: Any
) -> Any:
    total = alloca_once_value(builder, VECTOR(None))
    # Two columns take a row of the panel's bytes, and one element of `x`.
    first, end = (builder.lshr(k, I64(1)) for k in (start, stop))
    with for_range_slice(builder, first, end, I64(STEP // 2)) as (row, _):
        packed = _load_units(codes, row)
        if decoding is Decoding.FIXED_INT4:
            weights = avx2.code_pairs(builder, packed)
        else:
            weights = avx2.digit_pairs(builder, packed, table, 0)
        inputs = [
            builder.bitcast(x.broadcast(0, builder.add(row, I64(i))), avx2.PAIRS) for i in range(2)
        ]
        dot = builder.sitofp(avx2.dot(builder, weights, inputs), VECTOR)
        builder.store(builder.fadd(builder.load(total), dot), total)
    return builder.load(total)


@emits
def unpack_group(
    builder: Any, out: Matrix, codes: Matrix, scales: Matrix, zeros: Matrix, row_scales: Matrix,
    table: Matrix, group: Any, start: Any, stop: Any, decoding: Any,
) -> None:  # fmt: skip
    """Write a panel's columns `start:stop`, which are in `group`, to `out`'s rows as float32."""
    scale = builder.fmul(scales.load(group, 0), row_scales.load(0, 0))
    shift = builder.fmul(scale, _minus_zeros(builder, zeros, group))
    for own in _each_decoding(builder, decoding):
        by_column = [builder.fmul(scale, VECTOR(factor)) for factor in _factors(own)]
        with for_range_slice(builder, start, stop, I64(STEP)) as (k, _):
            for i, values in enumerate(_decode(builder, own, codes, k, table)):
                row = builder.add(builder.sub(k, start), I64(i))
                out.store(row, 0, _multiply_add(builder, values, by_column[i], shift))


def _each_decoding(builder: Any, decoding: Any) -> Iterator[Decoding]:
    for own in Decoding:
        if avx2.IS_USED or own < Decoding.FIXED_INT4:
            with builder.if_then(builder.icmp_signed("==", decoding, I64(int(own)))):
                yield own


def _multiply_add(builder: Any, *operands: Any) -> Any:
    return call(builder, "llvm.fmuladd.v16f32", VECTOR, *operands)


def _add(builder: Any, total: Any, *factors: Any) -> None:
    builder.store(_multiply_add(builder, *factors, builder.load(total)), total)


def _minus_zeros(builder: Any, zeros: Matrix, group: Any) -> Any:
    return builder.sitofp(builder.neg(builder.zext(zeros.load_bytes(group, LANES), WORDS)), VECTOR)


def _factors(decoding: Decoding) -> list[float]:
    """What `_decode`'s vectors must be multiplied by. Leaving that to the scale saves a shift."""
    if decoding in (Decoding.INT4, Decoding.FIXED_INT4):
        return [16.0**-i for i in range(STEP)]
    is_digit = avx2.IS_USED and decoding in (Decoding.TABLE, Decoding.FIXED_TABLE)
    return [2.0**-16 if is_digit else 1.0] * STEP


def _load_units(codes: Matrix, row: Any) -> Any:
    codes.prefetch(row, PREFETCH)
    return codes.load_bytes(row, 2 * LANES)


def _decode(builder: Any, decoding: Decoding, codes: Matrix, k: Any, table: Matrix) -> list[Any]:
    """Emit the float32 vectors of the columns `k : k + STEP`, with no scale and no zero point."""
    if decoding in (Decoding.INT8, Decoding.FP8):
        codes.prefetch(k, PREFETCH)
        rows = [codes.load_bytes(builder.add(k, I64(i)), LANES) for i in range(STEP)]
        if decoding is Decoding.FP8:
            return [float8.widen_unscaled(builder, row) for row in rows]
        return [builder.sitofp(builder.zext(row, WORDS), VECTOR) for row in rows]
    packed = _load_units(codes, builder.lshr(k, I64(1)))
    is_table = decoding in (Decoding.TABLE, Decoding.FIXED_TABLE)
    if is_table and avx2.IS_USED:

        def digits(digit: int) -> list[Any]:
            words = avx2.columns(builder, avx2.digit_pairs(builder, packed, table, digit))
            return [builder.sitofp(own, VECTOR) for own in words]

        if decoding is Decoding.FIXED_TABLE:
            return digits(0)
        both = zip(digits(0), digits(1), strict=True)
        return [_multiply_add(builder, low, VECTOR(1 / avx2.DIGIT), high) for high, low in both]
    packed = avx2.unswapped(builder, packed) if avx2.IS_USED else packed
    units = builder.zext(builder.bitcast(packed, ir.VectorType(I16, LANES)), WORDS)
    fields = [builder.and_(units, WORDS(15 << 4 * i)) for i in range(STEP)]
    if not is_table:
        return [builder.sitofp(field, VECTOR) for field in fields]
    levels = builder.bitcast(table.load_bytes(0, 64), VECTOR)
    return [_look_up(builder, builder.lshr(f, WORDS(4 * i)), levels) for i, f in enumerate(fields)]


def _look_up(builder: Any, codes: Any, levels: Any) -> Any:
    """LLVM turns this into one permutation where the CPU has that."""
    values = VECTOR(ir.Undefined)
    for lane in map(I32, range(LANES)):
        level = builder.extract_element(levels, builder.extract_element(codes, lane))
        values = builder.insert_element(values, level, lane)
    return values
