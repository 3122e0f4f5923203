"""The layout of the directory: the device table in which kernels look up resident adapters.

A and transposed B are both `[rank, width]`. Each is cut into strips of up to `STRIP_ROWS` rows and
`strip_width` columns, so that no strip crosses a page. A module's affine update,
`[scale - 1, shift]`, is cut in the same way.

A record describes some modules of one adapter, in int32 values. It begins with each module's entry:

    RANK      the LoRA rank, or 0 if the adapter has no A and B for the module
    SCALE     the LoRA scale, as the bits of a float32
    AFFINE    1 if the module has an affine update

Then come the addresses of the affine strips, and then a matrix with the addresses of all other
strips. It has a row for each `STRIP_ROWS` of LoRA rank, which lists each module's A strips and then
its B strips. So element `[j, k]` of a factor is in the strip whose address is at the index
`strips + j // STRIP_ROWS * stride + k // strip_width`.

Each resident adapter has one slot, which is one row of the directory. That row has a record for
each dense projection and norm, with room for the largest rank. For an expert it has only the
address of a record, or `NO_RECORD`. That record lies in the adapter's own pages, and is as long as
its rank needs. So a model with many experts still has short rows.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from lora.checkpoint.config import MAX_RANK
from lora.layout import Axis, LoraTargets, Module, Projection, Shard

NO_ADAPTER = -1  # The slot of a row that uses only the base model
STRIP_ROWS = 8
ROW_ALIGN = 16  # A strip's rows are zero-padded to a multiple of this, for whole vector loads
# Strip addresses are arena offsets in units of this many elements. That lets int32 address a large
# arena, and lets the GPU compiler prove that loads are aligned.
ADDRESS_UNIT = 64
RANK, SCALE, AFFINE, ENTRY_SIZE = range(4)  # Offsets of the fields in a module's entry
NO_RECORD = -1  # The address for an expert that the adapter leaves alone


class OutputSlice(NamedTuple):
    """The output features of a module that one TP rank's B, or its affine update, covers."""

    rows: tuple[range, ...]  # Rows of the unsharded weight, one range per output axis
    start: int  # The slice's first column in this TP rank's output of the projection
    strips: int  # The index of the slice's first strip address

    @property
    def width(self) -> int:
        return sum(map(len, self.rows))


class SiteModule(NamedTuple):
    """One module of a `LoraSite`, with its position in the site's record and in the output.

    Indices count from the start of the directory row, or for an expert, of its own record.
    """

    module: Module
    expert: int  # 0 in a dense projection
    entry: int  # The index at which the module's entry begins
    a_strips: int  # The index of A's first strip address. B's follow A's directly
    b: OutputSlice
    affine: OutputSlice  # Always the same rows as the base weight's shard, even when fully sharded


@dataclass(frozen=True)
class LoraSite:
    """A place in the model where adapters apply: one fused projection or norm, on one TP rank.

    A norm, or a bias on its own, is represented as a projection whose input has width 0.
    """

    projection: Projection
    cols: range  # The columns of A that this TP rank holds
    in_start: int  # Where `cols` begins in this TP rank's input to the projection
    targets: tuple[SiteModule, ...]
    header_size: int  # The length of its record, before the matrix of strip addresses
    stride: int  # The length of a row of that matrix
    expert_records: int  # For experts, the index in the directory row of their records' addresses

    def record_size(self, rank: int) -> int:
        return self.header_size + -(-rank // STRIP_ROWS) * self.stride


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
        vectors = [Projection(Axis("inputs", 0), modules) for modules in lora_targets.vectors]
        self.sites: list[LoraSite] = []
        # An expert's projections share a record, so that one table of tiles serves them all.
        for _, projections in groupby([*lora_targets.projections, *vectors], key=_record_key):
            self._add_record(list(projections))
        self._indices = {site.targets[0].module: index for index, site in enumerate(self.sites)}

    def index(self, modules: tuple[Module, ...]) -> int:
        """Return the index in `sites` of the projection or norm that consists of `modules`."""
        return self._indices[modules[0]]

    def _add_record(self, projections: list[Projection]) -> None:
        first = 0 if projections[0].stacked else self.row_size
        modules = [(p, module) for p in projections for module in p.groups[0]]
        affine_counts = [self._strips_across(*module.rows(self.shard)) for _, module in modules]
        header_size = len(modules) * ENTRY_SIZE + sum(affine_counts)
        entry, affine, strips = first, first + len(modules) * ENTRY_SIZE, first + header_size
        targets: dict[int, list[SiteModule]] = defaultdict(list)  # By the index of the projection
        for index, projection in enumerate(projections):
            start, a_count = 0, self._strips_across(self._a_cols(projection))
            for same_module in zip(*projection.groups, strict=True):  # One for each expert
                base_rows = same_module[0].rows(self.shard)
                rows = self._b_rows(projection, same_module[0])
                b = OutputSlice(rows, start + rows[0].start - base_rows[0].start, strips + a_count)
                whole = OutputSlice(base_rows, start, affine)
                for expert, module in enumerate(same_module):
                    targets[index].append(SiteModule(module, expert, entry, strips, b, whole))
                entry, affine = entry + ENTRY_SIZE, affine + self._strips_across(*base_rows)
                start, strips = start + whole.width, b.strips + self._strips_across(*rows)
        sizes = header_size, strips - first - header_size, self.row_size
        for index, projection in enumerate(projections):
            cols = self._a_cols(projection)
            in_start = cols.start - projection.input.take(self.shard).start
            self.sites.append(LoraSite(projection, cols, in_start, tuple(targets[index]), *sizes))
        is_dense = not projection.stacked
        self.row_size += self.sites[-1].record_size(MAX_RANK) if is_dense else projection.experts

    def _a_cols(self, projection: Projection) -> range:
        # In an absorbed projection, the ranks have no common input whose product they could share.
        is_split = self.fully_sharded and not projection.absorbed
        return (projection.input.divided() if is_split else projection.input).take(self.shard)

    def _b_rows(self, projection: Projection, module: Module) -> tuple[range, ...]:
        if self.fully_sharded and projection.row_parallel:
            module = replace(module, outputs=tuple(axis.divided() for axis in module.outputs))
        return module.rows(self.shard)

    def _strips_across(self, *runs: range) -> int:
        """Count the strips needed side by side to cover the total width of `runs`."""
        return -(-sum(map(len, runs)) // self.strip_width)


def _record_key(projection: Projection) -> str:
    """The name of an MoE layer's experts, or of a dense projection's first module."""
    return projection.stacked.rpartition(".")[0] or projection.modules[0].name
