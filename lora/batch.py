"""The adapter of each row in a batch, and the calls that apply those adapters to a layer.

The model keeps no active adapter. Every forward pass receives a `LoraBatch` as an argument.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.directory import NO_ADAPTER
from lora.kernels import Tiles
from lora.memory.packing import KernelNeeds
from lora.memory.pool import AdapterPool
from lora.memory.tiling import tile_height, tile_rows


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
        tiles = Tiles(upload(tile_rows(slots, height)), height, needs.max_rank)
        return cls(pool, upload(slots), tiles, needs, len(distinct))

    def adapt(self, y: Tensor, x: Tensor, site: int) -> None:
        """Apply each row's adapter, in place, to the output `y` of a base projection of `x`.

        `x` is `[rows, inputs]` and `y` is `[rows, outputs]`, both as this TP rank holds them. `y`
        includes the base bias and has not been all-reduced yet. With fully sharded LoRA this method
        runs an all-reduce, so every TP rank must call it.
        """
        self.add_low_rank(y, x, site)
        self.apply_affine(y, site)

    def add_low_rank(self, y: Tensor, x: Tensor, site: int) -> None:
        """The first part of `adapt`. It may come before the base bias."""
        pool, tables = self.pool, self.pool.tables[site]
        if not self.has_low_rank(site):
            return
        if pool.layout.fully_sharded and pool.group.process_group:
            shrunk = pool.kernels.shrink(x, tables, self.tiles).sum(0, keepdim=True)
            pool.kernels.expand(y, pool.group.all_reduce(shrunk), tables, self.tiles)
        else:
            pool.kernels.add_low_rank(y, x, tables, self.tiles)

    def has_low_rank(self, site: int) -> bool:
        return bool(self.needs.low_rank >> site & 1)

    def apply_affine(self, y: Tensor, site: int) -> None:
        """The last part of `adapt`, which follows the low-rank update and the base bias."""
        if self.needs.affine >> site & 1:
            self.pool.kernels.affine(y, self.pool.tables[site], self.tiles)

    def adapt_heads(self, y: Tensor, x: Tensor, site: int, first: int, transposed: bool) -> None:
        """Add an absorbed projection's low-rank update, as `LoraKernels.add_per_head` describes."""
        if self.has_low_rank(site):
            tables = self.pool.tables[site]
            self.pool.kernels.add_per_head(y, x, tables, self.tiles, first, transposed)

    def affine_terms(self, site: int) -> tuple[Tensor, Tensor] | None:
        """Return each row's float32 scale and shift of a site's outputs, if any row has them."""
        if not self.needs.affine >> site & 1:
            return None
        ones = self.slots.new_ones((1, self.pool.tables[site].affine.width), dtype=torch.float32)
        shift = self.norm_weights(ones * 0, site)
        return self.norm_weights(ones, site).sub_(shift), shift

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

    def sort_pairs(
        self, experts: Tensor, sites: Sequence[int], height: int
    ) -> tuple[Tensor, Tensor, "LoraBatch"]:
        """Sort an MoE layer's token-expert pairs by expert, and then by adapter.

        `experts` is `[rows, top_k]`, the router's choices, and `sites` are the experts'
        projections. Returns each sorted pair's expert, its index in `experts.flatten()`, and the
        batch to `adapt` those sites with, whose rows are the pairs. Each of its tiles has one
        expert and one adapter. They are built on the device, so a CUDA graph can capture this call.
        """
        if not any(map(self.has_low_rank, sites)):
            keys, order = experts.flatten().sort(stable=True)
            return keys, order, self
        site, directory = self.pool.layout.sites[sites[0]], self.pool.directory
        count, span = site.projection.experts, len(directory)
        keys = torch.add(self.slots[:, None] % span, experts, alpha=span)
        keys, order = keys.flatten().sort(stable=True)
        records = directory[:, site.expert_records : site.expert_records + count].T
        table = self.pool.kernels.tile_sorted(keys, height, count * self.distinct, records)
        return keys // span, order, replace(self, tiles=Tiles(table, height, self.tiles.max_rank))
