"""`LoraKernels` in plain torch: slow but simple, as the reference for testing the others."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lora.directory import (
    ADDRESS_UNIT,
    AFFINE,
    RANK,
    ROW_ALIGN,
    SCALE,
    STRIP_ROWS,
)
from lora.kernels import SiteTables, Tiles, max_tiles


def add_low_rank(y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles) -> None:
    expand(y, shrink(x, site, tiles), site, tiles)


def shrink(x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
    low = x.new_zeros((1, len(x), len(site.b.table), tiles.max_rank), dtype=torch.float32)
    x = x[:, site.in_start : site.in_start + site.in_width].float()
    for rows, module, record, rank in _where_set(RANK, site, tiles):
        strips = int(site.b.table[module, 1]) - site.a_strips
        a = _gather(site, record[strips:], rank, site.in_width)
        low[0, rows, module, :rank] = x[rows] @ a.T
    return low


def expand(y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
    for rows, module, record, rank in _where_set(RANK, site, tiles):
        entry, strips, start, width = site.b.table[module].tolist()
        scale = record.view(torch.float32)[entry + SCALE]
        b = _gather(site, record[strips:], rank, width)
        y[rows, start : start + width] += scale * low[:, rows, module, :rank].sum(0) @ b


def add_per_head(
    y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles, first: int, transposed: bool
) -> None:
    entry, strips, _, width = site.b.table[0].tolist()
    count = (x if transposed else y).shape[2]
    for rows, _, record, rank in _where_set(RANK, site, tiles):
        a = _gather(site, record[strips - site.a_strips :], rank, site.in_width)
        b = _gather(site, record[strips:], rank, width).view(rank, len(x), -1)
        parts = b[:, :, first : first + count].transpose(0, 1)
        down, up = (parts, a) if transposed else (a, parts)
        y[:, rows] += record.view(torch.float32)[entry + SCALE] * x[:, rows].float() @ down.mT @ up


def affine(y: Tensor, site: SiteTables, tiles: Tiles) -> None:
    for rows, module, record, _ in _where_set(AFFINE, site, tiles):
        _, strips, start, width = site.affine.table[module].tolist()
        excess, shift = _gather(site, record[strips:], 2, width)
        y[rows, start : start + width] += y[rows, start : start + width] * excess + shift


def project(x: Tensor, arena: Tensor, pages: Tensor, stride: int, height: int) -> Tensor:
    rows = arena[pages, : arena.shape[1] // stride * stride].reshape(-1, stride)
    return x.float() @ rows[:height, : x.shape[1]].float().T


def tile_sorted(keys: Tensor, height: int, distinct: int, lookup: Tensor | None = None) -> Tensor:
    rows = torch.arange(len(keys), device=keys.device)
    place = (rows - torch.searchsorted(keys, keys)) % height
    is_last = (place == height - 1) | (rows + 1 == torch.searchsorted(keys, keys, right=True))
    values = keys if lookup is None else lookup[keys // lookup.shape[1], keys % lookup.shape[1]]
    used = torch.stack([values, rows - place, place + 1], dim=1)[is_last & (values >= 0)]
    table = keys.new_zeros(max_tiles(len(keys), height, distinct), 3, dtype=torch.int32)
    table[: len(used)] = used
    return table


def _where_set(
    field: int, site: SiteTables, tiles: Tiles
) -> Iterator[tuple[slice, int, Tensor, int]]:
    """Yield (rows, module index, record, value) wherever a tile's `field` is not 0."""
    for key, first, count in tiles.table.tolist():
        record = site.records[key * site.unit :]
        for module, entry in enumerate(site.b.table[:, 0].tolist()):
            if count and (value := int(record[entry + field])):
                yield slice(first, first + count), module, record, value


def _gather(site: SiteTables, addresses: Tensor, height: int, width: int) -> Tensor:
    """Reassemble a `[height, width]` float32 matrix from the strips at `addresses`."""
    j = torch.arange(height, device=addresses.device)[:, None]
    k = torch.arange(width, device=addresses.device)
    piece, col = k // site.strip_width, k % site.strip_width
    piece_width = (width - piece * site.strip_width).clamp(max=site.strip_width)
    stride = (piece_width + ROW_ALIGN - 1) // ROW_ALIGN * ROW_ALIGN
    strip = addresses[j // STRIP_ROWS * site.stride + piece].long() * ADDRESS_UNIT
    return site.arena.flatten()[strip + j % STRIP_ROWS * stride + col].float()
