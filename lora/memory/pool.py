"""The adapters that are resident in one TP rank's arena."""

import math
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.checkpoint.config import MAX_RANK
from lora.directory import (
    ADDRESS_UNIT,
    NO_ADAPTER,
    NO_RECORD,
    DirectoryLayout,
    LoraSite,
    OutputSlice,
)
from lora.group import TPGroup
from lora.kernels import LoraKernels, Outputs, SiteTables
from lora.layout import SCORE
from lora.memory.packing import KernelNeeds, PackedAdapter
from lora.memory.tiling import tile_rows
from lora.memory.vocabulary import PagedTable, TableUpdate, VocabularyUpdate


class AdapterPool:
    """Owns the directory, and copies adapters into the arena, which is `[pages, page size]`.

    The scheduler chooses every slot and page; the pool allocates nothing. There is no removal: an
    evicted adapter's slot and pages are overwritten when they are reused.
    """

    def __init__(
        self,
        arena: Tensor,
        layout: DirectoryLayout,
        slots: int,
        kernels: LoraKernels,
        group: TPGroup,
    ) -> None:
        self.arena, self.layout, self.kernels, self.group = arena, layout, kernels, group
        # Left uninitialised, because kernels read only the rows of installed slots. The extra row
        # is that of `NO_ADAPTER`, in which MoE layers look up experts as in any other.
        self.directory = arena.new_empty((slots + 1, layout.row_size), dtype=torch.int32)
        self.directory[NO_ADAPTER] = NO_RECORD
        self._words = arena.view(torch.int32).flatten()
        self.tables = [self._site_tables(site) for site in layout.sites]
        self._needs = [KernelNeeds()] * slots
        self._vocabularies: dict[int, VocabularyUpdate] = {}

    def install(
        self,
        slot: int,
        packed: PackedAdapter,
        pages: list[int],
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        """Copy an adapter into the arena's `pages`, and write its directory row at `slot`.

        Runs on a loader thread. No step may be using the slot or the pages. On a GPU, the caller
        must synchronise the current stream before a step uses the adapter. `pause` is called after
        each page, so that the thread can yield the CPU.
        """
        for page, values in zip(pages, packed.pages, strict=True):
            self.arena[page].copy_(values, non_blocking=True)
            pause()
        self._write_records(slot, packed, np.array(pages))
        self._needs[slot] = packed.needs
        self._vocabularies.pop(slot, None)
        lora_targets = self.layout.lora_targets
        if packed.tables or packed.vocabulary != lora_targets.vocabulary.width:
            updates = (
                self._table_update(name, packed, pages)
                for name in (lora_targets.embedding, lora_targets.head, SCORE)
            )
            self._vocabularies[slot] = VocabularyUpdate(packed.vocabulary, *updates)

    def needs(self, slots: set[int]) -> KernelNeeds:
        """Return the combined needs of the adapters in `slots`, which must exclude `NO_ADAPTER`."""
        return reduce(or_, (self._needs[slot] for slot in slots), KernelNeeds())

    def all_needs(
        self, low_rank: bool, affine: bool, max_rank: int = MAX_RANK, experts: bool = True
    ) -> KernelNeeds:
        """Return needs that cover every possible adapter with these kinds of update.

        CUDA graphs are captured with these, so that one graph serves any such adapters.
        """
        sites = [(1 << i, site.projection) for i, site in enumerate(self.layout.sites)]
        sites = [(bit, own) for bit, own in sites if experts or not own.stacked]
        return KernelNeeds(
            max_rank,
            sum(bit for bit, projection in sites if low_rank and projection.input.width),
            sum(bit for bit, projection in sites if affine and not projection.stacked),
        )

    def vocabularies(self, slots: NDArray[np.int32]) -> list[tuple[slice, VocabularyUpdate]]:
        """Given each row's slot, find the row ranges whose adapter has a `VocabularyUpdate`."""
        runs = tile_rows(slots, len(slots)).tolist() if self._vocabularies else []
        return [
            (slice(first, first + count), self._vocabularies[slot])
            for slot, first, count in runs
            if slot in self._vocabularies
        ]

    def _write_records(self, slot: int, packed: PackedAdapter, pages: NDArray[np.int64]) -> None:
        """Fill in the addresses, and write the slot's row and the experts' records."""

        def in_arena(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
            page, offset = np.divmod(offsets, self.layout.page_elements)
            return np.asarray(pages[page] * self.layout.page_elements + offset)

        row, (entries, offsets) = packed.row.copy(), packed.addresses.T
        row[entries] = in_arena(offsets) // ADDRESS_UNIT
        own_row, records = map(torch.from_numpy, np.split(row, [self.layout.row_size]))
        self.directory[slot].copy_(own_row)
        if len(records):
            offsets, sizes = packed.records.T
            shifts = in_arena(offsets) * self.arena.itemsize // 4 - (sizes.cumsum() - sizes)
            index = torch.from_numpy(np.repeat(shifts, sizes) + np.arange(len(records)))
            self._words[index.to(self.arena.device)] = records.to(self.arena.device)

    def _table_update(self, name: str, packed: PackedAdapter, pages: list[int]) -> TableUpdate:
        parts: dict[str, Any] = {
            part: PagedTable(table, gain, pages, self.arena, self.kernels, self.group)
            for (owner, part), (table, gain) in packed.tables.items()
            if owner == name
        }
        tokens = packed.replaced_tokens.get(name)
        return TableUpdate(None if tokens is None else tokens.to(self.arena.device), **parts)

    def _site_tables(self, site: LoraSite) -> SiteTables:
        """Build a site's kernel arguments. They are the same for every expert."""
        targets = [target for target in site.targets if target.expert == 0]
        records, unit = self.directory.flatten(), self.layout.row_size
        if site.projection.stacked:
            records, unit = self._words, ADDRESS_UNIT * self.arena.itemsize // 4

        def outputs(spans: list[OutputSlice]) -> Outputs:
            rows = [
                (t.entry, s.strips, s.start, s.width) for t, s in zip(targets, spans, strict=True)
            ]
            return Outputs(
                self.arena.new_tensor(rows, dtype=torch.int32),
                width=max(span.width for span in spans),
                align=math.gcd(16, *(n for span in spans for n in (span.start, span.width))),
            )

        return SiteTables(
            arena=self.arena,
            records=records,
            unit=unit,
            stride=site.stride,
            strip_width=self.layout.strip_width,
            in_start=site.in_start,
            in_width=len(site.cols),
            b=outputs([target.b for target in targets]),
            affine=outputs([target.affine for target in targets]),
        )
