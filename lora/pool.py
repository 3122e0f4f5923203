"""The adapters that lie in one rank's arena, and their use by a batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.config import MAX_RANK
from lora.directory import NO_ADAPTER, DirectoryLayout, Site
from lora.kernels import LoraKernels, SiteTables, Tiles
from lora.packing import Image


class AdapterPool:
    """A fixed directory over the arena's pages. The scheduler decides what goes where."""

    def __init__(
        self,
        arena: Tensor,
        layout: DirectoryLayout,
        slots: int,
        kernels: LoraKernels,
        all_reduce: Callable[[Tensor], Tensor],
    ) -> None:
        self.arena = arena
        self.layout = layout
        self.kernels = kernels
        self.all_reduce = all_reduce
        # Kernels read only the rows of installed slots, so the rest need no value.
        self.directory = arena.new_empty((slots, layout.row_size), dtype=torch.int32)
        self.tables = [self._tables(site) for site in layout.sites]
        self._max_ranks = [0] * slots
        self._sites = [0] * slots

    def install(self, slot: int, image: Image, pages: list[int]) -> None:
        """Copy an adapter in. No step may be using the slot or the pages."""
        for page, values in zip(pages, image.pages, strict=True):
            self.arena[page].copy_(values, non_blocking=True)
        self.directory[slot].copy_(torch.from_numpy(image.row_at(pages)))
        self._max_ranks[slot], self._sites[slot] = image.max_rank, image.sites

    def batch(
        self, slots: NDArray[np.int32], upload: Callable[[NDArray[np.int32]], Tensor]
    ) -> "LoraBatch":
        """The batch whose row `i` uses the adapter in `slots[i]`."""
        height = tile_height(len(slots))
        table = tile_rows(slots, height)
        max_rank, sites = 0, 0
        for slot in set(table[:, 0].tolist()):
            max_rank = max(max_rank, self._max_ranks[slot])
            sites |= self._sites[slot]
        return LoraBatch(self, Tiles(upload(table), height, max_rank), sites)

    def open_batch(self, table: Tensor, adapted: bool) -> "LoraBatch":
        """A batch that assumes nothing about its adapters, so that `table` can be rewritten."""
        every_site = (1 << len(self.tables)) - 1
        tiles = Tiles(table, tile_height(len(table)), MAX_RANK)
        return LoraBatch(self, tiles, every_site if adapted else 0)

    def _tables(self, site: Site) -> SiteTables:
        targets = [(t.entry, t.b_strips, t.out_start, t.out_width) for t in site.targets]
        return SiteTables(
            arena=self.arena,
            directory=self.directory,
            targets=torch.tensor(targets, dtype=torch.int32, device=self.arena.device),
            strip_width=self.layout.strip_width,
            in_start=site.in_start,
            in_width=len(site.cols),
            out_width=max(t.out_width for t in site.targets),
            out_align=math.gcd(16, *(n for t in site.targets for n in (t.out_start, t.out_width))),
        )


@dataclass(frozen=True)
class LoraBatch:
    """Which adapter each row of a step uses. A model holds no adapter state of its own."""

    pool: AdapterPool
    tiles: Tiles
    sites: int  # a bit for each site that some adapter in the batch changes

    def add_to(self, y: Tensor, x: Tensor, site: int) -> None:
        """Add each row's `scale * B @ A @ x` to the base projection's output `y`."""
        if not self.sites >> site & 1:
            return
        pool = self.pool
        low = pool.kernels.shrink(x, pool.tables[site], self.tiles)
        if pool.layout.fully_sharded:
            low = pool.all_reduce(low.sum(0, keepdim=True))
        pool.kernels.expand(y, low, pool.tables[site], self.tiles)


def tile_height(rows: int) -> int:
    """Short tiles suit decoding, where few rows share an adapter."""
    return 16 if rows <= 512 else 64


def tile_rows(slots: NDArray[np.int32], height: int) -> NDArray[np.int32]:
    """Cut runs of rows that share an adapter into tiles of (slot, first row, row count)."""
    rows = np.arange(len(slots))
    starts_run = np.diff(slots, prepend=NO_ADAPTER - 1) != 0
    place_in_run = rows - np.maximum.accumulate(rows * starts_run)
    firsts = rows[place_in_run % height == 0]
    table = np.stack([slots[firsts], firsts, np.diff(firsts, append=len(slots))], axis=1)
    return np.array(table[table[:, 0] != NO_ADAPTER], np.int32)
