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
    ADDRESS_UNIT,
    ROW_ALIGN,
    STRIP_ROWS,
    DirectoryLayout,
    LoraSite,
    SiteModule,
)
from lora.layout import SCORE, Axis, Rule

HashableHeader = tuple[tuple[str, TensorInfo], ...]
# The kinds of matrix stored for a module. "rows" are rows of the embedding or of a head.
Part = Literal["a", "b", "affine", "rows"]


@dataclass(slots=True)
class Strip:
    """A block of A, transposed B or an affine update, stored contiguously within one page."""

    rows: slice
    cols: slice
    entry: int  # The index in `PackedAdapter.row` that holds the strip's address
    size: int  # In elements, with padding
    start: int = 0  # The element offset in the adapter's pages, as if they were contiguous


class ExpertRecord(NamedTuple):
    """Where one expert's record is, in `PackedAdapter.row` and in the adapter's pages."""

    first: int
    size: int  # In int32 values
    place: Strip  # It is allocated and addressed as a strip is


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

    `strips` (for projections and norms) and `tables` (for the embedding and the heads) are keyed by
    module name and `Part`. `pages` is the page count, which is the same on every TP rank because
    shards are equally large. Raises `RefusedError` if a row or a record is longer than a page.
    """

    def __init__(self, plan: LoadPlan, layout: DirectoryLayout) -> None:
        self.plan, self.layout = plan, layout
        self.row_size = layout.row_size  # Of the directory row and the experts' records together
        self.records: dict[int, ExpertRecord] = {}  # By the index of the address in the row
        self._add_records()
        self.strips = dict(self._cut_sites(plan))
        strips = [strip for strips in self.strips.values() for strip in strips]
        self.pages = self._fit(strips + [record.place for record in self.records.values()])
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
        if plan.head:
            self._add_table(SCORE, "rows", plan.head.labels, lora_targets.hidden.width)
            if plan.head.bias:
                self._add_table(SCORE, "affine", plan.head.labels, 2)
        self.pages = max(self.pages, 1)

    def origin(self, site: LoraSite, target: SiteModule) -> int:
        """The index in `PackedAdapter.row` from which an adapted module's indices count."""
        is_expert = site.projection.stacked
        return self.records[site.expert_records + target.expert].first if is_expert else 0

    def _add_records(self) -> None:
        sizes: dict[int, int] = {}
        for site in (site for site in self.layout.sites if site.projection.stacked):
            for target in site.targets:
                update = self.plan.updates.get(target.module.name)
                if update and update.low_rank:
                    index = site.expert_records + target.expert
                    sizes[index] = max(sizes.get(index, 0), site.record_size(update.low_rank.rank))
        for index, size in sizes.items():
            elements = _round_up(2 * size, ADDRESS_UNIT)  # The arena's elements may be 16-bit
            if elements > self.layout.page_elements:
                raise RefusedError("its rank on experts is too high for this small model's pages")
            place = Strip(slice(0), slice(0), index, elements)
            self.records[index] = ExpertRecord(self.row_size, size, place)
            self.row_size += size

    def _cut_sites(self, plan: LoadPlan) -> Iterator[tuple[tuple[str, Part], list[Strip]]]:
        for site in self.layout.sites:
            for target in site.targets:
                if (update := plan.updates.get(name := target.module.name)) is None:
                    continue
                origin, b, affine = self.origin(site, target), target.b, target.affine
                if pair := update.low_rank:
                    a_strips = origin + target.a_strips
                    yield (name, "a"), self._cut(pair.rank, len(site.cols), a_strips, site.stride)
                    yield (name, "b"), self._cut(pair.rank, b.width, origin + b.strips, site.stride)
                if update.affine:
                    yield (name, "affine"), self._cut(2, affine.width, origin + affine.strips, 0)

    def _cut(self, height: int, width: int, first_entry: int, entry_stride: int) -> list[Strip]:
        """Cut a `[height, width]` matrix into strips, whose addresses begin at `first_entry`."""
        step, strips = self.layout.strip_width, []
        for col in range(0, width, step):
            stride = _round_up(min(step, width - col), ROW_ALIGN)
            for row in range(0, height, STRIP_ROWS):
                entry = first_entry + row // STRIP_ROWS * entry_stride + col // step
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
