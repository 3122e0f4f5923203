"""Products with quantized weights in Triton, which stay packed in memory.

Few rows are bound by memory, so their kernel decodes the weight as it multiplies. Many rows are
bound by arithmetic, so for them the weight is unpacked into scratch memory for cuBLAS.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kernels.gpu.small_floats import widen
from worker.kernels.quantized import Encoding, QuantizedWeight

FEW_ROWS = 64
BLOCK_OUTPUTS, BLOCK_INPUTS = 64, 64
PROGRAMS = 512  # The inputs are split until a launch has about this many programs
FP4, FP8 = tl.constexpr(int(Encoding.FP4)), tl.constexpr(int(Encoding.FP8))


def linear(x: Tensor, weight: QuantizedWeight) -> Tensor:
    rows, (outputs, inputs) = len(x), weight.shape
    across, blocks = triton.cdiv(outputs, BLOCK_OUTPUTS), triton.cdiv(inputs, BLOCK_INPUTS)
    if rows > FEW_ROWS:
        dense = x.new_empty(outputs, inputs)
        _unpack_weight[across, blocks](dense, *_tensors(weight), **_sizes(weight))
        return torch.nn.functional.linear(x, dense)
    span = triton.cdiv(blocks, min(8, triton.cdiv(PROGRAMS, across)))
    splits, y = triton.cdiv(blocks, span), x.new_empty(rows, outputs)
    partials = y if splits == 1 else y.new_empty((splits, rows, outputs), dtype=torch.float32)
    _quantized_linear[1, across, splits](
        partials, x.contiguous(), None, rows, *_tensors(weight), **_sizes(weight),
        span=span * BLOCK_INPUTS, block_rows=16 if rows <= 16 else FEW_ROWS,
    )  # fmt: skip
    if splits > 1:
        _sum_splits[(triton.cdiv(y.numel(), 1024),)](y, partials, y.numel(), splits, block=1024)
    return y


def grouped_linear(x: Tensor, weight: QuantizedWeight, tiles: Tensor, height: int) -> Tensor:
    _, outputs, inputs = weight.shape
    y = x.new_empty(len(x), outputs)
    _quantized_linear[len(tiles), triton.cdiv(outputs, BLOCK_OUTPUTS), 1](
        y, x, tiles, len(x), *_tensors(weight), **_sizes(weight), span=inputs, block_rows=height
    )
    return y


def _tensors(w: QuantizedWeight) -> tuple[Tensor | None, ...]:
    return w.codes, w.scales, w.row_scales, w.zeros, w.levels, w.group_index


def _sizes(weight: QuantizedWeight) -> dict[str, Any]:
    is_regular = weight.group_index is None
    return {
        "outputs": weight.shape[-2], "inputs": weight.inputs, "groups": weight.scales.shape[-2],
        "group_size": weight.group_size, "encoding": int(weight.encoding),
        "bits": weight.encoding.bits, "block_outputs": BLOCK_OUTPUTS,
        "block_inputs": BLOCK_INPUTS,
        "block_run": math.gcd(weight.group_size, BLOCK_INPUTS) if is_regular else 1,
    }  # fmt: skip


@triton.jit
def _dequantize(
    expert: tl.tensor, j: tl.tensor, col: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    row_scales: tl.tensor, zeros: tl.tensor, levels: tl.tensor, group_index: tl.tensor,
    outputs: tl.constexpr, inputs: tl.constexpr, groups: tl.constexpr, group_size: tl.constexpr,
    encoding: tl.constexpr, bits: tl.constexpr, block_inputs: tl.constexpr, run: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The float32 block of an expert's weight at the rows `j` and from the column `col`.

    `run` consecutive columns share a scale. Past the weight's edges the values are only finite.
    """
    row_bytes: tl.constexpr = (inputs * bits + 7) // 8
    rows, is_row = expert * outputs + j, j[:, None] < outputs
    byte = (col // block_inputs) * (block_inputs * bits // 8)
    byte += tl.arange(0, block_inputs * bits // 8)[None, :]
    code = tl.load(codes + rows[:, None] * row_bytes + byte, is_row & (byte < row_bytes), other=0)
    if bits == 4:
        code = tl.interleave(code & 15, code >> 4)
    code = tl.reshape(code, (j.shape[0], block_inputs // run, run))

    first = col + tl.arange(0, block_inputs // run) * run
    group = first // group_size
    if group_index is not None:
        group = tl.load(group_index + expert * inputs + first, first < inputs, other=0)
    at = (expert * groups + group[None, :]) * outputs + j[:, None]
    inside = is_row & (first[None, :] < inputs)
    if levels is not None:
        values = tl.load(levels + expert * 16 + code.to(tl.int32))
    elif encoding == FP4 or encoding == FP8:  # noqa: SIM109
        values = widen(code, bits).to(tl.float32)
    elif zeros is not None:
        values = (
            code.to(tl.float32) - tl.load(zeros + at, inside, other=0).to(tl.float32)[:, :, None]
        )
    else:
        values = code.to(tl.float32) - (1 << bits - 1)
    scale = tl.load(scales + at, inside, other=0).to(tl.float32)
    scale *= tl.load(row_scales + rows[:, None], is_row, other=0)
    return tl.reshape(values * scale[:, :, None], (j.shape[0], block_inputs))


@triton.jit(do_not_specialize=["total_rows"])
def _quantized_linear(
    y: tl.tensor, x: tl.tensor, tiles: tl.tensor, total_rows: int, codes: tl.tensor,
    scales: tl.tensor, row_scales: tl.tensor, zeros: tl.tensor, levels: tl.tensor,
    group_index: tl.tensor, outputs: tl.constexpr, inputs: tl.constexpr, groups: tl.constexpr,
    group_size: tl.constexpr, encoding: tl.constexpr, bits: tl.constexpr,
    block_outputs: tl.constexpr, block_inputs: tl.constexpr, block_run: tl.constexpr,
    span: tl.constexpr, block_rows: tl.constexpr,
) -> None:  # fmt: skip
    """Each program multiplies a tile's `span` input columns. `y` has a matrix for each span."""
    expert, first, count = tl.zeros((), tl.int64), 0, total_rows
    if tiles is not None:
        tile = tiles + 3 * tl.program_id(0)
        expert, first, count = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    if count == 0:
        return
    i, split = tl.arange(0, block_rows)[:, None], tl.program_id(2)
    j = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    rows = (first + i).to(tl.int64)
    total = tl.zeros((block_rows, block_outputs), tl.float32)
    for offset in range(0, span, block_inputs):
        col = split * span + offset
        k = col + tl.arange(0, block_inputs)[None, :]
        x_block = tl.load(x + rows * inputs + k, mask=(i < count) & (k < inputs), other=0)
        weights = _dequantize(
            expert, j, col, codes, scales, row_scales, zeros, levels, group_index, outputs, inputs,
            groups, group_size, encoding, bits, block_inputs, block_run,
        )  # fmt: skip
        total = tl.dot(x_block, tl.trans(weights.to(x_block.dtype)), total, input_precision="ieee")
    at = (split * total_rows + rows) * outputs + j[None, :]
    tl.store(y + at, total, mask=(i < count) & (j[None, :] < outputs))


@triton.jit(do_not_specialize=["size"])
def _sum_splits(
    y: tl.tensor, partials: tl.tensor, size: int, splits: tl.constexpr, block: tl.constexpr
) -> None:
    i, total = tl.program_id(0) * block + tl.arange(0, block), tl.zeros((block,), tl.float32)
    for split in tl.static_range(splits):
        total += tl.load(partials + split * size + i, mask=i < size, other=0)
    tl.store(y + i, total, mask=i < size)


@triton.jit
def _unpack_weight(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, row_scales: tl.tensor, zeros: tl.tensor,
    levels: tl.tensor, group_index: tl.tensor, outputs: tl.constexpr, inputs: tl.constexpr,
    groups: tl.constexpr, group_size: tl.constexpr, encoding: tl.constexpr,
    bits: tl.constexpr, block_outputs: tl.constexpr, block_inputs: tl.constexpr,
    block_run: tl.constexpr,
) -> None:  # fmt: skip
    j = tl.program_id(0) * block_outputs + tl.arange(0, block_outputs)
    col = tl.program_id(1) * block_inputs
    weights = _dequantize(
        tl.zeros((), tl.int64), j, col, codes, scales, row_scales, zeros, levels, group_index,
        outputs, inputs, groups, group_size, encoding, bits, block_inputs, block_run,
    )  # fmt: skip
    rows, k = j[:, None].to(tl.int64), col + tl.arange(0, block_inputs)[None, :]
    tl.store(out + rows * inputs + k, weights, mask=(rows < outputs) & (k < inputs))
