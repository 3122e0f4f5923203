"""The base model's linear layers on the CPU, with weights that are repacked once at load."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numba import prange
from torch import Tensor
from torch.nn.functional import pad

from lora.kernels.simd.jit import (
    THREADS,
    Array,
    as_array,
    as_tensor,
    next_task,
    serial,
    task_counter,
    threaded,
)
from lora.kernels.simd.microkernel import (
    ROW_COLS,
    ROW_PANELS,
    TILE_COLS,
    TILE_ROWS,
    multiply,
    multiply_row,
)
from lora.kernels.simd.vectors import subview, view
from worker.kernels.cpu import quantized_matmul
from worker.kernels.cpu.quantized_matmul import PackedCodes
from worker.kernels.quantized import Weight

# Input rows per tile: few enough to stay in the L2 cache as weights are read.
BLOCK_ROWS = 8 * TILE_ROWS
PREFETCH, ROW_PREFETCH = 2048, 1024  # Prefetch distances in elements: many rows, and one row


@dataclass(frozen=True)
class PackedWeight:
    """A weight cut into panels of `TILE_COLS` output features, each read sequentially."""

    panels: Array  # [experts, ceil(outputs / TILE_COLS), inputs, TILE_COLS], zero-padded
    outputs: int


def pack(weight: Weight) -> PackedWeight | PackedCodes:
    if not isinstance(weight, Tensor):
        return quantized_matmul.pack(weight)
    outputs, inputs = weight.shape[-2:]
    padded = pad(weight.view(-1, outputs, inputs), (0, 0, 0, -outputs % TILE_COLS))
    return PackedWeight(as_array(padded.unflatten(1, (-1, TILE_COLS)).mT.contiguous()), outputs)


def linear(x: Tensor, weight: PackedWeight | PackedCodes) -> Tensor:
    return _product(x, weight, _blocks(len(as_array(x))))


def grouped_linear(
    x: Tensor, weight: PackedWeight | PackedCodes, tiles: Tensor, height: int
) -> Tensor:
    return _product(x, weight, as_array(tiles))


@lru_cache(16)
def _blocks(rows: int) -> Array:
    """Return tiles that assign every row to expert 0, so `linear` can use the grouped kernel."""
    tiles = [(0, row, min(BLOCK_ROWS, rows - row)) for row in range(0, rows, BLOCK_ROWS)]
    return np.array(tiles, np.int32)


def _product(x: Tensor, weight: PackedWeight | PackedCodes, tiles: Array) -> Tensor:
    y = np.empty((len(as_array(x)), weight.outputs), np.float32)
    if isinstance(weight, PackedCodes):
        quantized_matmul.product(THREADS, y, as_array(x), tiles, *weight)
    else:
        _linear(THREADS, y, as_array(x), weight.panels, tiles)
    return as_tensor(y)


@threaded
def _linear(threads: int, *arguments: Any) -> None:
    counter = task_counter()
    for _ in prange(threads):
        _linear_tasks(counter, *arguments)


@serial
def _linear_tasks(counter: Array, y: Array, x: Array, panels: Array, tiles: Array) -> None:
    """Run tasks until none is left. A task multiplies one tile by up to `ROW_PANELS` panels."""
    (_, per_expert, depth, _), outputs = panels.shape, y.shape[1]
    across = (per_expert + ROW_PANELS - 1) // ROW_PANELS
    while True:
        task = next_task(counter)
        if task >= across * len(tiles):
            return
        (expert, row, count), first = tiles[task // across], task % across * ROW_PANELS
        inputs = view(x, row * depth, depth)
        out = view(y, row * outputs + first * TILE_COLS, outputs)
        w = view(panels, (expert * per_expert + first) * depth * TILE_COLS, TILE_COLS)
        cols = min(ROW_COLS, outputs - first * TILE_COLS)
        if count == 1 and cols == ROW_COLS:
            multiply_row(out, inputs, w, depth, ROW_PREFETCH)
            continue
        for col in range(0, cols, TILE_COLS):
            panel, width = subview(w, col // TILE_COLS * depth, 0), min(TILE_COLS, cols - col)
            multiply(subview(out, 0, col), inputs, panel, count, depth, width, False, PREFETCH)
