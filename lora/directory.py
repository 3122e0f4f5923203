"""Which part of each term a rank holds, and where the kernels look it up.

A and transposed B are both `[rank, width]`. Each is cut into strips of up to `STRIP_ROWS` rank rows
and `strip_width` columns, so that no strip crosses a page. An output's `[scale - 1, shift]` is cut
in the same way. A resident adapter has one directory row, with this entry for each module:

    rank, scale (float32 bits), whether it is affine, and the addresses of A's strips, of B's, and
    of the affine strips

A factor's `[j, k]` lies in strip number `k // strip_width * MAX_STRIPS + j // STRIP_ROWS`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from lora.checkpoint.config import MAX_RANK
from lora.layout import Axis, LoraTargets, Module, Projection, Shard

NO_ADAPTER = -1  # in place of a slot
STRIP_ROWS = 8
MAX_STRIPS = MAX_RANK // STRIP_ROWS
ROW_ALIGN = 16  # a strip's rows are padded with zeros to whole vector loads
# Addresses count units of this many elements. That fits a large arena into int32, and lets the
# GPU compiler prove alignment.
ADDRESS_UNIT = 64
RANK, SCALE, AFFINE, A_STRIPS = range(4)  # offsets in a module's entry


class OutputSlice(NamedTuple):
    """Some of a module's rows on one rank."""

    rows: tuple[range, ...]
    start: int  # where they begin in the rank's output of the projection
    strips: int  # where the directory row holds the addresses of their strips

    @property
    def width(self) -> int:
        return sum(map(len, self.rows))


class SiteModule(NamedTuple):
    module: Module
    entry: int
    b: OutputSlice
    affine: OutputSlice  # always the rows of the base weight


@dataclass(frozen=True)
class LoraSite:
    """One projection's targets on one rank. A norm is a site with no input."""

    projection: Projection
    cols: range  # of A
    in_start: int  # where those columns begin in the rank's input to the projection
    targets: tuple[SiteModule, ...]
    expert_stride: int  # between two experts' entries


class DirectoryLayout:
    """The sites of a model on one rank.

    By default a factor is sliced exactly as the base weight is, so one of each pair is repeated on
    every rank. When `fully_sharded`, that one is split along its width too, and the ranks sum their
    rank-sized products. Splitting the width, not the rank, is what lets any rank work.
    """

    def __init__(
        self, lora_targets: LoraTargets, shard: Shard, fully_sharded: bool, page_size: int
    ) -> None:
        self.lora_targets, self.shard = lora_targets, shard
        self.fully_sharded = fully_sharded
        self.page_size = page_size
        self.strip_width = 1 << (page_size // STRIP_ROWS).bit_length() - 1
        self.row_size = 0
        norms = [Projection(Axis("inputs", 0), modules) for modules in lora_targets.norms]
        self.sites = [
            self._add_site(projection) for projection in [*lora_targets.projections, *norms]
        ]
        self._indices = {site.targets[0].module: index for index, site in enumerate(self.sites)}

    def index(self, modules: tuple[Module, ...]) -> int:
        """The site of a projection's or a norm's modules."""
        return self._indices[modules[0]]

    def _add_site(self, projection: Projection) -> LoraSite:
        shard, first_entry = self.shard, self.row_size
        base_cols = projection.input.take(shard)
        cols = projection.input.divided().take(shard) if self.fully_sharded else base_cols
        targets = []
        for modules in projection.groups:
            offset = 0
            for module in modules:
                rows = base_rows = module.rows(shard)
                if self.fully_sharded and projection.partial:
                    rows = replace(module, outputs=tuple(a.divided() for a in module.outputs)).rows(
                        shard
                    )
                entry = self._reserve(A_STRIPS + self._pieces(cols) * MAX_STRIPS)
                b_start = offset + rows[0].start - base_rows[0].start
                b = OutputSlice(rows, b_start, self._reserve(self._pieces(*rows) * MAX_STRIPS))
                affine = OutputSlice(base_rows, offset, self._reserve(self._pieces(*base_rows)))
                targets.append(SiteModule(module, entry, b, affine))
                offset += affine.width
        stride = (self.row_size - first_entry) // projection.experts
        return LoraSite(projection, cols, cols.start - base_cols.start, tuple(targets), stride)

    def _reserve(self, count: int) -> int:
        self.row_size += count
        return self.row_size - count

    def _pieces(self, *runs: range) -> int:
        return -(-sum(map(len, runs)) // self.strip_width)
