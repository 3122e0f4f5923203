"""Assigning one TP rank's shard of an adapter to pages, from its shapes alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from lora.checkpoint.bind import bind
from lora.checkpoint.bind.claims import TensorInfo
from lora.checkpoint.config import AdapterConfig
from lora.checkpoint.plan import LoadPlan, ModuleUpdate
from lora.checkpoint.refusal import RefusedError
from lora.directory import (
    A_STRIPS,
    ADDRESS_UNIT,
    MAX_STRIPS,
    ROW_ALIGN,
    STRIP_ROWS,
    DirectoryLayout,
)
from lora.layout import Axis, Rule

HashableHeader = tuple[tuple[str, TensorInfo], ...]
# The kinds of matrix stored for a module. "rows" are replaced rows of the embedding or LM head.
Part = Literal["a", "b", "affine", "rows"]


@dataclass(slots=True)
class Strip:
    """A block of A, transposed B or an affine update, stored contiguously within one page."""

    rows: slice
    cols: slice
    entry: int  # The index in the directory row that holds the strip's address
    size: int  # In elements, with padding
    start: int = 0  # The element offset in the adapter's pages, as if they were contiguous


class Table(NamedTuple):
    """Where one matrix of an embedding or LM head update is stored.

    The matrix is split by row among the TP ranks, and has pages of its own. Its height can depend
    on the adapter's vocabulary size, so the fixed-size directory cannot describe it.
    """

    height: int
    width: int
    held: range  # This TP rank's rows; may run past `height`, so that all ranks have equally many
    stride: int  # Elements from one row to the next
    page_rows: int  # Rows per page
    pages: range  # Indices into the adapter's own list of pages


class PagePlan:
    """The position of each of an adapter's matrices within its pages, on one TP rank.

    `strips` (for projections and norms) and `tables` (for the embedding and LM head) are keyed by
    module name and `Part`. `pages` is the page count, which is the same on every TP rank because
    shards are equally large. Raises `RefusedError` if a row of a table is longer than a page.
    """

    def __init__(self, plan: LoadPlan, layout: DirectoryLayout) -> None:
        self.plan, self.layout = plan, layout
        self.strips = dict(self._cut_sites(plan))
        self.pages = self._fit([strip for strips in self.strips.values() for strip in strips])
        self.tables: dict[tuple[str, Part], Table] = {}
        lora_targets = layout.lora_targets
        for name in lora_targets.embedding, lora_targets.head:
            update = plan.updates.get(name, ModuleUpdate())
            size = plan.vocabulary
            hidden = lora_targets.hidden.width
            outputs = size if name == lora_targets.head else hidden
            if update.replaced_tokens:
                self._add_table(name, "rows", len(update.replaced_tokens), hidden)
            if update.low_rank:
                rank = update.low_rank.rank
                self._add_table(
                    name, "a", *((rank, hidden) if name == lora_targets.head else (size, rank))
                )
                self._add_table(name, "b", outputs, rank)
            if update.affine:
                self._add_table(name, "affine", outputs, 2)
        self.pages = max(self.pages, 1)

    def _cut_sites(self, plan: LoadPlan) -> Iterator[tuple[tuple[str, Part], list[Strip]]]:
        for site in self.layout.sites:
            for module, entry, b, affine in site.targets:
                if (update := plan.updates.get(module.name)) is None:
                    continue
                if update.low_rank:
                    rank = update.low_rank.rank
                    yield (
                        (module.name, "a"),
                        self._cut(rank, len(site.cols), entry + A_STRIPS, MAX_STRIPS),
                    )
                    yield (module.name, "b"), self._cut(rank, b.width, b.strips, MAX_STRIPS)
                if update.affine:
                    yield (module.name, "affine"), self._cut(2, affine.width, affine.strips, 1)

    def _cut(
        self, height: int, width: int, first_entry: int, entries_per_piece: int
    ) -> list[Strip]:
        """Cut a `[height, width]` matrix into strips.

        Their addresses begin at index `first_entry` of the directory row, which reserves
        `entries_per_piece` addresses for each `strip_width` columns.
        """
        step, strips = self.layout.strip_width, []
        for col in range(0, width, step):
            stride = _round_up(min(step, width - col), ROW_ALIGN)
            for row in range(0, height, STRIP_ROWS):
                entry = first_entry + col // step * entries_per_piece + row // STRIP_ROWS
                size = _round_up(min(STRIP_ROWS, height - row) * stride, ADDRESS_UNIT)
                strips.append(
                    Strip(slice(row, row + STRIP_ROWS), slice(col, col + step), entry, size)
                )
        return strips

    def _fit(self, strips: list[Strip]) -> int:
        """Set each strip's `start` by first-fit decreasing, and return the page count."""
        page_elements, used = self.layout.page_elements, list[int]()
        for size, same_size in groupby(sorted(strips, key=lambda s: -s.size), key=lambda s: s.size):
            page = 0
            for strip in same_size:
                while page < len(used) and used[page] + size > page_elements:
                    page += 1
                if page == len(used):
                    used.append(0)
                strip.start = page * page_elements + used[page]
                used[page] += size
        return len(used)

    def _add_table(self, name: str, part: Part, height: int, width: int) -> None:
        held = Axis("rows", height, rule=Rule.PAD).take(self.layout.shard)
        stride = _round_up(width, ROW_ALIGN)
        if not (page_rows := self.layout.page_elements // stride):
            raise RefusedError(f"{name} has rows of {width}, longer than this small model's pages")
        pages = range(self.pages, self.pages + -(-len(held) // page_rows))
        self.tables[name, part] = Table(height, width, held, stride, page_rows, pages)
        self.pages = pages.stop


def plan_pages(
    config: bytes, header: HashableHeader, copies: frozenset[str] | None, layout: DirectoryLayout
) -> PagePlan:
    """Validate an adapter by its config and tensor shapes, and assign it to pages.

    `config` is the content of `adapter_config.json`, and `copies` is as in `bind`. Raises
    `RefusedError`. The arguments are hashable so that callers can cache the result, since most
    adapters of a deployment share a few shapes.
    """
    plan = bind(layout.lora_targets, AdapterConfig.read(config), dict(header), copies)
    return PagePlan(plan, layout)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
