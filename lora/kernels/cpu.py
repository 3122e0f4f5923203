"""`LoraKernels` in Numba. A and B are read in their stored dtype, and all sums are float32."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from lora.directory import (
    ADDRESS_UNIT,
    AFFINE,
    RANK,
    ROW_ALIGN,
    SCALE,
    STRIP_ROWS,
)
from lora.kernels import Outputs, SiteTables, Tiles
from lora.kernels.reference import tile_sorted as tile_sorted
from lora.kernels.simd.jit import (
    ABSENT,
    THREADS,
    Array,
    as_array,
    as_tensor,
    inline,
    next_task,
    serial,
    task_counter,
    threaded,
)
from lora.kernels.simd.microkernel import add_dots, multiply
from lora.kernels.simd.vectors import LANES, Matrix, View, emits, from_bits, subview, view


def add_low_rank(y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles) -> None:
    _run(as_array(y), _shrink_buffer(x, site, tiles), as_array(x), site, tiles)


def shrink(x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
    low = _shrink_buffer(x, site, tiles)
    _run(ABSENT, low, as_array(x), site, tiles)
    return as_tensor(low[None])


def expand(y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
    _run(as_array(y), as_array(low).sum(0), ABSENT, site, tiles)


def affine(y: Tensor, site: SiteTables, tiles: Tiles) -> None:
    _affine(as_array(y), *_tables(site, site.affine, tiles), site.unit, site.strip_width)


def project(x: Tensor, arena: Tensor, pages: Tensor, stride: int, height: int) -> Tensor:
    out = np.zeros((len(x), height), np.float32)
    _project(out, as_array(x), as_array(arena), as_array(pages), stride)
    return as_tensor(out)


def _shrink_buffer(x: Tensor, site: SiteTables, tiles: Tiles) -> Array:
    return np.zeros((len(as_array(x)), len(as_array(site.b.table)), tiles.max_rank), np.float32)


def _run(y: Array, low: Array, x: Array, site: SiteTables, tiles: Tiles) -> None:
    sizes = site.unit, site.stride, site.strip_width, site.in_start, site.in_width
    _low_rank(THREADS, y, low, x, *_tables(site, site.b, tiles), *sizes)


def _tables(site: SiteTables, outputs: Outputs, tiles: Tiles) -> Iterator[Array]:
    return map(as_array, (tiles.table, site.arena, site.records, outputs.table))


@inline
def _strip(arena: Array, addresses: View, j: int, col: int, cols: int, strip_width: int) -> View:
    """Return a view of the strip, `cols` wide, that begins at element `[j, col]` of a factor.

    The stride of `addresses` is the record's.
    """
    address = addresses[0][j // STRIP_ROWS * addresses[1] + col // strip_width]
    return view(arena, address * ADDRESS_UNIT, (cols + ROW_ALIGN - 1) // ROW_ALIGN * ROW_ALIGN)


@threaded
def _low_rank(threads: int, *arguments: Any) -> None:
    counter = task_counter()
    for _ in prange(threads):
        _low_rank_tasks(counter, *arguments)


@serial
def _low_rank_tasks(
    counter: Array, y: Array, low: Array, x: Array, tiles: Array, arena: Array, records: Array,
    targets: Array, unit: int, stride: int, strip_width: int, in_start: int, in_width: int,
) -> None:  # fmt: skip
    """Run tasks until none is left. A task is one module for one tile.

    It shrinks `x` into `low`, scales `low` in place, and expands it into `y`. If `x` is `ABSENT`
    the shrink is skipped, and if `y` is `ABSENT` the scaling and the expand are skipped.
    """
    _, modules, max_rank = low.shape
    while True:
        task = next_task(counter)
        if task >= len(tiles) * modules:
            return
        tile, module = task // modules, task % modules
        offset, first, count = tiles[tile, 0] * unit, tiles[tile, 1], tiles[tile, 2]
        entry, start, width = offset + targets[module, 0], targets[module, 2], targets[module, 3]
        rank = records[entry + RANK] if count else 0
        if rank == 0:
            continue
        tile_low = view(low, (first * modules + module) * max_rank, modules * max_rank)
        if len(x):
            inputs = view(x, first * x.shape[1] + in_start, x.shape[1])
            a_strips = (in_width + strip_width - 1) // strip_width
            addresses = view(records, offset + targets[module, 1] - a_strips, stride)
            _shrink(tile_low, inputs, arena, addresses, count, rank, in_width, strip_width)
        if len(y):
            scale = from_bits(records[entry + SCALE])
            for row in range(first, first + count):
                for j in range(rank):
                    low[row, module, j] *= scale
            out = view(y, first * y.shape[1] + start, y.shape[1])
            addresses = view(records, offset + targets[module, 1], stride)
            _expand(out, tile_low, arena, addresses, count, rank, width, strip_width)


@inline
def _shrink(
    low: View, x: View, arena: Array, addresses: View, rows: int, rank: int, width: int,
    strip_width: int,
) -> None:  # fmt: skip
    for col in range(0, width, strip_width):
        cols = min(strip_width, width - col)
        for j in range(0, rank, STRIP_ROWS):
            a = _strip(arena, addresses, j, col, cols, strip_width)
            add_dots(
                subview(low, 0, j), subview(x, 0, col), a, rows, cols, min(STRIP_ROWS, rank - j)
            )


@inline
def _expand(
    y: View, low: View, arena: Array, addresses: View, rows: int, rank: int, width: int,
    strip_width: int,
) -> None:  # fmt: skip
    for col in range(0, width, strip_width):
        cols = min(strip_width, width - col)
        for j in range(0, rank, STRIP_ROWS):
            b = _strip(arena, addresses, j, col, cols, strip_width)
            depth = min(STRIP_ROWS, rank - j)
            multiply(
                subview(y, 0, col), subview(low, 0, j), b, rows, depth, cols, True, depth * b[1]
            )


@serial
def _affine(
    y: Array, tiles: Array, arena: Array, records: Array, targets: Array, unit: int,
    strip_width: int,
) -> None:  # fmt: skip
    for key, first, count in tiles:
        offset = key * unit
        for entry, strips, start, width in targets:
            if count == 0 or records[offset + entry + AFFINE] == 0:
                continue
            for col in range(0, width, strip_width):
                cols = min(strip_width, width - col)
                address = view(records, offset + strips + col // strip_width, 0)
                update = _strip(arena, address, 0, 0, cols, strip_width)
                for row in range(first, first + count):
                    out = view(y, row * y.shape[1] + start + col, 0)
                    for k in range(0, cols, LANES):
                        _scale_and_shift(out, update, k, cols - k)


@emits
def _scale_and_shift(builder: Any, out: Matrix, update: Matrix, col: Any, count: Any) -> None:
    """Apply the affine `update` to the vector of `out` at `col`, in at most `count` lanes."""
    values = out.load(0, col, count)
    change = builder.fadd(builder.fmul(values, update.load(0, col)), update.load(1, col))
    out.store(0, col, builder.fadd(values, change), count)


@threaded
def _project(out: Array, x: Array, arena: Array, pages: Array, stride: int) -> None:
    (rows, width), height, page_rows = x.shape, out.shape[1], arena.shape[1] // stride
    for index in prange(len(pages)):
        first = np.int64(index) * page_rows
        results = view(out, first, height)
        matrix = view(arena, pages[index] * arena.shape[1], stride)
        add_dots(results, view(x, 0, width), matrix, rows, width, min(page_rows, height - first))
