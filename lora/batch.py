"""Which adapter each row of a step uses. A model holds no adapter state of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.directory import NO_ADAPTER
from lora.kernels import Tiles
from lora.memory.packing import KernelNeeds
from lora.memory.pool import AdapterPool
from lora.memory.tiling import tile_height, tile_rows, tile_sorted


def adapter_tiles(pool: AdapterPool, slots: NDArray[np.int32], height: int) -> NDArray[np.int32]:
    """The table of `Tiles` for rows that use these slots."""
    table = tile_rows(slots, height)
    table[:, 0] *= pool.layout.row_size
    return table


@dataclass(frozen=True)
class LoraBatch:
    pool: AdapterPool
    slots: Tensor  # [rows]
    tiles: Tiles
    needs: KernelNeeds
    distinct: int  # no more slots than this differ, counting the base model's

    @classmethod
    def of(
        cls,
        pool: AdapterPool,
        slots: NDArray[np.int32],
        upload: Callable[[NDArray[np.int32]], Tensor],
    ) -> "LoraBatch":
        height, distinct = tile_height(len(slots)), set(slots.tolist())
        needs = pool.needs(distinct - {NO_ADAPTER})
        tiles = Tiles(upload(adapter_tiles(pool, slots, height)), height, needs.max_rank)
        return cls(pool, upload(slots), tiles, needs, len(distinct))

    @classmethod
    def blank(cls, pool: AdapterPool, rows: int, needs: KernelNeeds) -> "LoraBatch":
        """A batch that assumes nothing but `needs`, so that its tables can be rewritten."""
        tiles = Tiles(pool.directory.new_zeros((rows, 3)), tile_height(rows), needs.max_rank)
        return cls(pool, pool.directory.new_full((rows,), NO_ADAPTER), tiles, needs, rows)

    def adapt(self, y: Tensor, x: Tensor, site: int) -> None:
        """Turn a base projection's output `y` into each row's adapter's."""
        pool, tables = self.pool, self.pool.tables[site]
        if self.needs.low_rank >> site & 1:
            if pool.layout.fully_sharded:
                low = pool.kernels.shrink(x, tables, self.tiles).sum(0, keepdim=True)
                pool.kernels.expand(y, pool.group.all_reduce(low), tables, self.tiles)
            else:
                pool.kernels.add_low_rank(y, x, tables, self.tiles)
        if self.needs.affine >> site & 1:
            pool.kernels.affine(y, tables, self.tiles)

    def norm_weights(self, base: Tensor, site: int) -> Tensor:
        """A norm's one row of weights, or if some adapter replaces it, one for each row."""
        if not self.needs.affine >> site & 1:
            return base
        weights = base.repeat(len(self.slots), 1)
        self.pool.kernels.affine(weights, self.pool.tables[site], self.tiles)
        return weights

    def sort_pairs(self, experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sort the token-expert pairs `[rows, chosen]` by expert and adapter.

        Returns each sorted pair's expert, its slot, and its place in `experts.flatten()`.
        """
        span = len(self.pool.directory) + 1
        keys, order = (
            (experts * span + (self.slots[:, None] - NO_ADAPTER)).flatten().sort(stable=True)
        )
        return keys // span, keys % span + NO_ADAPTER, order

    def for_pairs(self, experts: Tensor, slots: Tensor, site: int) -> "LoraBatch":
        """The batch at one site of experts, whose rows are sorted pairs."""
        if not self.needs.low_rank >> site & 1:
            return self
        layout, span = self.pool.layout, len(self.pool.directory) + 1
        count, stride = layout.sites[site].projection.experts, layout.sites[site].expert_stride
        height = tile_height(len(experts), count)
        _, firsts, rows = tile_sorted(experts * span + slots, height, count * self.distinct).T
        offsets = slots[firsts].clamp(min=0) * layout.row_size + experts[firsts] * stride
        table = torch.stack([offsets, firsts, rows * (slots[firsts] != NO_ADAPTER)], dim=1).int()
        return replace(self, tiles=Tiles(table, height, self.tiles.max_rank))
