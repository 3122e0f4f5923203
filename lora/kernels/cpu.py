"""The LoRA kernels in Numba. Factors stay in their stored type, and all sums are float32."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lora.directory import (
    A_STRIPS,
    ADDRESS_UNIT,
    AFFINE,
    MAX_STRIPS,
    RANK,
    ROW_ALIGN,
    SCALE,
    STRIP_ROWS,
)
from lora.kernels import Outputs, SiteTables, Tiles
from lora.kernels.microkernel import multiply
from lora.kernels.simd import (
    LANES,
    Array,
    View,
    add,
    as_array,
    fma,
    from_bits,
    inline,
    load,
    load_first,
    next_task,
    prefetch,
    serial,
    store,
    team,
    threaded,
    total,
    view,
    zeros,
)


def shrink(x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
    low = np.zeros((1, x.shape[0], site.b.table.shape[0], tiles.max_rank), np.float32)
    _shrink(*team(), x.numpy(), low[0], site.in_start, site.in_width, *_tables(site, site.b, tiles))
    return torch.from_numpy(low)


def expand(y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
    _expand(*team(), y.numpy(), low.numpy()[0], *_tables(site, site.b, tiles))


def affine(y: Tensor, site: SiteTables, tiles: Tiles) -> None:
    _affine(y.numpy(), *_tables(site, site.affine, tiles))


def project(x: Tensor, arena: Tensor, pages: Tensor, stride: int, height: int) -> Tensor:
    out = np.zeros((len(x), height), np.float32)
    _project(out, x.numpy(), as_array(arena), pages.numpy(), stride)
    return torch.from_numpy(out)


def _tables(
    site: SiteTables, outputs: Outputs, tiles: Tiles
) -> tuple[Array, Array, Array, Array, int]:
    arrays = site.directory.numpy(), outputs.table.numpy(), tiles.table.numpy()
    return as_array(site.arena), *arrays, site.strip_width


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
        offset, first, count = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        entry = targets[module, 0]
        rank = directory[offset + entry + RANK] if count else 0
        addresses = view(directory, offset + entry + A_STRIPS, 0)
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
        offset, first, count = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        entry, start, width = targets[module, 0], targets[module, 2], targets[module, 3]
        rank = directory[offset + entry + RANK] if count else 0
        for row in range(count):
            scale = from_bits(directory[offset + entry + SCALE])
            for j in range(rank):
                scaled[row, j] = scale * low[first + row, module, j]
        addresses = view(directory, offset + targets[module, 1], 0)
        for col in range(0, width, strip_width):
            cols = min(strip_width, width - col)
            out = view(y, first * y.shape[1] + start + col, y.shape[1])
            for j in range(0, rank, STRIP_ROWS):
                b = _strip(arena, addresses, j, col, cols, strip_width)
                depth = min(STRIP_ROWS, rank - j)
                multiply(out, view(scaled, j, max_rank), b, count, depth, cols, True, depth * b[1])


@serial
def _affine(
    y: Array, arena: Array, directory: Array, targets: Array, tiles: Array, strip_width: int
) -> None:
    for offset, first, count in tiles:
        for entry, strips, start, width in targets:
            if count == 0 or directory[offset + entry + AFFINE] == 0:
                continue
            for col in range(0, width, strip_width):
                cols = min(strip_width, width - col)
                address = view(directory, offset + strips + col // strip_width, 0)
                terms = _strip(arena, address, 0, 0, cols, strip_width)
                out = view(y, first * y.shape[1] + start + col, y.shape[1])
                for row in range(count):
                    for k in range(0, cols, LANES):
                        values = load_first(out, row, k, cols - k)
                        change = fma(values, load(terms, 0, k), load(terms, 1, k))
                        store(out, row, k, cols - k, add(values, change))


@serial
def _project_page(out: Array, x: Array, arena: Array, page: int, stride: int, first: int) -> None:
    (rows, width), height = x.shape, out.shape[1]
    count = min(arena.shape[1] // stride, height - first)
    matrix, results = view(arena, page * arena.shape[1], stride), view(out, first, height)
    for four in range(0, count, 4):
        for row in range(rows):
            _add_dots(
                results, view(x, 0, width), matrix, row, four, min(four + 3, count - 1), width
            )


@threaded
def _project(out: Array, x: Array, arena: Array, pages: Array, stride: int) -> None:
    for index in prange(len(pages)):
        _project_page(
            out, x, arena, pages[index], stride, np.int64(index) * (arena.shape[1] // stride)
        )
