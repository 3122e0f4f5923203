"""Register-tiled matrix products for the CPU's linear layers, LoRA and attention.

A tile is a small block of the output. Separate code is generated for each possible tile height, so
that the accumulators stay in registers. `x` and `out` are float32, and `w` may be 16-bit. Rows of
`w` are read up to the next multiple of `LANES`, so that memory must be readable. They are
prefetched explicitly, because hardware prefetchers do poorly on such short runs.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from numba.core.cgutils import alloca_once_value, for_range, for_range_slice, voidptr_t

from lora.directory import ADDRESS_UNIT, STRIP_ROWS
from lora.kernels.simd.float16 import FLOAT, I32
from lora.kernels.simd.jit import FEATURES, inline
from lora.kernels.simd.vectors import (
    I64,
    LANES,
    VECTOR,
    Matrix,
    View,
    call,
    emits,
    prefetch,
    subview,
)

# Tile sizes that fit the registers, which hold 32 vectors of `LANES` floats with AVX-512, and 8
# with AVX2 or on Arm. TILE_* are for `multiply`, and DOT_* are for `add_dots`.
TILE_ROWS, TILE_VECTORS, DOT_ROWS = (8, 3, 4) if "+avx512f" in FEATURES else (6, 1, 1)
TILE_COLS = TILE_VECTORS * LANES
DOT_COLS = 4
_WIDE = range(0, TILE_COLS, LANES)  # The first column of each vector in a full tile
ROW_PANELS = 96 // TILE_COLS  # The weight panels that `multiply_row` reads at once
ROW_COLS = ROW_PANELS * TILE_COLS
_ROW = range(0, ROW_COLS, LANES)  # The first column of each vector in a tile of one row
STRIP_PREFETCH = 192  # The prefetch distance along a strip's rows, in elements
RUN_BYTES = 2048  # The memory that `multiply_tile` prefetches at each address
MIN_PACE = RUN_BYTES // 128  # An iteration of its loop prefetches at most two cache lines


@inline
def tile_bounds(tile: int, tiles: int, rows: int) -> tuple[int, int]:
    """The first row and the height of one of `tiles`, which share `rows` evenly.

    A short last tile would have too few accumulators to hide the latency of the multiply-adds.
    """
    first = tile * rows // tiles
    return first, (tile + 1) * rows // tiles - first


@inline
def multiply(
    out: View, x: View, w: View, rows: int, depth: int, cols: int, add: bool, ahead: int
) -> None:
    """Store `x[:rows, :depth] @ w[:depth, :cols]` in `out`, or with `add`, add it to `out`.

    `ahead` is the prefetch distance in `w`, in elements.
    """
    whole, tiles = cols - cols % TILE_COLS, (rows + TILE_ROWS - 1) // TILE_ROWS
    for tile in range(tiles):
        row, height = tile_bounds(tile, tiles, rows)
        inputs = subview(x, row, 0)
        for col in range(0, whole, TILE_COLS):
            _wide(subview(out, row, col), inputs, subview(w, 0, col), height, depth, add, ahead)
        for col in range(whole, cols, LANES):
            results, weights = subview(out, row, col), subview(w, 0, col)
            _narrow(results, inputs, weights, height, depth, add, ahead, cols - col)


@inline
def add_strips(
    out: View, x: View, w: View, addresses: View, rows: int, depth: int, cols: int
) -> None:
    """Like `multiply` with `add`, for a `w` in strips, which begin at `addresses` within it.

    Each sum is complete before it is added to `out`, so it rounds alike whatever `out` holds.
    """
    done = cols - cols % ROW_COLS if rows == 1 else 0
    for col in range(0, done, ROW_COLS):
        _strips_row(subview(out, 0, col), x, subview(w, 0, col), addresses, depth)
    whole = cols - cols % TILE_COLS
    for row in range(0, rows, TILE_ROWS):
        inputs, height = subview(x, row, 0), min(TILE_ROWS, rows - row)
        for col in range(done, whole, TILE_COLS):
            _strips_wide(
                subview(out, row, col), inputs, subview(w, 0, col), addresses, height, depth
            )
        for col in range(whole, cols, LANES):
            results, weights = subview(out, row, col), subview(w, 0, col)
            _strips_narrow(results, inputs, weights, addresses, height, depth, cols - col)


@inline
def add_dots(out: View, x: View, w: View, rows: int, depth: int, cols: int) -> None:
    """Add `x[:rows, :depth] @ w[:cols, :depth].T` to `out`."""
    for col in range(0, cols, DOT_COLS):
        for row in range(0, rows, DOT_ROWS):
            height, width = min(DOT_ROWS, rows - row), min(DOT_COLS, cols - col)
            _dots(
                subview(out, row, col), subview(x, row, 0), subview(w, col, 0), height, depth, width
            )


@emits
def _wide(
    builder: Any, out: Matrix, x: Matrix, w: Matrix, height: Any, depth: Any, add: Any, ahead: Any
) -> None:
    _tile(builder, out, x, w, height, depth, add, ahead, _WIDE, None)


@emits
def _narrow(
    builder: Any, out: Matrix, x: Matrix, w: Matrix, height: Any, depth: Any, add: Any, ahead: Any,
    count: Any,
) -> None:  # fmt: skip
    _tile(builder, out, x, w, height, depth, add, ahead, range(1), count)


def _tile(
    builder: Any, out: Matrix, x: Matrix, w: Matrix, height: Any, depth: Any, add: Any, ahead: Any,
    cols: range, count: Any,
) -> None:  # fmt: skip
    """Emit one tile of `multiply`, with a vector at each of `cols`.

    `count` is the number of valid lanes in a partial vector, or `None` if all are valid.
    """
    for rows in _each_height(builder, height, TILE_ROWS):
        sums = _Sums(builder, rows, cols)
        with builder.if_then(add):
            for (row, col), place in sums.places.items():
                builder.store(out.load(row, col, count), place)
        with for_range(builder, depth) as loop:
            weights = _read(builder, w, loop.index, cols, ahead)
            sums.add([x.broadcast(row, loop.index) for row in rows], weights)
        sums.store(out, count)


@emits
def _strips_row(builder: Any, out: Matrix, x: Matrix, w: Matrix, at: Matrix, depth: Any) -> None:
    _strips_tile(builder, out, x, w, at, range(1), depth, _ROW, None)


@emits
def _strips_wide(
    builder: Any, out: Matrix, x: Matrix, w: Matrix, at: Matrix, height: Any, depth: Any
) -> None:
    for rows in _each_height(builder, height, TILE_ROWS):
        _strips_tile(builder, out, x, w, at, rows, depth, _WIDE, None)


@emits
def _strips_narrow(
    builder: Any, out: Matrix, x: Matrix, w: Matrix, at: Matrix, height: Any, depth: Any, count: Any
) -> None:
    for rows in _each_height(builder, height, TILE_ROWS):
        _strips_tile(builder, out, x, w, at, rows, depth, range(1), count)


def _strips_tile(
    builder: Any, out: Matrix, x: Matrix, w: Matrix, addresses: Matrix, rows: range, depth: Any,
    cols: range, count: Any,
) -> None:  # fmt: skip
    """Emit one tile of `add_strips`. `cols` and `count` are as in `_tile`."""
    sums = _Sums(builder, rows, cols)
    with for_range_slice(builder, I64(0), depth, I64(STRIP_ROWS)) as (first, index):
        address = builder.sext(builder.load(addresses.address(index, 0), typ=I32), I64)
        strip, left = w.moved(builder.mul(address, I64(ADDRESS_UNIT))), builder.sub(depth, first)
        with for_range(builder, _smaller(builder, I64(STRIP_ROWS), left)) as loop:
            weights = _read(builder, strip, loop.index, cols, I64(STRIP_PREFETCH))
            sums.add([x.broadcast(row, builder.add(first, loop.index)) for row in rows], weights)
    for (row, col), place in sums.places.items():
        out.store(row, col, builder.fadd(out.load(row, col, count), builder.load(place)), count)


@emits
def multiply_tile(
    builder: Any, out: Matrix, x: Matrix, w: Matrix, height: Any, depth: Any, ahead: Any,
    runs: Matrix, pace: Any,
) -> None:  # fmt: skip
    """Multiply up to `TILE_ROWS` rows by a `[depth, TILE_COLS]` panel, and prefetch other memory.

    `runs` is a column of addresses. In every `pace` steps of `depth`, the `RUN_BYTES` at the next
    one are prefetched. That is spread evenly, since a burst would stall until memory answers.
    """
    step = builder.udiv(builder.add(pace, I64(RUN_BYTES // 2 - 1)), pace)  # Rounded up
    for rows in _each_height(builder, height, TILE_ROWS):
        sums = _Sums(builder, rows, _WIDE)
        with for_range_slice(builder, I64(0), depth, pace) as (first, index):
            run, left = builder.load(runs.address(index, 0), typ=I64), builder.sub(depth, first)
            with for_range(builder, _smaller(builder, pace, left)) as loop:
                address = builder.add(run, builder.mul(loop.index, step))
                for half in 0, RUN_BYTES // 2:
                    prefetch(builder, builder.inttoptr(builder.add(address, I64(half)), voidptr_t))
                k = builder.add(first, loop.index)
                weights = _read(builder, w, k, _WIDE, ahead)
                sums.add([x.broadcast(row, k) for row in rows], weights)
        sums.store(out)


@emits
def multiply_row(builder: Any, out: Matrix, x: Matrix, w: Matrix, depth: Any, ahead: Any) -> None:
    """Multiply one row by `ROW_PANELS` consecutive `[depth, TILE_COLS]` panels of `w`.

    A single row's product is bound by memory bandwidth, which is higher for several sequential
    streams of reads than for one.
    """
    sums = _Sums(builder, range(1), _ROW)
    with for_range(builder, depth) as loop:
        weights = []
        for panel in range(ROW_PANELS):
            row = builder.add(loop.index, builder.mul(depth, I64(panel)))
            weights += _read(builder, w, row, _WIDE, ahead)
        sums.add([x.broadcast(0, loop.index)], weights)
    sums.store(out)


def _smaller(builder: Any, one: Any, other: Any) -> Any:
    return call(builder, "llvm.smin.i64", I64, one, other)


def _read(builder: Any, w: Matrix, row: Any, cols: range, ahead: Any) -> list[Any]:
    """Emit loads of the vectors at `cols` in one row of `w`, and prefetches `ahead` of them."""
    for col in cols[::2]:  # A cache line holds two vectors of 16-bit values
        w.prefetch(row, builder.add(ahead, I64(col)))
    return [w.load(row, col) for col in cols]


@emits
def _dots(
    builder: Any, out: Matrix, x: Matrix, w: Matrix, height: Any, depth: Any, width: Any
) -> None:
    """Emit one tile of `add_dots`: `height` rows of `x` times `width` rows of `w`."""
    # Accumulators beyond `width` reread the first row of `w` to stay in bounds, and are not stored.
    wanted = [builder.icmp_signed("<", I64(col), width) for col in range(DOT_COLS)]
    sources = [builder.select(wanted[col], I64(col), I64(0)) for col in range(DOT_COLS)]
    whole = builder.and_(depth, I64(-LANES))
    for rows in _each_height(builder, height, DOT_ROWS):
        sums = _Sums(builder, rows, range(DOT_COLS))
        for start, stop, count in (I64(0), whole, None), (whole, depth, builder.sub(depth, whole)):
            with for_range_slice(builder, start, stop, I64(LANES)) as (k, _):
                # Prefetch the rows of `w` two tiles ahead, as fast as this tile's rows are read.
                for half in (0, 2 * LANES):
                    w.prefetch(2 * DOT_COLS, builder.add(builder.mul(k, I64(DOT_COLS)), I64(half)))
                sums.add([x.load(row, k, count) for row in rows], [w.load(j, k) for j in sources])
        for (row, col), place in sums.places.items():
            with builder.if_then(wanted[col]):
                address, name = out.address(row, col), "llvm.vector.reduce.fadd.v16f32"
                update = builder.load(address, typ=FLOAT), builder.load(place)
                builder.store(call(builder, name, FLOAT, *update, fastmath=("reassoc",)), address)


def _each_height(builder: Any, height: Any, most: int) -> Iterator[range]:
    """Yield `range(n)` for n from 1 to `most`, each within an emitted `if height == n` block."""
    for count in range(1, most + 1):
        with builder.if_then(builder.icmp_signed("==", height, I64(count))):
            yield range(count)


class _Sums:
    """A tile's accumulators: one vector for each row and column, initially zero."""

    def __init__(self, builder: Any, rows: range, cols: range) -> None:
        self._builder = builder
        self.places = {at: alloca_once_value(builder, VECTOR(None)) for at in product(rows, cols)}

    def add(self, by_row: list[Any], by_col: list[Any]) -> None:
        """Emit `sums[i, j] += by_row[i] * by_col[j]` for every accumulator."""
        builder = self._builder
        for place, factors in zip(self.places.values(), product(by_row, by_col), strict=True):
            total = call(builder, "llvm.fmuladd.v16f32", VECTOR, *factors, builder.load(place))
            builder.store(total, place)

    def store(self, out: Matrix, count: Any = None) -> None:
        for (row, col), place in self.places.items():
            out.store(row, col, self._builder.load(place), count)
