"""FP8 (E4M3) and FP4 (E2M1) as bit operations, since Triton has FP8 only from sm_89 on."""

import triton
import triton.language as tl

from worker.kernels import quantized

FP8_MAX = tl.constexpr(quantized.FP8_MAX)


@triton.jit
def widen(codes: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """The float16 values of FP8 or FP4 codes. Moving the fields gets subnormals right too."""
    codes = codes.to(tl.uint16)
    if bits == 8:
        moved, gain = (codes & 0x80) << 8 | (codes & 0x7F) << 7, 256.0
    else:
        moved, gain = (codes & 8) << 12 | (codes & 7) << 9, 16384.0
    return moved.to(tl.uint16).to(tl.float16, bitcast=True) * gain


@triton.jit
def load_kv(at: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    values = tl.load(at, mask=mask, other=0)
    if values.dtype == tl.uint8:
        values = widen(values, 8).to(tl.float32).to(dtype)
    return values


@triton.jit
def store(at: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Like `tl.store`. To bytes, it writes the nearest FP8 within ±448."""
    if at.dtype.element_ty == tl.uint8:
        values = values.to(tl.float32)
        size = tl.minimum(tl.abs(values), FP8_MAX)
        # Adding a power of two at which float32 values are spaced as FP8's are does the rounding.
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 121)
        large = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
        steps = (size + large).to(tl.int32, bitcast=True) & 31
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        tl.store(at, (((exponent - 121) << 3) + steps | sign).to(tl.uint8), mask=mask)
    else:
        tl.store(at, values, mask=mask)
