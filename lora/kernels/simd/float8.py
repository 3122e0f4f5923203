"""Emitting LLVM IR that converts between float32 and FP8 (E4M3)."""

from typing import Any

from llvmlite import ir

from lora.kernels.simd.float16 import FLOAT, I16, I32, rounded, widen_float16

I8 = ir.IntType(8)
MAX_BITS = 0x43E00000  # 448 as a float32
EXTRA_BITS, EXTRA_BIAS = 20, 120  # float32's mantissa bits and exponent bias, minus FP8's
GAIN = 256.0  # 2 to the power of float16's exponent bias minus FP8's


def widen_unscaled(builder: Any, codes: Any) -> Any:
    """Convert a vector of bytes to float32, divided by `GAIN`.

    The fields are moved to their places in a float16, which gets subnormals right too.
    """
    halves = ir.VectorType(I16, codes.type.count)
    moved = builder.shl(builder.sext(codes, halves), halves(7))
    return widen_float16(builder, builder.and_(moved, halves(~0x4000)))


def widen_float8(builder: Any, codes: Any) -> Any:
    values = widen_unscaled(builder, codes)
    return builder.fmul(values, values.type(GAIN))


def to_float8(builder: Any, value: Any) -> Any:
    """Round one float32 to the nearest FP8 within ±448, and return its bits."""
    bits = builder.bitcast(value, I32)
    magnitude = builder.and_(bits, I32(0x7FFFFFFF))
    is_within = builder.icmp_signed("<", magnitude, I32(MAX_BITS))
    magnitude = builder.select(is_within, magnitude, I32(MAX_BITS))
    # At 2**14, float32 values are spaced as FP8's subnormals are, so adding it does the rounding.
    small = builder.bitcast(builder.fadd(builder.bitcast(magnitude, FLOAT), FLOAT(2.0**14)), I32)
    normal = rounded(builder, builder.sub(magnitude, I32(EXTRA_BIAS << 23)), EXTRA_BITS)
    is_normal = builder.icmp_signed(">=", magnitude, I32(EXTRA_BIAS + 1 << 23))
    sign = builder.and_(builder.lshr(bits, I32(24)), I32(0x80))
    return builder.trunc(builder.or_(builder.select(is_normal, normal, small), sign), I8)
