"""The paged, mixed-rank LoRA product, three times over the same tables.

`reference` is plain torch and is the oracle, `cpu` is Numba and `gpu` is Triton.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class SiteTables:
    """What the kernels know of one projection. Nothing here depends on an adapter."""

    arena: Tensor
    directory: Tensor  # [slots, row size], as `lora.directory` describes
    targets: Tensor  # [modules, 4]: entry, B's first address, first output column, output width
    strip_width: int
    in_start: int
    in_width: int
    out_width: int  # of the widest module
    out_align: int  # a power of two that divides every module's first column and width


@dataclass(frozen=True)
class Tiles:
    """A batch's adapted rows, grouped once for the whole step."""

    table: Tensor  # [tiles, 3]: slot, first row, row count. A count of 0 is padding
    height: int  # no tile has more rows
    max_rank: int  # no adapter in the batch has a higher one


class LoraKernels(Protocol):
    def shrink(self, x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
        """`A @ x` as float32 partial sums, `[parts, rows, modules, max_rank]`.

        Values past a module's rank, and rows outside the tiles, are undefined.
        """

    def expand(self, y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
        """Add `scale * B @ low.sum(0)` to `y`."""
