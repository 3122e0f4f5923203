"""Emitting LLVM IR that converts between float32 and the two 16-bit float types.

`widen_*` converts a vector of 16-bit patterns to float32. `to_*` rounds one float32 to the nearest
16-bit value, and returns its bits.
"""

import platform
from typing import Any

from llvmlite import ir

from lora.kernels.simd.jit import FEATURES

FLOAT, HALF, I16, I32 = ir.FloatType(), ir.HalfType(), ir.IntType(16), ir.IntType(32)

# Whether the CPU converts float16 in hardware. If not, the conversion is done with bit operations,
# because LLVM would call a library function that Numba cannot link.
HAS_FLOAT16 = "+f16c" in FEATURES or platform.machine() in ("aarch64", "arm64")
EXTRA_BITS = 13  # float32 has this many more mantissa bits than float16
EXTRA_BIAS = 112  # float32's exponent bias minus float16's
INFINITY, HALF_INFINITY, HALF_NAN = 0x7F800000, 0x7C00, 0x7E00


def widen_bfloat16(builder: Any, values: Any) -> Any:
    words, floats = (ir.VectorType(kind, values.type.count) for kind in (I32, FLOAT))
    return builder.bitcast(builder.shl(builder.zext(values, words), words(16)), floats)


def widen_float16(builder: Any, values: Any) -> Any:
    halves, words, floats = (ir.VectorType(k, values.type.count) for k in (HALF, I32, FLOAT))
    if HAS_FLOAT16:
        return builder.fpext(builder.bitcast(values, halves), floats)
    bits = builder.sext(values, words)
    sign, magnitude = builder.and_(bits, words(-(2**31))), builder.and_(bits, words(0x7FFF))
    moved = builder.shl(magnitude, words(EXTRA_BITS))
    scaled = builder.fmul(builder.bitcast(moved, floats), floats(2.0**EXTRA_BIAS))
    is_finite = builder.icmp_signed("<", magnitude, words(HALF_INFINITY))
    wide = builder.select(
        is_finite, builder.bitcast(scaled, words), builder.or_(moved, words(INFINITY))
    )
    return builder.bitcast(builder.or_(wide, sign), floats)


def to_bfloat16(builder: Any, value: Any) -> Any:
    return builder.trunc(rounded(builder, builder.bitcast(value, I32), 16), I16)


def to_float16(builder: Any, value: Any) -> Any:
    if HAS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, HALF), I16)
    bits = builder.bitcast(value, I32)
    magnitude = builder.and_(bits, I32(0x7FFFFFFF))
    # The subnormal case. The spacing of float32 values at 0.5 equals that of float16 subnormals, so
    # adding 0.5 does the rounding and leaves the result in the low bits.
    result = builder.bitcast(builder.fadd(builder.bitcast(magnitude, FLOAT), FLOAT(0.5)), I32)
    normal = rounded(builder, builder.sub(magnitude, I32(EXTRA_BIAS << 23)), EXTRA_BITS)
    for threshold, narrow in (
        ((EXTRA_BIAS + 1) << 23, normal),
        ((EXTRA_BIAS + 31) << 23, I32(HALF_INFINITY)),
        (INFINITY + 1, I32(HALF_NAN)),
    ):
        result = builder.select(
            builder.icmp_signed(">=", magnitude, I32(threshold)), narrow, result
        )
    sign = builder.and_(builder.lshr(bits, I32(16)), I32(0x8000))
    return builder.trunc(builder.or_(result, sign), I16)


def rounded(builder: Any, bits: Any, dropped: int) -> Any:
    """Emit `bits >> dropped`, rounded to nearest with ties to even."""
    is_odd = builder.and_(builder.lshr(bits, I32(dropped)), I32(1))
    nudge = builder.add(is_odd, I32((1 << dropped - 1) - 1))
    return builder.lshr(builder.add(bits, nudge), I32(dropped))
