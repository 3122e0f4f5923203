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

from lora import directory
from lora.kernels import SHORT_BATCH, SiteTables, Tiles

RANK = tl.constexpr(directory.RANK)
SCALE = tl.constexpr(directory.SCALE)
AFFINE = tl.constexpr(directory.AFFINE)
A_STRIPS = tl.constexpr(directory.A_STRIPS)
STRIP_ROWS = tl.constexpr(directory.STRIP_ROWS)
MAX_STRIPS = tl.constexpr(directory.MAX_STRIPS)
ROW_ALIGN = tl.constexpr(directory.ROW_ALIGN)
ADDRESS_UNIT = tl.constexpr(directory.ADDRESS_UNIT)
BLOCK_RANK = tl.constexpr(16)

# The split-K factor for short batches, which have too few tiles to occupy the whole GPU.
DECODE_PARTS = 8


def add_low_rank(y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles) -> None:
    expand(y, shrink(x, site, tiles), site, tiles)


def shrink(x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
    parts = DECODE_PARTS if len(x) <= SHORT_BATCH else 1
    # `span` is the input columns per program. It is a power of two no wider than a strip, so that a
    # program's columns never cross a strip boundary.
    span = min(max(triton.next_power_of_2(site.in_width) // parts, 64), site.strip_width)
    parts, modules = triton.cdiv(site.in_width, span), len(site.b.table)
    rank_stride = triton.cdiv(tiles.max_rank, 16) * 16
    low = x.new_empty((parts, len(x), modules, rank_stride), dtype=torch.float32)
    _shrink[len(tiles.table), modules, parts](
        x[:, site.in_start :], low, site.arena, site.directory, site.b.table, tiles.table,
        x.stride(0), *low.stride()[:3],
        width=site.in_width, strip_width=site.strip_width, span=span,
        block_rows=tiles.height, block_cols=min(span, 256 // x.element_size()),
    )  # fmt: skip
    return low


def expand(y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
    block_cols = min(256 if tiles.height == 16 else 128, site.strip_width)
    _expand[len(tiles.table), triton.cdiv(site.b.width, block_cols), len(site.b.table)](
        y, low, site.arena, site.directory, site.b.table, tiles.table,
        y.stride(0), *low.stride()[:3],
        parts=len(low), strip_width=site.strip_width, align=site.b.align,
        block_rows=tiles.height, block_cols=block_cols, num_stages=2,
    )  # fmt: skip


def affine(y: Tensor, site: SiteTables, tiles: Tiles) -> None:
    block_cols = min(256, site.strip_width)
    _affine[len(tiles.table), triton.cdiv(site.affine.width, block_cols), len(site.affine.table)](
        y, site.arena, site.directory, site.affine.table, tiles.table, y.stride(0),
        strip_width=site.strip_width, align=site.affine.align,
        block_rows=tiles.height, block_cols=block_cols,
    )  # fmt: skip


def project(x: Tensor, arena: Tensor, pages: Tensor, stride: int, height: int) -> Tensor:
    out, block = x.new_empty((len(x), height), dtype=torch.float32), 64
    _project[triton.cdiv(height, block), triton.cdiv(len(x), 16)](
        out, x, arena, pages, len(x), height, x.shape[1], stride, arena.shape[1],
        arena.shape[1] // stride, block_rows=16, block=block,
    )  # fmt: skip
    return out


@triton.jit
def _row_starts(
    addresses: tl.tensor, j: tl.tensor, rank: tl.tensor, col: tl.tensor, width: tl.tensor,
    strip_width: tl.constexpr, per_piece: tl.constexpr = MAX_STRIPS,
) -> tl.tensor:  # fmt: skip
    """Return offsets such that element `[j, k]` of a factor is at `arena + offset + k`.

    The offsets are valid only for columns `k` in the same strip as column `col`. `per_piece` is the
    number of addresses that the directory reserves for each `strip_width` columns.
    """
    piece = col // strip_width
    piece_width = tl.minimum(width - piece * strip_width, strip_width)
    stride = (piece_width + ROW_ALIGN - 1) // ROW_ALIGN * ROW_ALIGN
    strip = tl.load(addresses + piece * per_piece + j // STRIP_ROWS, mask=j < rank, other=0)
    return strip.to(tl.int64) * ADDRESS_UNIT + (j % STRIP_ROWS * stride - piece * strip_width)


@triton.jit
def _columns(target: tl.tensor, align: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a module's first output column and its width, from its row of `Outputs.table`."""
    # Dividing and multiplying by `align` changes no value, but proves alignment to the compiler.
    return tl.load(target + 2) // align * align, tl.load(target + 3) // align * align


@triton.jit
def _shrink(
    x: tl.tensor, low: tl.tensor, arena: tl.tensor, directory: tl.tensor, targets: tl.tensor,
    tiles: tl.tensor, x_stride: int, part_stride: int, row_stride: int,
    module_stride: int, width: tl.constexpr, strip_width: tl.constexpr, span: tl.constexpr,
    block_rows: tl.constexpr, block_cols: tl.constexpr,
) -> None:  # fmt: skip
    """Each program multiplies `span` input columns of one tile by one module's A."""
    tile, module, part = tiles + 3 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(tile + 2)
    if count == 0:
        return
    entry = directory + tl.load(tile) + tl.load(targets + 4 * module)
    rank = tl.load(entry + RANK)
    i = tl.arange(0, block_rows)[:, None]
    rows = (tl.load(tile + 1) + i).to(tl.int64)
    start = part * span
    for first in range(0, rank, BLOCK_RANK):
        j = first + tl.arange(0, BLOCK_RANK)
        a_rows = arena + _row_starts(entry + A_STRIPS, j, rank, start, width, strip_width)
        total = tl.zeros((block_rows, BLOCK_RANK), tl.float32)
        for col in range(start, tl.minimum(start + span, width), block_cols):
            k = col + tl.arange(0, block_cols)[None, :]
            inputs = tl.load(x + rows * x_stride + k, mask=(i < count) & (k < width), other=0)
            a = tl.load(a_rows[:, None] + k, mask=(j[:, None] < rank) & (k < width), other=0)
            total = tl.dot(inputs, tl.trans(a), total, input_precision="ieee")
        out = low + part * part_stride + rows * row_stride + module * module_stride
        tl.store(out + j[None, :], total, mask=i < count)


@triton.jit
def _expand(
    y: tl.tensor, low: tl.tensor, arena: tl.tensor, directory: tl.tensor, targets: tl.tensor,
    tiles: tl.tensor, y_stride: int, part_stride: int, row_stride: int,
    module_stride: int, parts: tl.constexpr, strip_width: tl.constexpr, align: tl.constexpr,
    block_rows: tl.constexpr, block_cols: tl.constexpr,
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
    directory_row = directory + tl.load(tile)
    entry = directory_row + tl.load(target)
    rank = tl.load(entry + RANK)
    if rank == 0:
        return
    scale = tl.load(entry + SCALE).to(tl.float32, bitcast=True)
    b_strips = directory_row + tl.load(target + 1)
    i = tl.arange(0, block_rows)[:, None]
    rows = (tl.load(tile + 1) + i).to(tl.int64)
    k = col + tl.arange(0, block_cols)[None, :]
    total = tl.zeros((block_rows, block_cols), tl.float32)
    for first in range(0, rank, BLOCK_RANK):
        j = first + tl.arange(0, BLOCK_RANK)
        partials = low + rows * row_stride + module * module_stride + j[None, :]
        summed = tl.zeros((block_rows, BLOCK_RANK), tl.float32)
        for part in tl.static_range(parts):
            summed += tl.load(partials + part * part_stride, mask=i < count, other=0)
        summed = tl.where(j[None, :] < rank, summed * scale, 0)
        b_rows = arena + _row_starts(b_strips, j, rank, col, width, strip_width)
        b = tl.load(b_rows[:, None] + k, mask=(j[:, None] < rank) & (k < width), other=0)
        total = tl.dot(summed.to(b.dtype), b, total, input_precision="ieee")
    out, inside = y + rows * y_stride + out_start + k, (i < count) & (k < width)
    tl.store(out, tl.load(out, mask=inside) + total, mask=inside)


@triton.jit
def _affine(
    y: tl.tensor, arena: tl.tensor, directory: tl.tensor, targets: tl.tensor, tiles: tl.tensor,
    y_stride: int, strip_width: tl.constexpr, align: tl.constexpr, block_rows: tl.constexpr,
    block_cols: tl.constexpr,
) -> None:  # fmt: skip
    tile, col = tiles + 3 * tl.program_id(0), tl.program_id(1) * block_cols
    target = targets + 4 * tl.program_id(2)
    out_start, width = _columns(target, align)
    count, directory_row = tl.load(tile + 2), directory + tl.load(tile)
    if (count == 0) | (col >= width):
        return
    if tl.load(directory_row + tl.load(target) + AFFINE) == 0:
        return
    i, j = tl.arange(0, block_rows)[:, None], tl.arange(0, 2)
    k = col + tl.arange(0, block_cols)[None, :]
    starts = _row_starts(directory_row + tl.load(target + 1), j, 2, col, width, strip_width, 1)
    both = tl.load(arena + starts[:, None] + k, mask=k < width, other=0).to(tl.float32)
    scale_minus_one, shift = tl.split(tl.trans(both))
    out = y + (tl.load(tile + 1) + i).to(tl.int64) * y_stride + out_start + k
    inside = (i < count) & (k < width)
    values = tl.load(out, mask=inside, other=0).to(tl.float32)
    tl.store(out, values + values * scale_minus_one[None, :] + shift[None, :], mask=inside)


# Triton does not specialise on these sizes, so a new adapter seldom triggers a compilation.
@triton.jit(do_not_specialize=["rows", "height", "page_rows"])
def _project(
    out: tl.tensor, x: tl.tensor, arena: tl.tensor, pages: tl.tensor, rows: int, height: int,
    width: int, stride: int, page_elements: int, page_rows: int, block_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:  # fmt: skip
    j = tl.program_id(0) * block + tl.arange(0, block)
    i = (tl.program_id(1) * block_rows + tl.arange(0, block_rows)[:, None]).to(tl.int64)
    page = tl.load(pages + j // page_rows, mask=j < height, other=0).to(tl.int64)
    matrix = arena + (page * page_elements + j % page_rows * stride)[:, None]
    total = tl.zeros((block_rows, block), tl.float32)
    for col in range(0, width, block):
        k = col + tl.arange(0, block)[None, :]
        inputs = tl.load(x + i * width + k, mask=(i < rows) & (k < width), other=0)
        weights = tl.load(matrix + k, mask=(j[:, None] < height) & (k < stride), other=0)
        total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
    tl.store(out + i * height + j[None, :], total, mask=(i < rows) & (j[None, :] < height))
