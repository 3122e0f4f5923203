"""The LoRA kernels in Numba. Factors stay in their stored type, and all sums are float32."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lora.directory import A_STRIPS, ADDRESS_UNIT, MAX_STRIPS, RANK, ROW_ALIGN, SCALE, STRIP_ROWS
from lora.kernels import SiteTables, Tiles
from lora.kernels.microkernel import multiply
from lora.kernels.simd import (
    LANES,
    Array,
    View,
    as_array,
    fma,
    from_bits,
    inline,
    load,
    load_first,
    next_task,
    prefetch,
    serial,
    team,
    threaded,
    total,
    view,
    zeros,
)


def shrink(x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
    low = np.zeros((1, x.shape[0], site.targets.shape[0], tiles.max_rank), np.float32)
    _shrink(*team(), x.numpy(), low[0], site.in_start, site.in_width, *_tables(site, tiles))
    return torch.from_numpy(low)


def expand(y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
    _expand(*team(), y.numpy(), low.numpy()[0], *_tables(site, tiles))


def _tables(site: SiteTables, tiles: Tiles) -> tuple[Array, Array, Array, Array, int]:
    arrays = as_array(site.arena), site.directory.numpy(), site.targets.numpy(), tiles.table.numpy()
    return *arrays, site.strip_width


@inline
def _strip(arena: Array, addresses: View, j: int, col: int, cols: int, strip_width: int) -> View:
    """The strip of `cols` columns whose first element is `[j, col]` of its factor."""
    address = addresses[0][col // strip_width * MAX_STRIPS + j // STRIP_ROWS]
    return view(arena, address * ADDRESS_UNIT, (cols + ROW_ALIGN - 1) // ROW_ALIGN * ROW_ALIGN)


@inline
def _add_dots(out: View, x: View, a: View, row: int, first: int, last: int, cols: int) -> None:
    """Add the dot products of one row of `x` with up to four rows of a strip."""
    j1, j2 = min(first + 1, last), min(first + 2, last)
    s0 = s1 = s2 = s3 = zeros()
    for k in range(0, cols, LANES):
        # These four rows are read at this pace, so fetch the four that follow the next four.
        prefetch(a, first + STRIP_ROWS, 4 * k)
        prefetch(a, first + STRIP_ROWS, 4 * k + 2 * LANES)
        inputs = load(x, row, k) if k + LANES <= cols else load_first(x, row, k, cols - k)
        s0 = fma(inputs, load(a, first, k), s0)
        s1 = fma(inputs, load(a, j1, k), s1)
        s2 = fma(inputs, load(a, j2, k), s2)
        s3 = fma(inputs, load(a, last, k), s3)
    for j, dot in enumerate((total(s0), total(s1), total(s2), total(s3))):
        if first + j <= last:
            out[0][row * out[1] + first + j] += dot


@threaded
def _shrink(threads: int, counter: Array, *arguments: Any) -> None:
    for _ in prange(threads):
        _shrink_tasks(counter, *arguments)


@serial
def _shrink_tasks(
    counter: Array, x: Array, low: Array, in_start: int, width: int, arena: Array, directory: Array,
    targets: Array, tiles: Array, strip_width: int,
) -> None:  # fmt: skip
    _, modules, max_rank = low.shape
    while True:
        task = next_task(view(counter, 0, 0))
        if task >= len(tiles) * modules:
            return
        tile, module = task // modules, task % modules
        slot, first, count = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        entry = targets[module, 0]
        rank = directory[slot, entry + RANK] if count else 0
        addresses = view(directory, slot * directory.shape[1] + entry + A_STRIPS, 0)
        for col in range(0, width, strip_width):
            cols = min(strip_width, width - col)
            inputs = view(x, first * x.shape[1] + in_start + col, x.shape[1])
            for j in range(0, rank, STRIP_ROWS):
                a = _strip(arena, addresses, j, col, cols, strip_width)
                out = view(low, (first * modules + module) * max_rank + j, modules * max_rank)
                last = min(STRIP_ROWS, rank - j) - 1
                for row in range(count):
                    for four in range(0, last + 1, 4):
                        _add_dots(out, inputs, a, row, four, min(four + 3, last), cols)


@threaded
def _expand(threads: int, counter: Array, *arguments: Any) -> None:
    for _ in prange(threads):
        _expand_tasks(counter, *arguments)


@serial
def _expand_tasks(
    counter: Array, y: Array, low: Array, arena: Array, directory: Array, targets: Array,
    tiles: Array, strip_width: int,
) -> None:  # fmt: skip
    _, modules, max_rank = low.shape
    scaled = np.empty((tiles[:, 2].max(), max_rank), np.float32)
    while True:
        task = next_task(view(counter, 0, 0))
        if task >= len(tiles) * modules:
            return
        tile, module = task // modules, task % modules
        slot, first, count = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        entry, start, width = targets[module, 0], targets[module, 2], targets[module, 3]
        rank = directory[slot, entry + RANK] if count else 0
        for row in range(count):
            scale = from_bits(directory[slot, entry + SCALE])
            for j in range(rank):
                scaled[row, j] = scale * low[first + row, module, j]
        addresses = view(directory, slot * directory.shape[1] + targets[module, 1], 0)
        for col in range(0, width, strip_width):
            cols = min(strip_width, width - col)
            out = view(y, first * y.shape[1] + start + col, y.shape[1])
            for j in range(0, rank, STRIP_ROWS):
                b = _strip(arena, addresses, j, col, cols, strip_width)
                depth = min(STRIP_ROWS, rank - j)
                multiply(out, view(scaled, j, max_rank), b, count, depth, cols, True, depth * b[1])
