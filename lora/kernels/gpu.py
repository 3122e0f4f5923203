"""`LoraKernels` in Triton: one shrink and one expand launch per projection, for all adapters.

The shrink writes split-K partial sums and the expand adds them up. That needs no zero fill and no
atomics, so results are deterministic. Each program reads its adapter's LoRA rank from the
directory, and loops only that far.

In the kernels, `i` indexes a tile's rows, `j` a factor's rank dimension, and `k` its width.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lora import directory
from lora.kernels import SiteTables, Tiles, max_tiles

RANK = tl.constexpr(directory.RANK)
SCALE = tl.constexpr(directory.SCALE)
AFFINE = tl.constexpr(directory.AFFINE)
STRIP_ROWS = tl.constexpr(directory.STRIP_ROWS)
ROW_ALIGN = tl.constexpr(directory.ROW_ALIGN)
ADDRESS_UNIT = tl.constexpr(directory.ADDRESS_UNIT)
BLOCK_RANK = tl.constexpr(16)

# The shrink splits its inputs (split-K) until about this many programs have work, to fill the GPU.
BUSY_PROGRAMS = 512
MAX_SPLIT = 8
# Blocks of an adapter's rank run in parallel, in up to this many programs. A program costs time
# even if its adapter's rank leaves it no work, so a large grid gets fewer.
MAX_RANK_PROGRAMS, MAX_GRID = 8, 8192


def add_low_rank(y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles) -> None:
    expand(y, shrink(x, site, tiles), site, tiles)


def shrink(x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
    # A graph's table is mostly padding, so count the tiles as if they were full.
    count, modules = len(tiles.table), len(site.b.table)
    busy = min(count, triton.cdiv(len(x), tiles.height)) * modules
    split = min(triton.next_power_of_2(triton.cdiv(BUSY_PROGRAMS, busy)), MAX_SPLIT)
    # `span` is the input columns per program. It is a power of two no wider than a strip, so that a
    # program's columns never cross a strip boundary.
    block_cols = min(256 // x.element_size(), site.strip_width)
    span = min(max(triton.next_power_of_2(site.in_width) // split, block_cols), site.strip_width)
    parts, rank_blocks = triton.cdiv(site.in_width, span), triton.cdiv(tiles.max_rank, 16)
    lanes = max(min(rank_blocks, MAX_RANK_PROGRAMS, MAX_GRID // (count * modules * parts)), 1)
    low = x.new_empty((parts, len(x), modules, 16 * rank_blocks), dtype=torch.float32)
    _shrink[count, modules * parts, lanes](
        x[:, site.in_start :], low, *_tables(site, site.b.table, tiles), x.stride(0),
        *low.stride()[:3], modules, span // block_cols, width=site.in_width,
        strip_width=site.strip_width, block_rows=tiles.height, block_cols=block_cols,
    )  # fmt: skip
    return low


def expand(y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
    block_cols = min(256 if tiles.height == 16 else 128, site.strip_width)
    _expand[len(tiles.table), triton.cdiv(site.b.width, block_cols), len(site.b.table)](
        y, low, *_tables(site, site.b.table, tiles), y.stride(0), *low.stride()[:3], len(low),
        max_parts=max(MAX_SPLIT, site.a_strips), strip_width=site.strip_width, align=site.b.align,
        block_rows=tiles.height, block_cols=block_cols, num_stages=2,
    )  # fmt: skip


def add_per_head(
    y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles, first: int, transposed: bool
) -> None:
    (heads, rows, inputs), outputs = x.shape, y.shape[2]
    block_cols, head_width = min(64, site.strip_width), site.b.width // heads
    # Blocks are aligned to the factor's columns, so a run that is not may span one more.
    is_aligned = transposed or first % block_cols == head_width % block_cols == 0
    _add_per_head[len(tiles.table), heads, triton.cdiv(outputs, block_cols) + (not is_aligned)](
        y, x, *_tables(site, site.b.table, tiles), rows, inputs, outputs, first, head_width,
        site.in_width, site.b.width, transposed, strip_width=site.strip_width,
        block_rows=tiles.height, block_cols=block_cols, num_stages=2,
    )  # fmt: skip


def affine(y: Tensor, site: SiteTables, tiles: Tiles) -> None:
    block_cols = min(256, site.strip_width)
    _affine[len(tiles.table), triton.cdiv(site.affine.width, block_cols), len(site.affine.table)](
        y, *_tables(site, site.affine.table, tiles), y.stride(0), strip_width=site.strip_width,
        align=site.affine.align, block_rows=tiles.height, block_cols=block_cols,
    )  # fmt: skip


def project(x: Tensor, arena: Tensor, pages: Tensor, stride: int, height: int) -> Tensor:
    # With its inputs padded as the matrix is, one compiled kernel serves every LoRA rank.
    x = x if x.shape[1] == stride else functional.pad(x, (0, stride - x.shape[1]))
    out, block = x.new_empty((len(x), height), dtype=torch.float32), 64
    _project[triton.cdiv(height, block), triton.cdiv(len(x), 16)](
        out, x, arena, pages, len(x), height, stride, arena.shape[1], arena.shape[1] // stride,
        block_rows=16, block=block,
    )  # fmt: skip
    return out


def tile_sorted(keys: Tensor, height: int, distinct: int, lookup: Tensor | None = None) -> Tensor:
    table = keys.new_empty(max_tiles(len(keys), height, distinct), 3, dtype=torch.int32)
    shape = (0, 0, 0) if lookup is None else (lookup.shape[1], *lookup.stride())
    _tile_sorted[(1,)](table, keys, lookup, len(keys), len(table), *shape, height, 16 * height)
    return table


def _tables(site: SiteTables, targets: Tensor, tiles: Tiles) -> tuple[object, ...]:
    return site.arena, site.records, site.unit, site.stride, targets, tiles.table


@triton.jit
def _row_starts(
    addresses: tl.tensor, address_stride: int, j: tl.tensor, rank: tl.tensor, col: tl.tensor,
    width: tl.tensor, strip_width: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return offsets such that element `[j, k]` of a factor is at `arena + offset + k`.

    The offsets are valid only for columns `k` in the same strip as column `col`.
    """
    piece = col // strip_width
    piece_width = tl.minimum(width - piece * strip_width, strip_width)
    stride = (piece_width + ROW_ALIGN - 1) // ROW_ALIGN * ROW_ALIGN
    strip = tl.load(addresses + j // STRIP_ROWS * address_stride + piece, mask=j < rank, other=0)
    return strip.to(tl.int64) * ADDRESS_UNIT + (j % STRIP_ROWS * stride - piece * strip_width)


@triton.jit
def _columns(target: tl.tensor, align: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a module's first output column and its width, from its row of `Outputs.table`."""
    # Dividing and multiplying by `align` changes no value, but proves alignment to the compiler.
    return tl.load(target + 2) // align * align, tl.load(target + 3) // align * align


@triton.jit(do_not_specialize=["unit", "address_stride", "modules", "span_blocks"])
def _shrink(
    x: tl.tensor, low: tl.tensor, arena: tl.tensor, records: tl.tensor, unit: int,
    address_stride: int, targets: tl.tensor, tiles: tl.tensor, x_stride: int, part_stride: int,
    row_stride: int, module_stride: int, modules: int, span_blocks: int, width: tl.constexpr,
    strip_width: tl.constexpr, block_rows: tl.constexpr, block_cols: tl.constexpr,
) -> None:  # fmt: skip
    """Each program multiplies a span of one tile's columns by some rows of one module's A."""
    tile = tiles + 3 * tl.program_id(0)
    module, part = tl.program_id(1) % modules, tl.program_id(1) // modules
    count = tl.load(tile + 2)
    if count == 0:
        return
    record, target = records + tl.load(tile).to(tl.int64) * unit, targets + 4 * module
    rank = tl.load(record + tl.load(target) + RANK)
    a_strips = record + tl.load(target + 1) - (width + strip_width - 1) // strip_width
    i = tl.arange(0, block_rows)[:, None]
    rows = (tl.load(tile + 1) + i).to(tl.int64)
    span = span_blocks * block_cols
    start = part * span
    for first in range(tl.program_id(2) * BLOCK_RANK, rank, tl.num_programs(2) * BLOCK_RANK):
        j = first + tl.arange(0, BLOCK_RANK)
        a_rows = arena + _row_starts(a_strips, address_stride, j, rank, start, width, strip_width)
        total = tl.zeros((block_rows, BLOCK_RANK), tl.float32)
        for col in range(start, tl.minimum(start + span, width), block_cols):
            k = col + tl.arange(0, block_cols)[None, :]
            inputs = tl.load(x + rows * x_stride + k, mask=(i < count) & (k < width), other=0)
            a = tl.load(a_rows[:, None] + k, mask=(j[:, None] < rank) & (k < width), other=0)
            total = tl.dot(inputs, tl.trans(a), total, input_precision="ieee")
        out = low + part.to(tl.int64) * part_stride + rows * row_stride + module * module_stride
        tl.store(out + j[None, :], total, mask=i < count)


@triton.jit(do_not_specialize=["unit", "address_stride", "parts"])
def _expand(
    y: tl.tensor, low: tl.tensor, arena: tl.tensor, records: tl.tensor, unit: int,
    address_stride: int, targets: tl.tensor, tiles: tl.tensor, y_stride: int, part_stride: int,
    row_stride: int, module_stride: int, parts: int, max_parts: tl.constexpr,
    strip_width: tl.constexpr, align: tl.constexpr, block_rows: tl.constexpr,
    block_cols: tl.constexpr,
) -> None:  # fmt: skip
    """Each program adds `block_cols` output columns of one module's update to one tile."""
    col = tl.program_id(1) * block_cols
    tile = tiles + 3 * tl.program_id(0)
    module = tl.program_id(2)
    target = targets + 4 * module
    out_start, width = _columns(target, align)
    count = tl.load(tile + 2)
    if (count == 0) | (col >= width):
        return
    record = records + tl.load(tile).to(tl.int64) * unit
    entry = record + tl.load(target)
    rank = tl.load(entry + RANK)
    if rank == 0:
        return
    scale = tl.load(entry + SCALE).to(tl.float32, bitcast=True)
    b_strips = record + tl.load(target + 1)
    i = tl.arange(0, block_rows)[:, None]
    rows = (tl.load(tile + 1) + i).to(tl.int64)
    k = col + tl.arange(0, block_cols)[None, :]
    total = tl.zeros((block_rows, block_cols), tl.float32)
    for first in range(0, rank, BLOCK_RANK):
        j = first + tl.arange(0, BLOCK_RANK)
        partials = low + rows * row_stride + module * module_stride + j[None, :]
        summed = tl.zeros((block_rows, BLOCK_RANK), tl.float32)
        for part in tl.static_range(max_parts):
            summed += tl.load(partials, mask=(i < count) & (part < parts), other=0)
            partials += part_stride
        summed = tl.where(j[None, :] < rank, summed * scale, 0)
        b_rows = arena + _row_starts(b_strips, address_stride, j, rank, col, width, strip_width)
        b = tl.load(b_rows[:, None] + k, mask=(j[:, None] < rank) & (k < width), other=0)
        total = tl.dot(summed.to(b.dtype), b, total, input_precision="ieee")
    out, inside = y + rows * y_stride + out_start + k, (i < count) & (k < width)
    tl.store(out, tl.load(out, mask=inside) + total, mask=inside)


@triton.jit(do_not_specialize=["unit", "address_stride", "batch_rows"])
def _add_per_head(
    y: tl.tensor, x: tl.tensor, arena: tl.tensor, records: tl.tensor, unit: int,
    address_stride: int, target: tl.tensor, tiles: tl.tensor, batch_rows: int, inputs: tl.constexpr,
    outputs: tl.constexpr, first: tl.constexpr, head_width: tl.constexpr, a_width: tl.constexpr,
    b_width: tl.constexpr, transposed: tl.constexpr, strip_width: tl.constexpr,
    block_rows: tl.constexpr, block_cols: tl.constexpr,
) -> None:  # fmt: skip
    """Each program shrinks one head of one tile, and expands it into `block_cols` outputs."""
    tile, head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    count = tl.load(tile + 2)
    if count == 0:
        return
    record = records + tl.load(tile).to(tl.int64) * unit
    entry, b_strips = record + tl.load(target), record + tl.load(target + 1)
    rank = tl.load(entry + RANK)
    if rank == 0:
        return
    # Each factor's strip addresses, the first column that this head uses, and its whole width.
    a = b_strips - (a_width + strip_width - 1) // strip_width, 0 * head, a_width
    b = b_strips, head * head_width + first, b_width
    down_strips, down_start, down_width = b if transposed else a
    up_strips, up_start, up_width = a if transposed else b
    i, d = tl.arange(0, block_rows)[:, None], tl.arange(0, block_cols)[None, :]
    rows = head.to(tl.int64) * batch_rows + tl.load(tile + 1) + i
    up_col = (up_start // block_cols + tl.program_id(2)) * block_cols
    if up_col >= up_start + outputs:
        return
    is_output = (up_col + d >= up_start) & (up_col + d < up_start + outputs)
    scale = tl.load(entry + SCALE).to(tl.float32, bitcast=True)
    total = tl.zeros((block_rows, block_cols), tl.float32)
    for first_rank in range(0, rank, BLOCK_RANK):
        j = first_rank + tl.arange(0, BLOCK_RANK)
        low = tl.zeros((block_rows, BLOCK_RANK), tl.float32)
        for col in range(down_start // block_cols * block_cols, down_start + inputs, block_cols):
            k = col + d
            is_input = (k >= down_start) & (k < down_start + inputs)
            own = tl.load(x + rows * inputs + k - down_start, mask=(i < count) & is_input, other=0)
            at = _row_starts(down_strips, address_stride, j, rank, col, down_width, strip_width)
            down = tl.load(arena + at[:, None] + k, mask=(j[:, None] < rank) & is_input, other=0)
            low = tl.dot(own, tl.trans(down), low, input_precision="ieee")
        at = _row_starts(up_strips, address_stride, j, rank, up_col, up_width, strip_width)
        up = tl.load(
            arena + at[:, None] + up_col + d, mask=(j[:, None] < rank) & is_output, other=0
        )
        total = tl.dot((low * scale).to(up.dtype), up, total, input_precision="ieee")
    out, inside = y + rows * outputs + up_col + d - up_start, (i < count) & is_output
    tl.store(out, tl.load(out, mask=inside) + total, mask=inside)


@triton.jit(do_not_specialize=["unit", "address_stride"])
def _affine(
    y: tl.tensor, arena: tl.tensor, records: tl.tensor, unit: int, address_stride: int,
    targets: tl.tensor, tiles: tl.tensor, y_stride: int, strip_width: tl.constexpr,
    align: tl.constexpr, block_rows: tl.constexpr, block_cols: tl.constexpr,
) -> None:  # fmt: skip
    tile, col = tiles + 3 * tl.program_id(0), tl.program_id(1) * block_cols
    target = targets + 4 * tl.program_id(2)
    out_start, width = _columns(target, align)
    count, record = tl.load(tile + 2), records + tl.load(tile).to(tl.int64) * unit
    if (count == 0) | (col >= width):
        return
    if tl.load(record + tl.load(target) + AFFINE) == 0:
        return
    i, j = tl.arange(0, block_rows)[:, None], tl.arange(0, 2)
    k = col + tl.arange(0, block_cols)[None, :]
    strips = record + tl.load(target + 1)
    starts = _row_starts(strips, address_stride, j, 2, col, width, strip_width)
    both = tl.load(arena + starts[:, None] + k, mask=k < width, other=0).to(tl.float32)
    scale_minus_one, shift = tl.split(tl.trans(both))
    out = y + (tl.load(tile + 1) + i).to(tl.int64) * y_stride + out_start + k
    inside = (i < count) & (k < width)
    values = tl.load(out, mask=inside, other=0).to(tl.float32)
    tl.store(out, values + values * scale_minus_one[None, :] + shift[None, :], mask=inside)


# Triton does not specialise on these sizes, so that a new adapter triggers no compilation.
@triton.jit(do_not_specialize=["rows", "height", "page_rows"])
def _project(
    out: tl.tensor, x: tl.tensor, arena: tl.tensor, pages: tl.tensor, rows: int, height: int,
    width: int, page_elements: int, page_rows: int, block_rows: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    j = tl.program_id(0) * block + tl.arange(0, block)
    i = (tl.program_id(1) * block_rows + tl.arange(0, block_rows)[:, None]).to(tl.int64)
    page = tl.load(pages + j // page_rows, mask=j < height, other=0).to(tl.int64)
    matrix = arena + (page * page_elements + j % page_rows * width)[:, None]
    total = tl.zeros((block_rows, block), tl.float32)
    for col in range(0, width, block):
        k = col + tl.arange(0, block)[None, :]
        inputs = tl.load(x + i * width + k, mask=(i < rows) & (k < width), other=0)
        weights = tl.load(matrix + k, mask=(j[:, None] < height) & (k < width), other=0)
        total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
    tl.store(out + i * height + j[None, :], total, mask=(i < rows) & (j[None, :] < height))


@triton.jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(
    do_not_specialize=["rows", "tiles", "cols", "row_stride", "col_stride"],
    do_not_specialize_on_alignment=["lookup"],
)
def _tile_sorted(
    table: tl.tensor, keys: tl.tensor, lookup: tl.tensor, rows: int, tiles: int, cols: int,
    row_stride: int, col_stride: int, height: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    """One program scans all the rows. Each row that ends a tile writes that tile."""
    used, last_run_start = 0, 0
    for start in range(0, rows, block):
        i = start + tl.arange(0, block)
        key = tl.load(keys + i, mask=i < rows, other=-1)
        before = tl.load(keys + i - 1, mask=(i > 0) & (i < rows), other=-1)
        after = tl.load(keys + i + 1, mask=i + 1 < rows, other=-1)
        run_start = tl.associative_scan(tl.where(key != before, i, last_run_start), 0, _maximum)
        place = (i - run_start) % height
        is_last = (i < rows) & ((key != after) | (place == height - 1))
        value = key.to(tl.int32)
        if lookup is not None:
            at = key // cols * row_stride + key % cols * col_stride
            value = tl.load(lookup + at, mask=is_last, other=-1)
        is_last &= value >= 0
        tile = table + 3 * (used + tl.cumsum(is_last.to(tl.int32), 0) - 1)
        tl.store(tile, value, mask=is_last)
        tl.store(tile + 1, i - place, mask=is_last)
        tl.store(tile + 2, place + 1, mask=is_last)
        used, last_run_start = used + tl.sum(is_last.to(tl.int32)), tl.max(run_start)
    for start in range(3 * used, 3 * tiles, block):
        i = start + tl.arange(0, block)
        tl.store(table + i, 0, mask=i < 3 * tiles)
