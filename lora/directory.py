"""Which part of each factor a rank holds, and where the kernels look it up.

A and transposed B are both `[rank, width]`. Each is cut into strips of up to `STRIP_ROWS` rank rows
and `strip_width` columns, so that no strip crosses a page. A resident adapter has one directory
row, with this entry for each module of the model:

    rank, scale (float32 bits), addresses of A's strips, addresses of B's strips

The strip that holds `[j, k]` is number `k // strip_width * MAX_STRIPS + j // STRIP_ROWS`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from lora.config import MAX_RANK
from lora.layout import Projection, Shard

NO_ADAPTER = -1  # in place of a slot
STRIP_ROWS = 8
MAX_STRIPS = MAX_RANK // STRIP_ROWS
ROW_ALIGN = 16  # a strip's rows are padded with zeros to whole vector loads
# Addresses count units of this many elements. That fits a large arena into int32, and lets the
# GPU compiler prove alignment.
ADDRESS_UNIT = 64
RANK, SCALE, A_STRIPS = 0, 1, 2  # offsets in a module's entry


@dataclass(frozen=True)
class Target:
    """One module's low-rank pair on one rank: `A[:, cols]` and `B[rows, :]`."""

    module: str
    rows: tuple[range, ...]
    out_start: int  # where those rows begin in the rank's output of the projection
    entry: int
    b_strips: int

    @property
    def out_width(self) -> int:
        return sum(map(len, self.rows))


@dataclass(frozen=True)
class Site:
    """One projection's targets on one rank."""

    cols: range
    in_start: int  # where those columns begin in the rank's input to the projection
    targets: tuple[Target, ...]


class DirectoryLayout:
    """The sites of a model on one rank, in the order of its projections.

    By default a factor is sliced exactly as the base weight is, so one of each pair is repeated on
    every rank. When `fully_sharded`, that one is split along its width too, and the ranks sum their
    rank-sized products. Splitting the width, not the rank, is what lets any rank work.
    """

    def __init__(
        self, projections: Iterable[Projection], shard: Shard, fully_sharded: bool, page_size: int
    ) -> None:
        self.projections = tuple(projections)
        self.fully_sharded = fully_sharded
        self.page_size = page_size
        self.strip_width = 1 << (page_size // STRIP_ROWS).bit_length() - 1
        self.row_size = 0
        self.sites = [self._add_site(projection, shard) for projection in self.projections]

    def _add_site(self, projection: Projection, shard: Shard) -> Site:
        base_cols = projection.input.take(shard)
        cols = projection.input.divided().take(shard) if self.fully_sharded else base_cols
        targets, offset = [], 0
        for module in projection.modules:
            held = module
            if self.fully_sharded and projection.partial:
                held = replace(module, outputs=tuple(axis.divided() for axis in module.outputs))
            rows = held.rows(shard)
            out_start = offset + rows[0].start - module.rows(shard)[0].start
            entry = self.row_size
            b_strips = entry + A_STRIPS + self._addresses(len(cols))
            self.row_size = b_strips + self._addresses(held.local_width(shard))
            targets.append(Target(module.name, rows, out_start, entry, b_strips))
            offset += module.local_width(shard)
        return Site(cols, cols.start - base_cols.start, tuple(targets))

    def _addresses(self, width: int) -> int:
        return len(range(0, width, self.strip_width)) * MAX_STRIPS
