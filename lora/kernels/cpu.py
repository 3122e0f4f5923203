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
from lora.kernels.simd.microkernel import RUN_BYTES, add_dots, add_strips
from lora.kernels.simd.vectors import LANES, Matrix, View, emits, from_bits, subview, view

Span = tuple[int, int, int]  # The first column of a factor to use, the end, and its whole width


def add_low_rank(y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles) -> None:
    _run(as_array(y), shrink_buffer(x, site, tiles), as_array(x), site, tiles)


def shrink(x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
    low = shrink_buffer(x, site, tiles)
    _run(ABSENT, low, as_array(x), site, tiles)
    return as_tensor(low[None])


def expand(y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
    _run(as_array(y), as_array(low).sum(0), ABSENT, site, tiles)


def add_per_head(
    y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles, first: int, transposed: bool
) -> None:
    sizes = site.unit, site.stride, site.strip_width, site.in_width
    _per_head(as_array(y), as_array(x), *_tables(site, site.b, tiles), *sizes, first, transposed)


def affine(y: Tensor, site: SiteTables, tiles: Tiles) -> None:
    _affine(as_array(y), *_tables(site, site.affine, tiles), site.unit, site.strip_width)


def project(x: Tensor, arena: Tensor, pages: Tensor, stride: int, height: int) -> Tensor:
    out = np.zeros((len(x), height), np.float32)
    _project(out, as_array(x), as_array(arena), as_array(pages), stride)
    return as_tensor(out)


def shrink_buffer(x: Tensor, site: SiteTables, tiles: Tiles) -> Array:
    return np.zeros((len(as_array(x)), len(as_array(site.b.table)), tiles.max_rank), np.float32)


def task_arguments(site: SiteTables, tiles: Tiles) -> tuple[Any, ...]:
    """The last arguments of `run_task`, `task_outputs` and `list_runs`."""
    sizes = site.unit, site.stride, site.strip_width, site.in_start, site.in_width
    return *_tables(site, site.b, tiles), *sizes


def _run(y: Array, low: Array, x: Array, site: SiteTables, tiles: Tiles) -> None:
    _low_rank(THREADS, y, low, x, *task_arguments(site, tiles))


def _tables(site: SiteTables, outputs: Outputs, tiles: Tiles) -> Iterator[Array]:
    return map(as_array, (tiles.table, site.arena, site.records, outputs.table))


@inline
def _strip(arena: Array, addresses: View, j: int, col: int, cols: int, strip_width: int) -> View:
    """Return a view of the strip, `cols` wide, that begins at element `[j, col]` of a factor.

    The stride of `addresses` is the record's.
    """
    address = addresses[0][j // STRIP_ROWS * addresses[1] + col // strip_width]
    return view(arena, address * ADDRESS_UNIT, _strip_stride(cols))


@inline
def _strip_stride(cols: int) -> int:
    return (cols + ROW_ALIGN - 1) // ROW_ALIGN * ROW_ALIGN


@threaded
def _low_rank(threads: int, *arguments: Any) -> None:
    counter = task_counter()
    for _ in prange(threads):
        _low_rank_tasks(counter, *arguments)


@serial
def _low_rank_tasks(
    counter: Array, y: Array, low: Array, x: Array, tiles: Array, *arguments: Any
) -> None:
    while True:
        task = next_task(counter)
        if task >= len(tiles) * low.shape[1]:
            return
        run_task(task, y, low, x, tiles, *arguments)


@serial
def run_task(
    task: int, y: Array, low: Array, x: Array, tiles: Array, arena: Array, records: Array,
    targets: Array, unit: int, stride: int, strip_width: int, in_start: int, in_width: int,
) -> None:  # fmt: skip
    """Run one task of `add_low_rank`, which is one module for one tile.

    It shrinks `x` into `low`, scales `low` in place, and expands it into `y`. If `x` is `ABSENT`
    the shrink is skipped, and if `y` is `ABSENT` the scaling and the expand are skipped.
    """
    _, modules, max_rank = low.shape
    tile, module = task // modules, task % modules
    offset, first, count = tiles[tile, 0] * unit, tiles[tile, 1], tiles[tile, 2]
    entry, start, width = offset + targets[module, 0], targets[module, 2], targets[module, 3]
    rank = records[entry + RANK] if count else 0
    if rank == 0:
        return
    tile_low = view(low, (first * modules + module) * max_rank, modules * max_rank)
    if len(x):
        inputs, span = view(x, first * x.shape[1] + in_start, x.shape[1]), (0, in_width, in_width)
        a_strips = (in_width + strip_width - 1) // strip_width
        addresses = view(records, offset + targets[module, 1] - a_strips, stride)
        _shrink(tile_low, inputs, arena, addresses, count, rank, span, strip_width)
    if len(y):
        scale = from_bits(records[entry + SCALE])
        for row in range(first, first + count):
            for j in range(rank):
                low[row, module, j] *= scale
        out = view(y, first * y.shape[1] + start, y.shape[1])
        addresses = view(records, offset + targets[module, 1], stride)
        _expand(out, tile_low, arena, addresses, count, rank, (0, width, width), strip_width)


@serial
def task_outputs(
    task: int, tiles: Array, arena: Array, records: Array, targets: Array, *_: int
) -> tuple[range, int, int]:
    """The rows of `y` to which a task may add, and its first column and the end of its columns."""
    tile, module = task // len(targets), task % len(targets)
    first, start = tiles[tile, 1], targets[module, 2]
    return range(first, first + tiles[tile, 2]), start, start + targets[module, 3]


@serial
def list_runs(
    task: int, runs: Array, count: int, tiles: Array, arena: Array, records: Array, targets: Array,
    unit: int, stride: int, strip_width: int, in_start: int, in_width: int,
) -> int:  # fmt: skip
    """List the address of each `RUN_BYTES` that a task reads, as far as `runs` has room.

    They follow the `count` that it has already. Returns the new count.
    """
    tile, module = task // len(targets), task % len(targets)
    offset, b_strips = tiles[tile, 0] * unit, np.int64(targets[module, 1])
    rank = records[offset + targets[module, 0] + RANK] if tiles[tile, 2] else 0
    a_strips = b_strips - (in_width + strip_width - 1) // strip_width
    for strips, width in (a_strips, in_width), (b_strips, np.int64(targets[module, 3])):
        for col in range(0, width, strip_width):
            for j in range(0, rank, STRIP_ROWS):
                strip = records[offset + strips + j // STRIP_ROWS * stride + col // strip_width]
                at = np.int64(arena.ctypes.data) + strip * ADDRESS_UNIT * arena.itemsize
                end = (
                    at + min(STRIP_ROWS, rank - j) * min(strip_width, width - col) * arena.itemsize
                )
                if count and 0 <= at - runs[count - 1] < RUN_BYTES:  # the last run reaches into it
                    at = runs[count - 1] + RUN_BYTES
                while at < end and count < len(runs):
                    runs[count], count, at = at, count + 1, at + RUN_BYTES
    return count


@inline
def _shrink(
    low: View, x: View, arena: Array, addresses: View, rows: int, rank: int, span: Span,
    strip_width: int,
) -> None:  # fmt: skip
    start, end, width = span
    for col in range(start - start % strip_width, end, strip_width):
        cols, left = min(strip_width, width - col), max(col, start)
        inputs, depth = subview(x, 0, left - start), min(col + cols, end) - left
        for j in range(0, rank, STRIP_ROWS):
            a = subview(_strip(arena, addresses, j, col, cols, strip_width), 0, left - col)
            add_dots(subview(low, 0, j), inputs, a, rows, depth, min(STRIP_ROWS, rank - j))


@inline
def _expand(
    y: View, low: View, arena: Array, addresses: View, rows: int, rank: int, span: Span,
    strip_width: int,
) -> None:  # fmt: skip
    start, end, width = span
    for col in range(start - start % strip_width, end, strip_width):
        cols, left = min(strip_width, width - col), max(col, start)
        out, count = subview(y, 0, left - start), min(col + cols, end) - left
        b = view(arena, left - col, _strip_stride(cols))
        add_strips(out, low, b, subview(addresses, 0, col // strip_width), rows, rank, count)


@threaded
def _per_head(y: Array, x: Array, tiles: Array, *arguments: Any) -> None:
    for task in prange(len(x) * len(tiles)):
        head, tile = np.int64(task) // len(tiles), np.int64(task) % len(tiles)
        _head_task(y, x, head, tiles[tile], *arguments)


@serial
def _head_task(
    y: Array, x: Array, head: int, tile: Array, arena: Array, records: Array, targets: Array,
    unit: int, stride: int, strip_width: int, in_width: int, first: int, transposed: bool,
) -> None:  # fmt: skip
    offset, row, count = tile[0] * unit, tile[1], tile[2]
    entry, b_strips, width = offset + targets[0, 0], offset + targets[0, 1], targets[0, 3]
    rank = records[entry + RANK] if count else 0
    if rank == 0:
        return
    # Each factor's strip addresses, the first column that this head uses, and its whole width.
    a = b_strips - (in_width + strip_width - 1) // strip_width, 0, in_width
    b = b_strips, head * (width // len(x)) + first, np.int64(width)
    down, up = (b, a) if transposed else (a, b)
    # The products read whole vectors of a strip, so each span is widened to begin at one.
    before, after = down[1] % ROW_ALIGN, up[1] % ROW_ALIGN
    inputs = np.zeros((count, before + x.shape[2]), np.float32)
    out, low = (
        np.zeros((count, after + y.shape[2]), np.float32),
        np.zeros((count, rank), np.float32),
    )
    for i in range(count):
        for k in range(x.shape[2]):
            inputs[i, before + k] = x[head, row + i, k]
    _shrink(
        view(low, 0, rank), view(inputs, 0, inputs.shape[1]), arena, view(records, down[0], stride),
        count, rank, (down[1] - before, down[1] + x.shape[2], down[2]), strip_width,
    )  # fmt: skip
    _expand(
        view(out, 0, out.shape[1]), view(low, 0, rank), arena, view(records, up[0], stride), count,
        rank, (up[1] - after, up[1] + y.shape[2], up[2]), strip_width,
    )  # fmt: skip
    scale = from_bits(records[entry + SCALE])
    for i in range(count):
        for k in range(y.shape[2]):
            y[head, row + i, k] += scale * out[i, after + k]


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
