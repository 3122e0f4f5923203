"""Products with quantized weights on the CPU, which stay packed in memory.

A few rows are each multiplied as the codes are decoded. For more rows, a block of the weight that
fits the L1 cache is decoded once, and is then multiplied like any other.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.functional import pad

from lora.kernels.simd import float8
from lora.kernels.simd.jit import Array, as_array, inline, next_task, serial, task_counter, threaded
from lora.kernels.simd.microkernel import TILE_COLS, multiply
from lora.kernels.simd.vectors import LANES, View, from_bits, subview, view
from worker.kernels.cpu import avx2
from worker.kernels.cpu.dequantize import STEP, SUM, UNIT, Decoding, dot_row, unpack_group
from worker.kernels.quantized import FP4_LEVELS, Encoding, QuantizedWeight, pack_codes, unpack_codes

TASK_COLS, FEW_ROWS = 96, 3
BLOCK_DEPTH = 6144 // TILE_COLS  # The input columns of a decoded block
SMALLEST_PEAK = np.float32(1e-30).view(np.int32)  # Keeps the inverse of a unit finite


class PackedCodes(NamedTuple):
    """A `QuantizedWeight` in panels (see `dequantize`), with each group's columns together.

    Every array's first dimension is the expert. The next, if it has more than two, is the panel.
    """

    codes: Array
    scales: Array
    zeros: Array  # If all are equal, there is only one vector
    row_scales: Array
    table: Array
    ends: Array  # [experts, groups]: the packed column at which each group ends
    order: Array  # [experts, packed columns]: each one's input, or -1. Empty if they are the same
    decoding: int
    outputs: int


def pack(weight: QuantizedWeight) -> PackedCodes:
    def panels(by_output: Tensor) -> Array:
        padded = pad(by_output, (0, -by_output.shape[-1] % LANES))
        return as_array(padded.unflatten(2, (-1, LANES)).transpose(1, 2).contiguous())

    weight = weight if len(weight.shape) == 3 else QuantizedWeight.stack([weight])
    (experts, outputs, inputs), encoding = weight.shape, weight.encoding
    index, codes = weight.group_index, weight.codes
    if index is None:
        index = (torch.arange(inputs) // weight.group_size).expand(experts, -1)
    ends, order = _sort_by_group(index.long(), weight.scales.shape[1])
    if torch.equal(order, torch.arange(inputs).expand(experts, -1)):
        order = order[:, :0]
    else:
        moved = (
            unpack_codes(own, encoding.bits)[:, at] for own, at in zip(codes, order, strict=True)
        )
        codes = torch.stack([pack_codes(own, encoding.bits) for own in moved])
    decoding, table, gain = _decoding(weight)
    is_integer = encoding in (Encoding.INT4, Encoding.INT8)
    common_zero = torch.full((1, 1, LANES), encoding.middle * is_integer, dtype=torch.uint8)
    units = panels((codes.view(torch.int16) if encoding.bits == 4 else codes).mT).view(np.uint8)
    is_swapped = avx2.IS_USED and encoding.bits == 4
    return PackedCodes(
        codes=units.take(avx2.SWAPPED, axis=-1) if is_swapped else units,
        scales=panels(weight.scales),
        zeros=panels(common_zero if weight.zeros is None else weight.zeros),
        row_scales=panels(weight.row_scales[:, None] * gain),
        table=as_array(table),
        ends=as_array(ends.int()),
        order=as_array(order.int().contiguous()),
        decoding=int(decoding),
        outputs=outputs,
    )


def _decoding(weight: QuantizedWeight) -> tuple[Decoding, Tensor, float]:
    """The decoding, each expert's 64 bytes of levels for it, and the factor that it leaves out."""
    experts, encoding, levels = len(weight.codes), weight.encoding, weight.levels
    is_fixed, no_table = avx2.IS_USED and not weight.exact, weight.codes.new_zeros(experts, 64)
    if encoding is Encoding.FP4:
        levels = torch.tensor([FP4_LEVELS] * experts)
    if levels is not None and avx2.IS_USED:
        return Decoding.FIXED_TABLE if is_fixed else Decoding.TABLE, *avx2.digit_table(levels)
    if levels is not None:
        return Decoding.TABLE, levels.view(torch.uint8), 1
    if encoding is Encoding.INT4 and is_fixed:
        return Decoding.FIXED_INT4, no_table, 1
    return Decoding[encoding.name], no_table, float8.GAIN if encoding is Encoding.FP8 else 1


def _sort_by_group(index: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """`PackedCodes.ends` and `order`. Each group is padded to a multiple of `STEP` columns."""
    sizes = index.new_zeros(len(index), groups).scatter_add_(1, index, torch.ones_like(index))
    padding = -sizes % STEP
    ends, (sorted_index, columns) = (sizes + padding).cumsum(1), index.sort(stable=True)
    places = torch.arange(index.shape[1]) + (padding.cumsum(1) - padding).gather(1, sorted_index)
    return ends, index.new_full((len(index), int(ends.max())), -1).scatter_(1, places, columns)


@threaded
def product(threads: int, *arguments: Any) -> None:
    """Takes `y`, `x`, the tiles of `grouped_linear`, and the fields of `PackedCodes`."""
    counter = task_counter()
    for _ in prange(threads):
        _tasks(counter, *arguments)


@serial
def _tasks(
    counter: Array, y: Array, x: Array, tiles: Array, codes: Array, scales: Array, zeros: Array,
    row_scales: Array, table: Array, ends: Array, order: Array, decoding: int, outputs: int,
) -> None:  # fmt: skip
    """Run tasks until none is left. A task multiplies one tile by `TASK_COLS` output features."""
    across, arrays = math.ceil(outputs / TASK_COLS), (codes, scales, zeros, row_scales)
    block = np.empty((BLOCK_DEPTH, TILE_COLS), np.float32)
    gathered = np.empty((tiles[:, 2].max(), order.shape[1]), np.float32)
    x_groups = np.empty((FEW_ROWS, ends.shape[1], 2), np.float32)
    fixed = np.empty((FEW_ROWS, codes.shape[2] * STEP // 2), np.float32)
    is_fixed, prepared = decoding >= Decoding.FIXED_INT4.value, -1
    while True:
        task = next_task(counter)
        if task >= across * len(tiles):
            return
        (expert, row, count), first = tiles[task // across], task % across * TASK_COLS
        inputs = gathered[:count] if order.size else x[row : row + count]
        if prepared != task // across:  # A thread's tasks are in order of their tiles
            prepared = task // across
            _gather(gathered, x[row : row + count], order[expert])
            for i in range(count if count <= FEW_ROWS else 0):
                if is_fixed:
                    _to_fixed_point(fixed[i].view(np.int16), x_groups[i], inputs[i], ends[expert])
                else:
                    _sum_groups(x_groups[i], inputs[i], ends[expert])
        out, levels = view(y, row * outputs, outputs), view(table, expert * 64, 16)
        weight = arrays, expert, levels, ends[expert], decoding
        last = min(first + TASK_COLS, outputs)
        if count <= FEW_ROWS:
            rows = fixed[:count] if is_fixed else inputs
            _multiply_rows(out, rows, x_groups, weight, first, last)
        else:
            _multiply_blocks(out, inputs, block, weight, first, last)


@inline
def _multiply_rows(
    out: View, x: Array, x_groups: Array, weight: Any, first: int, last: int
) -> None:
    arrays, expert, levels, ends, decoding = weight
    for col in range(first, last, LANES):
        codes, scales, zeros, row_scales = _panel(arrays, expert, col)
        for row in range(len(x)):
            dot_row(
                subview(out, row, col), view(x[row], 0, 0), view(x_groups[row], 0, 2), codes,
                scales, zeros, row_scales, levels, view(ends, 0, 0), len(ends), decoding,
                last - col,
            )  # fmt: skip


@inline
def _multiply_blocks(out: View, x: Array, block: Array, weight: Any, first: int, last: int) -> None:
    arrays, expert, levels, ends, decoding = weight
    for col in range(first, last, TILE_COLS):
        results, width = subview(out, 0, col), min(TILE_COLS, last - col)
        for start in range(0, ends[-1], BLOCK_DEPTH):
            stop = min(start + BLOCK_DEPTH, ends[-1])
            for lane in range(0, width, LANES):
                panel = _panel(arrays, expert, col + lane)
                _unpack(view(block, lane, TILE_COLS), panel, levels, ends, start, stop, decoding)
            inputs, decoded = view(x, start, x.shape[1]), view(block, 0, TILE_COLS)
            _multiply(results, inputs, decoded, len(x), stop - start, width, start > 0)


@serial
def _multiply(out: View, x: View, w: View, rows: int, depth: int, cols: int, add: bool) -> None:
    """Compiled apart, so that the caller's variables take none of the tile's registers."""
    multiply(out, x, w, rows, depth, cols, add, 0)


@serial
def _sum_groups(groups: Array, x: Array, ends: Array) -> None:
    for group, end in enumerate(ends):
        groups[group, SUM] = x[ends[group - 1] if group else 0 : end].sum()


@serial
def _to_fixed_point(out: Array, groups: Array, x: Array, ends: Array) -> None:
    """Round a row to int16 as `dot_row` reads it, with a unit for each group."""
    for group, end in enumerate(ends):
        start = ends[group - 1] if group else 0
        own, rounded, bits, total = x[start:end], out[start:end], np.int32(0), np.int32(0)
        for value in own.view(np.int32):  # As integers, so that an infinity or a NaN is the largest
            bits = max(bits, np.int32(value & 0x7FFFFFFF))
        unit = from_bits(max(bits, SMALLEST_PEAK)) * np.float32(1 / avx2.LARGEST_INPUT)
        inverse = np.float32(1) / unit
        for k in range(len(own)):
            rounded[k] = np.int32(np.rint(own[k] * inverse))
            total += rounded[k]
        for k in range(0, len(own), STEP):
            rounded[k + 1], rounded[k + 2] = rounded[k + 2], rounded[k + 1]
        groups[group, SUM], groups[group, UNIT] = total * unit, unit


@inline
def _gather(out: Array, x: Array, order: Array) -> None:
    for row in range(len(x)):
        for k, source in enumerate(order):
            out[row, k] = x[row, source] if source >= 0 else 0


@inline
def _panel(arrays: tuple[Array, ...], expert: int, col: int) -> tuple[View, View, View, View]:
    """The codes, scales, zero points and row scales of the panel that begins at `col`."""
    codes, scales, zeros, row_scales = arrays
    index = expert * codes.shape[1] + col // LANES
    stride = LANES if zeros.size > LANES else 0
    return (
        view(codes, index * codes.shape[2] * codes.shape[3], LANES),
        view(scales, index * scales.shape[2] * LANES, LANES),
        view(zeros, index * zeros.shape[2] * stride, stride),
        view(row_scales, index * LANES, 0),
    )


@inline
def _unpack(
    out: View, panel: tuple[View, View, View, View], levels: View, ends: Array, start: int,
    stop: int, decoding: int,
) -> None:  # fmt: skip
    """Write a panel's packed columns `start:stop` to the rows of `out`."""
    (codes, scales, zeros, row_scales), k = panel, start
    group = np.searchsorted(ends, start, "right")
    while k < stop:
        end, rows = min(stop, ends[group]), subview(out, k - start, 0)
        unpack_group(rows, codes, scales, zeros, row_scales, levels, group, k, end, decoding)
        k, group = end, group + 1
