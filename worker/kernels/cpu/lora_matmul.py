"""A base product and its LoRA updates in one CPU kernel.

In a batch of decodes the base product is bound by arithmetic, and LoRA by reading each adapter. So
a thread prefetches some adapters while it multiplies by the base weight, and then applies them.
"""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from lora.kernels import SiteTables, Tiles
from lora.kernels.cpu import (
    add_low_rank,
    list_runs,
    run_task,
    shrink_buffer,
    task_arguments,
    task_outputs,
)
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
    MIN_PACE,
    ROW_COLS,
    TILE_COLS,
    TILE_ROWS,
    multiply,
    multiply_row,
    multiply_tile,
    tile_bounds,
)
from lora.kernels.simd.vectors import View, subview, view
from worker.kernels.cpu.matmul import BLOCK_ROWS, PREFETCH, ROW_PREFETCH, PackedWeight, linear
from worker.kernels.cpu.quantized_matmul import PackedCodes

MAX_RUNS = 512  # Prefetching more would evict the first ones from the L2 cache


def lora_linear(
    x: Tensor, weight: PackedWeight | PackedCodes, site: SiteTables, tiles: Tiles
) -> Tensor:
    """Return the same bits as `linear` and then `add_low_rank`, which a large batch runs."""
    rows = as_array(x)
    if isinstance(weight, PackedCodes) or len(rows) > BLOCK_ROWS:
        add_low_rank(y := linear(x, weight), x, site, tiles)
        return y
    out = np.empty((len(rows), weight.outputs), np.float32)
    # The updates have a buffer of their own, because their tasks and the base's run in any order.
    updates, low = np.empty(out.shape, np.float32), shrink_buffer(x, site, tiles)
    _lora_linear(THREADS, out, updates, low, rows, weight.panels, *task_arguments(site, tiles))
    return as_tensor(out)


@threaded
def _lora_linear(
    threads: int, y: Array, updates: Array, low: Array, x: Array, panels: Array, tiles: Array,
    *site: Any,
) -> None:  # fmt: skip
    counter, lora_tasks = task_counter(), len(tiles) * low.shape[1]
    for _ in prange(threads):
        _tasks(counter, y, updates, low, x, panels, tiles, *site)
    if len(y) == 1:
        for task in range(lora_tasks):
            _add_update(task, y, updates, tiles, *site)
    else:
        for task in prange(lora_tasks):
            _add_update(np.int64(task), y, updates, tiles, *site)


@serial
def _add_update(task: int, y: Array, updates: Array, tiles: Array, *site: Any) -> None:
    rows, start, end = task_outputs(task, tiles, *site)
    for row in rows:
        results, update = y[row, start:end], updates[row, start:end]
        for col in range(len(results)):
            results[col] += update[col]


@serial
def _tasks(
    counter: Array, y: Array, updates: Array, low: Array, x: Array, panels: Array, tiles: Array,
    *site: Any,
) -> None:  # fmt: skip
    """Run tasks until none is left. A task is some of the base's columns, and some LoRA tasks."""
    (rows, depth), outputs, lora_tasks = x.shape, y.shape[1], len(tiles) * low.shape[1]
    tasks, runs = (outputs + ROW_COLS - 1) // ROW_COLS, np.empty(MAX_RUNS, np.int64)
    share = (lora_tasks + tasks - 1) // tasks
    while True:
        task = next_task(counter)
        if task >= tasks:
            return
        first, count = task * ROW_COLS, np.int64(0)
        own = range(task * share, min((task + 1) * share, lora_tasks))
        out, w = view(y, first, outputs), view(panels, first * depth, TILE_COLS)
        if rows == 1 and first + ROW_COLS <= outputs:
            multiply_row(out, view(x, 0, depth), w, depth, ROW_PREFETCH)
        else:
            for lora_task in own:
                count = list_runs(lora_task, runs, count, tiles, *site)
            _multiply(out, x, w, min(ROW_COLS, outputs - first), runs[:count])
        for lora_task in own:
            # Each task clears its own part, so that the memory is in its own core's cache.
            own_rows, start, end = task_outputs(lora_task, tiles, *site)
            for row in own_rows:
                updates[row, start:end][:] = 0
            run_task(lora_task, updates, low, x, tiles, *site)


@serial
def _multiply(out: View, x: Array, w: View, cols: int, runs: Array) -> None:
    """Multiply `x` by consecutive panels, and prefetch `runs` evenly over that time."""
    (rows, depth), done = x.shape, 0
    row_tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    calls = row_tiles * ((cols + TILE_COLS - 1) // TILE_COLS)
    for col in range(0, cols, TILE_COLS):
        panel, width = subview(w, col // TILE_COLS * depth, 0), min(TILE_COLS, cols - col)
        for tile in range(row_tiles):
            row, height = tile_bounds(tile, row_tiles, rows)
            results, inputs = subview(out, row, col), view(x, row * depth, depth)
            share = (len(runs) - done + calls - 1) // calls
            if share and width == TILE_COLS:
                pace = max((depth + share - 1) // share, MIN_PACE)
                multiply_tile(
                    results, inputs, panel, height, depth, PREFETCH, view(runs, done, 1), pace
                )
                done += (depth + pace - 1) // pace
            else:
                multiply(results, inputs, panel, height, depth, width, False, PREFETCH)
            calls -= 1
