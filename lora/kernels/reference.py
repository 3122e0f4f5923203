"""`LoraKernels` in plain torch: slow but simple, as the reference for testing the others."""

from collections.abc import Iterator

import torch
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
from lora.kernels import SiteTables, Tiles


def add_low_rank(y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles) -> None:
    expand(y, shrink(x, site, tiles), site, tiles)


def shrink(x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
    low = x.new_zeros((1, len(x), len(site.b.table), tiles.max_rank), dtype=torch.float32)
    x = x[:, site.in_start : site.in_start + site.in_width].float()
    for rows, module, directory, rank in _where_set(RANK, site, tiles):
        entry = int(site.b.table[module, 0])
        a = _gather(site, directory[entry + A_STRIPS :], rank, site.in_width, MAX_STRIPS)
        low[0, rows, module, :rank] = x[rows] @ a.T
    return low


def expand(y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
    for rows, module, directory, rank in _where_set(RANK, site, tiles):
        entry, strips, start, width = site.b.table[module].tolist()
        scale = directory.view(torch.float32)[entry + SCALE]
        b = _gather(site, directory[strips:], rank, width, MAX_STRIPS)
        y[rows, start : start + width] += scale * low[:, rows, module, :rank].sum(0) @ b


def affine(y: Tensor, site: SiteTables, tiles: Tiles) -> None:
    for rows, module, directory, _ in _where_set(AFFINE, site, tiles):
        _, strips, start, width = site.affine.table[module].tolist()
        excess, shift = _gather(site, directory[strips:], 2, width, 1)
        y[rows, start : start + width] += y[rows, start : start + width] * excess + shift


def project(x: Tensor, arena: Tensor, pages: Tensor, stride: int, height: int) -> Tensor:
    rows = arena[pages, : arena.shape[1] // stride * stride].reshape(-1, stride)
    return x.float() @ rows[:height, : x.shape[1]].float().T


def _where_set(
    field: int, site: SiteTables, tiles: Tiles
) -> Iterator[tuple[slice, int, Tensor, int]]:
    """Yield (rows, module index, directory row, value) wherever a tile's `field` is not 0."""
    for offset, first, count in tiles.table.tolist():
        for module, entry in enumerate(site.b.table[:, 0].tolist()):
            if count and (value := int(site.directory[offset + entry + field])):
                yield slice(first, first + count), module, site.directory[offset:], value


def _gather(site: SiteTables, addresses: Tensor, height: int, width: int, per_piece: int) -> Tensor:
    """Reassemble a `[height, width]` float32 matrix from the strips at `addresses`.

    `per_piece` is the number of addresses reserved for each `strip_width` columns.
    """
    j = torch.arange(height, device=addresses.device)[:, None]
    k = torch.arange(width, device=addresses.device)
    piece, col = k // site.strip_width, k % site.strip_width
    piece_width = (width - piece * site.strip_width).clamp(max=site.strip_width)
    stride = (piece_width + ROW_ALIGN - 1) // ROW_ALIGN * ROW_ALIGN
    strip = addresses[piece * per_piece + j // STRIP_ROWS].long() * ADDRESS_UNIT
    return site.arena.flatten()[strip + j % STRIP_ROWS * stride + col].float()
