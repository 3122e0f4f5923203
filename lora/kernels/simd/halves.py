"""LLVM IR that widens vectors of 16-bit floats, and rounds one float32 to the nearest of them."""

import platform
from typing import Any

from llvmlite import ir

from lora.kernels.simd.jit import FEATURES

FLOAT, HALF, I16, I32 = ir.FloatType(), ir.HalfType(), ir.IntType(16), ir.IntType(32)

# Without the instruction, LLVM would call a library function that Numba cannot link.
HAS_FLOAT16 = "+f16c" in FEATURES or platform.machine() in ("aarch64", "arm64")
EXTRA_BITS = 13  # of float32's fraction, over float16's
EXTRA_BIAS = 112  # and of its exponent
INFINITY, HALF_INFINITY, HALF_NAN = 0x7F800000, 0x7C00, 0x7E00


def widen_bfloat16(builder: Any, values: Any) -> Any:
    words, floats = (ir.VectorType(kind, values.type.count) for kind in (I32, FLOAT))
    return builder.bitcast(builder.shl(builder.zext(values, words), words(16)), floats)


def widen_float16(builder: Any, values: Any) -> Any:
    halves, words, floats = (ir.VectorType(k, values.type.count) for k in (HALF, I32, FLOAT))
    if HAS_FLOAT16:
        return builder.fpext(builder.bitcast(values, halves), floats)
    bits = builder.sext(values, words)
    sign, size = builder.and_(bits, words(-(2**31))), builder.and_(bits, words(0x7FFF))
    moved = builder.shl(size, words(EXTRA_BITS))
    scaled = builder.fmul(builder.bitcast(moved, floats), floats(2.0**EXTRA_BIAS))
    is_finite = builder.icmp_signed("<", size, words(HALF_INFINITY))
    wide = builder.select(
        is_finite, builder.bitcast(scaled, words), builder.or_(moved, words(INFINITY))
    )
    return builder.bitcast(builder.or_(wide, sign), floats)


def to_bfloat16(builder: Any, value: Any) -> Any:
    return builder.trunc(_rounded(builder, builder.bitcast(value, I32), 16), I16)


def to_float16(builder: Any, value: Any) -> Any:
    if HAS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, HALF), I16)
    bits = builder.bitcast(value, I32)
    size = builder.and_(bits, I32(0x7FFFFFFF))
    # Beside 0.5, a float32's last bit is worth float16's least step, so the sum does the rounding.
    result = builder.bitcast(builder.fadd(builder.bitcast(size, FLOAT), FLOAT(0.5)), I32)
    normal = _rounded(builder, builder.sub(size, I32(EXTRA_BIAS << 23)), EXTRA_BITS)
    for least, narrow in (
        ((EXTRA_BIAS + 1) << 23, normal),
        ((EXTRA_BIAS + 31) << 23, I32(HALF_INFINITY)),
        (INFINITY + 1, I32(HALF_NAN)),
    ):
        result = builder.select(builder.icmp_signed(">=", size, I32(least)), narrow, result)
    sign = builder.and_(builder.lshr(bits, I32(16)), I32(0x8000))
    return builder.trunc(builder.or_(result, sign), I16)


def _rounded(builder: Any, bits: Any, dropped: int) -> Any:
    """`bits >> dropped`, to the nearest and on a tie to the even."""
    is_odd = builder.and_(builder.lshr(bits, I32(dropped)), I32(1))
    nudge = builder.add(is_odd, I32((1 << dropped - 1) - 1))
    return builder.lshr(builder.add(bits, nudge), I32(dropped))
