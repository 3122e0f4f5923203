"""The paged adapter kernels, three times over the same tables.

`reference` is plain torch and is the oracle, `cpu` is Numba and `gpu` is Triton.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

SHORT_BATCH = 512  # rows


@dataclass(frozen=True)
class Outputs:
    """Where a site's modules write."""

    table: Tensor  # [modules, 4]: entry, first strip's address, first column, width
    width: int  # of the widest module
    align: int  # a power of two that divides every module's first column and width


@dataclass(frozen=True)
class SiteTables:
    """What the kernels know of one site. Nothing here depends on an adapter."""

    arena: Tensor
    directory: Tensor  # flat; `lora.directory` describes its rows
    strip_width: int
    in_start: int
    in_width: int
    b: Outputs
    affine: Outputs


@dataclass(frozen=True)
class Tiles:
    """A batch's adapted rows, grouped once for the whole step."""

    # [tiles, 3]: the offset that turns entries into places in the directory, first row, row count.
    # A count of 0 is padding.
    table: Tensor
    height: int  # no tile has more rows
    max_rank: int  # no adapter in the batch has a higher one


class LoraKernels(Protocol):
    def add_low_rank(self, y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles) -> None:
        """`shrink` and then `expand`, for when no collective comes between them."""

    def shrink(self, x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
        """`A @ x` as float32 partial sums, `[parts, rows, modules, max_rank]`.

        Values past a module's rank, and rows outside the tiles, are undefined.
        """

    def expand(self, y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
        """Add `scale * B @ low.sum(0)` to `y`."""

    def affine(self, y: Tensor, site: SiteTables, tiles: Tiles) -> None:
        """Scale and shift `y`, where a module has such a term."""

    def project(self, x: Tensor, arena: Tensor, pages: Tensor, stride: int, height: int) -> Tensor:
        """`x @ matrix.T` in float32, where each of `pages` holds as many whole rows as fit."""
