"""How the attention layers' KV lies in the arena's pages, on one rank.

Layers whose caches have the same shape and window form a group, and a page holds KV of one group.
All pages have the same size, so one of a group with fewer layers holds more tokens. Within a page,
the kernels see blocks: `BLOCK_TOKENS` tokens of one layer.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from lora.layout import Shard
from worker.messages import BLOCK_TOKENS, KVGroup
from worker.models.blocks import CacheSpec


class GroupLayout(NamedTuple):
    block_shape: tuple[int, int, int, int]  # as in `AttentionMetadata.cache`
    layers: int
    page_blocks: int  # how many blocks a page has room for
    window: int | None = None

    @property
    def layer_blocks(self) -> int:
        """The blocks that each layer has in a page."""
        return self.page_blocks // self.layers


class KVLayout:
    """`page_elements` is a page's size in the KV cache's dtype: one block of every layer."""

    def __init__(self, caches: Sequence[CacheSpec], shard: Shard, max_model_len: int) -> None:
        members: dict[tuple[tuple[int, int, int, int], int | None], list[str]] = defaultdict(list)
        for cache in caches:
            heads, halves = cache.heads, 1 if cache.latent else 2
            shape = halves, heads.local_units(shard), BLOCK_TOKENS, heads.unit_width
            slides = cache.window and cache.window < max_model_len
            members[shape, cache.window if slides else None].append(cache.name)
        # Rounded up so that the whole arena is an array of any group's blocks.
        unit = math.lcm(*(math.prod(shape) for shape, _ in members))
        total = sum(math.prod(shape) * len(names) for (shape, _), names in members.items())
        self.page_elements = math.ceil(total / unit) * unit
        self.groups = [
            GroupLayout(shape, len(names), self.page_elements // math.prod(shape), window)
            for (shape, window), names in members.items()
        ]
        self._places = {
            name: (group, layer)
            for group, names in enumerate(members.values())
            for layer, name in enumerate(names)
        }

    def place(self, cache: CacheSpec) -> tuple[int, int]:
        """The index of a layer's group, and the layer's index in it."""
        return self._places[cache.name]

    @property
    def kv_groups(self) -> tuple[KVGroup, ...]:
        """What the scheduler needs to know of the groups."""
        return tuple(
            KVGroup(group.layer_blocks * BLOCK_TOKENS, group.window) for group in self.groups
        )
