"""Emitting LLVM IR for 4-bit weights in 16-bit fixed point, for CPUs with AVX2 and no AVX-512.

AVX-512 looks 16 floats up in one instruction, but AVX2 can only look bytes up. And it multiplies
16-bit integers twice as fast as floats, with no conversion for each weight.

The functions take one row of a panel's 4-bit units (see `dequantize`). "Pairs" are two vectors with
two int16 for each output feature: the first has the columns 0 and 2, and the second has 1 and 3.
"""

from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from lora.kernels.simd.float16 import I16, I32
from lora.kernels.simd.jit import FEATURES
from lora.kernels.simd.vectors import LANES, WORDS, Matrix, call

IS_USED = "+avx2" in FEATURES and "+avx512f" not in FEATURES
PAIRS = ir.VectorType(I16, 2 * LANES)
# The largest digit of a level, and the largest input. Four of their products fit an int32.
DIGIT, LARGEST_INPUT = 2.0**14, 2.0**15 - 1
# AVX2 interleaves bytes within each half of a vector. So a row of units is stored with its middle
# quarters swapped, and the pairs come out in order. Swapping again undoes it.
SWAPPED = [*range(8), *range(16, 24), *range(8, 16), *range(24, 32)]


def digit_table(levels: Tensor) -> tuple[Tensor, float]:
    """Write `[experts, 16]` levels in two digits. Returns their bytes, and the first's unit."""
    unit = 2 ** float(levels.abs().max().log2().ceil()) / DIGIT
    first = (levels / unit).round()
    second = ((levels / unit - first) * DIGIT).round()
    digits = torch.stack([first, second], dim=1).short().view(torch.uint8)
    return digits.unflatten(2, (16, 2)).mT.flatten(1), unit  # low bytes, then high bytes


def unswapped(builder: Any, packed: Any) -> Any:
    return _shuffle(builder, packed, packed, SWAPPED)


def code_pairs(builder: Any, packed: Any) -> list[Any]:
    return [_interleave(builder, own, own.type(None)) for own in _nibbles(builder, packed)]


def digit_pairs(builder: Any, packed: Any, table: Matrix, digit: int) -> list[Any]:
    """One digit of each code's level."""

    def look_up(codes: Any, row: int) -> Any:
        entries = table.load_bytes(2 * digit + row, 16)
        twice = _shuffle(builder, entries, entries, [*range(16)] * 2)
        return call(builder, "llvm.x86.avx2.pshuf.b", codes.type, twice, codes)

    nibbles = _nibbles(builder, packed)
    return [_interleave(builder, look_up(own, 0), look_up(own, 1)) for own in nibbles]


def columns(builder: Any, pairs: list[Any]) -> list[Any]:
    """The int32 vectors of the four columns, times 2**16."""
    words = [builder.bitcast(pair, WORDS) for pair in pairs]
    firsts = [builder.shl(own, WORDS(16)) for own in words]
    return firsts + [builder.and_(own, WORDS(-(2**16))) for own in words]


def dot(builder: Any, weights: list[Any], inputs: list[Any]) -> Any:
    """The int32 sum over the four columns. Both operands are pairs."""

    def products(a: Any, b: Any, first: int) -> Any:
        """For half of the output features, which is as much as one instruction takes."""
        halves = (_shuffle(builder, own, own, [*range(first, first + LANES)]) for own in (a, b))
        return call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, LANES // 2), *halves)

    low, high = (builder.add(*map(products, weights, inputs, [at, at])) for at in (0, LANES))
    return _shuffle(builder, low, high, [*range(LANES)])


def _nibbles(builder: Any, packed: Any) -> list[Any]:
    return [builder.and_(packed, packed.type(15)), builder.lshr(packed, packed.type(4))]


def _interleave(builder: Any, low: Any, high: Any) -> Any:
    index = [at + operand for at in SWAPPED for operand in (0, 32)]
    return builder.bitcast(_shuffle(builder, low, high, index), PAIRS)


def _shuffle(builder: Any, a: Any, b: Any, index: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(index))(index))
