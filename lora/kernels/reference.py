"""The LoRA kernels in plain torch: slow, and plainly right."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lora.directory import A_STRIPS, ADDRESS_UNIT, MAX_STRIPS, RANK, ROW_ALIGN, SCALE, STRIP_ROWS
from lora.kernels import SiteTables, Tiles


def shrink(x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
    low = x.new_zeros((1, len(x), len(site.targets), tiles.max_rank), dtype=torch.float32)
    x = x[:, site.in_start : site.in_start + site.in_width].float()
    for rows, module, directory_row, rank in _products(site, tiles):
        entry = int(site.targets[module, 0])
        a = _factor(site, directory_row[entry + A_STRIPS :], rank, site.in_width)
        low[0, rows, module, :rank] = x[rows] @ a.T
    return low


def expand(y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
    for rows, module, directory_row, rank in _products(site, tiles):
        entry, b_strips, start, width = site.targets[module].tolist()
        scale = directory_row.view(torch.float32)[entry + SCALE]
        b = _factor(site, directory_row[b_strips:], rank, width)
        y[rows, start : start + width] += scale * low[:, rows, module, :rank].sum(0) @ b


def _products(site: SiteTables, tiles: Tiles) -> Iterator[tuple[slice, int, Tensor, int]]:
    """The rows, module, directory row and rank of each product that the batch needs."""
    for slot, first, count in tiles.table.tolist():
        for module, entry in enumerate(site.targets[:, 0].tolist()):
            if count and (rank := int(site.directory[slot, entry + RANK])):
                yield slice(first, first + count), module, site.directory[slot], rank


def _factor(site: SiteTables, addresses: Tensor, rank: int, width: int) -> Tensor:
    """Gather a `[rank, width]` factor from its strips."""
    j = torch.arange(rank, device=addresses.device)[:, None]
    k = torch.arange(width, device=addresses.device)
    piece, col = k // site.strip_width, k % site.strip_width
    piece_width = (width - piece * site.strip_width).clamp(max=site.strip_width)
    stride = (piece_width + ROW_ALIGN - 1) // ROW_ALIGN * ROW_ALIGN
    strip = addresses[piece * MAX_STRIPS + j // STRIP_ROWS].long() * ADDRESS_UNIT
    return site.arena.flatten()[strip + j % STRIP_ROWS * stride + col].float()
