"""The layout of the directory: the device table in which kernels look up resident adapters.

A and transposed B are both `[rank, width]`. Each is cut into strips of up to `STRIP_ROWS` rows and
`strip_width` columns, so that no strip crosses a page. A module's affine update,
`[scale - 1, shift]`, is cut in the same way. Each resident adapter has one slot, which is one int32
row of the directory. The row has this entry for each module of the model:

    RANK      the LoRA rank, or 0 if the adapter has no A and B for the module
    SCALE     the LoRA scale, as the bits of a float32
    AFFINE    1 if the module has an affine update
    A_STRIPS  the addresses of A's strips, then those of B's, then those of the affine strips

Element `[j, k]` of a factor is in strip number `k // strip_width * MAX_STRIPS + j // STRIP_ROWS`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from lora.checkpoint.config import MAX_RANK
from lora.layout import Axis, LoraTargets, Module, Projection, Shard

NO_ADAPTER = -1  # The slot of a row that uses only the base model
STRIP_ROWS = 8
MAX_STRIPS = MAX_RANK // STRIP_ROWS  # Strips needed for the rows of the largest LoRA rank
ROW_ALIGN = 16  # A strip's rows are zero-padded to a multiple of this, for whole vector loads
# Strip addresses are arena offsets in units of this many elements. That lets int32 address a large
# arena, and lets the GPU compiler prove that loads are aligned.
ADDRESS_UNIT = 64
RANK, SCALE, AFFINE, A_STRIPS = range(4)  # Offsets of the fields in a module's entry


class OutputSlice(NamedTuple):
    """The output features of a module that one TP rank's B, or its affine update, covers."""

    rows: tuple[range, ...]  # Rows of the unsharded weight, one range per output axis
    start: int  # The slice's first column in this TP rank's output of the projection
    strips: int  # The index in the directory row at which the slice's strip addresses begin

    @property
    def width(self) -> int:
        return sum(map(len, self.rows))


class SiteModule(NamedTuple):
    """One module of a `LoraSite`, with its position in the directory row and in the output."""

    module: Module
    entry: int  # The index in the directory row at which the module's entry begins
    b: OutputSlice
    affine: OutputSlice  # Always the same rows as the base weight's shard, even when fully sharded


@dataclass(frozen=True)
class LoraSite:
    """A place in the model where adapters apply: one fused projection or norm, on one TP rank.

    A norm is represented as a projection whose input has width 0.
    """

    projection: Projection
    cols: range  # The columns of A that this TP rank holds
    in_start: int  # Where `cols` begins in this TP rank's input to the projection
    targets: tuple[SiteModule, ...]
    expert_stride: int  # The distance in the directory row between consecutive experts' entries


class DirectoryLayout:
    """The sites of a model on one TP rank, and the position of each module in a directory row.

    By default A and B are sharded exactly as the base weight is, so one of the two is replicated on
    every TP rank. With `fully_sharded`, that factor is also split along its width, and the TP ranks
    all-reduce the small product `A @ x`. Splitting the width, and not the LoRA rank, works for any
    LoRA rank.

    `page_elements` is in elements. Raises `ValueError` if the TP size does not divide an axis.
    """

    def __init__(
        self, lora_targets: LoraTargets, shard: Shard, fully_sharded: bool, page_elements: int
    ) -> None:
        self.lora_targets, self.shard = lora_targets, shard
        self.fully_sharded = fully_sharded
        self.page_elements = page_elements
        # The largest power of two for which a full strip fits in a page.
        self.strip_width = 1 << (page_elements // STRIP_ROWS).bit_length() - 1
        self.row_size = 0  # The int32 values in one directory row
        norms = [Projection(Axis("inputs", 0), modules) for modules in lora_targets.norms]
        self.sites = [
            self._add_site(projection) for projection in [*lora_targets.projections, *norms]
        ]
        self._indices = {site.targets[0].module: index for index, site in enumerate(self.sites)}

    def index(self, modules: tuple[Module, ...]) -> int:
        """Return the index in `sites` of the projection or norm that consists of `modules`."""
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
                if self.fully_sharded and projection.row_parallel:
                    rows = replace(module, outputs=tuple(a.divided() for a in module.outputs)).rows(
                        shard
                    )
                entry = self._reserve(A_STRIPS + self._strips_across(cols) * MAX_STRIPS)
                b_start = offset + rows[0].start - base_rows[0].start
                b = OutputSlice(
                    rows, b_start, self._reserve(self._strips_across(*rows) * MAX_STRIPS)
                )
                affine = OutputSlice(
                    base_rows, offset, self._reserve(self._strips_across(*base_rows))
                )
                targets.append(SiteModule(module, entry, b, affine))
                offset += affine.width
        stride = (self.row_size - first_entry) // projection.experts
        return LoraSite(projection, cols, cols.start - base_cols.start, tuple(targets), stride)

    def _reserve(self, count: int) -> int:
        """Append `count` values to the directory row, and return the index of the first."""
        self.row_size += count
        return self.row_size - count

    def _strips_across(self, *runs: range) -> int:
        """Count the strips needed side by side to cover the total width of `runs`."""
        return -(-sum(map(len, runs)) // self.strip_width)
