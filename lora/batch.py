"""The adapter of each row in a batch, and the calls that apply those adapters to a layer.

The model keeps no active adapter. Every forward pass receives a `LoraBatch` as an argument.
"""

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
    """Build `Tiles.table` on the host from each row's slot, with at most `height` rows per tile."""
    table = tile_rows(slots, height)
    table[:, 0] *= pool.layout.row_size
    return table


@dataclass(frozen=True)
class LoraBatch:
    """The LoRA inputs of one forward pass. A `site` argument comes from `DirectoryLayout.index`."""

    pool: AdapterPool
    slots: Tensor  # [rows]: each row's adapter slot, or NO_ADAPTER
    tiles: Tiles
    needs: KernelNeeds
    distinct: int  # An upper bound on the number of distinct values in `slots`, NO_ADAPTER included

    @classmethod
    def of(
        cls,
        pool: AdapterPool,
        slots: NDArray[np.int32],
        upload: Callable[[NDArray[np.int32]], Tensor],
    ) -> "LoraBatch":
        """Build a batch from each row's slot. `upload` copies a host array to the device."""
        height, distinct = tile_height(len(slots)), set(slots.tolist())
        needs = pool.needs(distinct - {NO_ADAPTER})
        tiles = Tiles(upload(adapter_tiles(pool, slots, height)), height, needs.max_rank)
        return cls(pool, upload(slots), tiles, needs, len(distinct))

    @classmethod
    def for_capture(cls, pool: AdapterPool, rows: int, needs: KernelNeeds) -> "LoraBatch":
        """Build a batch in which no row has an adapter, for CUDA graph capture and warm-up.

        The batch launches every kernel that `needs` lists, and has room for one tile per row. So
        `slots` and `tiles.table` can be overwritten in place with any adapters that `needs` covers.
        """
        tiles = Tiles(pool.directory.new_zeros((rows, 3)), tile_height(rows), needs.max_rank)
        return cls(pool, pool.directory.new_full((rows,), NO_ADAPTER), tiles, needs, rows)

    def adapt(self, y: Tensor, x: Tensor, site: int) -> None:
        """Apply each row's adapter, in place, to the output `y` of a base projection of `x`.

        `x` is `[rows, inputs]` and `y` is `[rows, outputs]`, both as this TP rank holds them. `y`
        includes the base bias and has not been all-reduced yet. With fully sharded LoRA this method
        runs an all-reduce, so every TP rank must call it.
        """
        pool, tables = self.pool, self.pool.tables[site]
        if self.needs.low_rank >> site & 1:
            if pool.layout.fully_sharded:
                shrunk = pool.kernels.shrink(x, tables, self.tiles).sum(0, keepdim=True)
                pool.kernels.expand(y, pool.group.all_reduce(shrunk), tables, self.tiles)
            else:
                pool.kernels.add_low_rank(y, x, tables, self.tiles)
        if self.needs.affine >> site & 1:
            pool.kernels.affine(y, tables, self.tiles)

    def norm_weights(self, base: Tensor, site: int) -> Tensor:
        """Return a norm's weights, given the base model's as `[1, width]`.

        The result is `base` itself, unless an adapter in the batch replaces this norm's weights.
        Then it is `[rows, width]`, with each row's own weights.
        """
        if not self.needs.affine >> site & 1:
            return base
        weights = base.repeat(len(self.slots), 1)
        self.pool.kernels.affine(weights, self.pool.tables[site], self.tiles)
        return weights

    def sort_pairs(self, experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sort an MoE layer's token-expert pairs by expert, and then by adapter slot.

        `experts` is `[rows, top_k]`, the router's choices. Returns three `[rows * top_k]` tensors:
        each sorted pair's expert, its slot, and its index in `experts.flatten()`.
        """
        span = len(self.pool.directory) + 1
        keys, order = (
            (experts * span + (self.slots[:, None] - NO_ADAPTER)).flatten().sort(stable=True)
        )
        return keys // span, keys % span + NO_ADAPTER, order

    def for_pairs(self, experts: Tensor, slots: Tensor, site: int) -> "LoraBatch":
        """Return the batch to `adapt` an expert projection with, whose rows are token-expert pairs.

        `experts` and `slots` come from `sort_pairs`. Each tile of the result has one expert and one
        adapter. The tiles are built on the device, so a CUDA graph can capture this call.
        """
        if not self.needs.low_rank >> site & 1:
            return self
        layout, span = self.pool.layout, len(self.pool.directory) + 1
        count, stride = layout.sites[site].projection.experts, layout.sites[site].expert_stride
        height = tile_height(len(experts), count)
        _, firsts, rows = tile_sorted(experts * span + slots, height, count * self.distinct).T
        offsets = slots[firsts].clamp(min=0) * layout.row_size + experts[firsts] * stride
        table = torch.stack([offsets, firsts, rows * (slots[firsts] != NO_ADAPTER)], dim=1).int()
        return replace(self, tiles=Tiles(table, height, self.tiles.max_rank))
