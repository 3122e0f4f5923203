"""The interface of the LoRA kernels, which read adapters directly from arena pages.

Three modules implement `LoraKernels` with the same arguments: `gpu` in Triton, `cpu` in Numba, and
`reference` in plain torch, against which the other two are tested. As in Punica and vLLM, "shrink"
is the product with A and "expand" is the product with B.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

SHORT_BATCH = 512  # Batches of up to this many rows use the kernel settings tuned for decode


@dataclass(frozen=True)
class Outputs:
    """The output columns that each module of a site writes, for B or for the affine update."""

    # [modules, 4]: the index of the module's entry in a directory row, the index at which its strip
    # addresses begin, its first output column, and its width.
    table: Tensor
    width: int  # The width of the widest module
    align: int  # A power of two that divides every module's first column and width


@dataclass(frozen=True)
class SiteTables:
    """The kernel arguments for one `LoraSite`. They stay the same as adapters are loaded."""

    arena: Tensor  # [pages, page size]
    directory: Tensor  # Flattened; `lora.directory` describes its rows
    strip_width: int
    in_start: int  # The first column of the input that this TP rank's A multiplies
    in_width: int  # The number of such columns
    b: Outputs
    affine: Outputs


@dataclass(frozen=True)
class Tiles:
    """The rows of a batch that have an adapter, as runs of consecutive rows with the same one."""

    # [tiles, 3]: directory offset, first row, row count. The offset is where the adapter's row
    # begins in the flattened directory, plus the expert's offset within that row at an MoE site. A
    # tile with a count of 0 is padding.
    table: Tensor
    height: int  # An upper bound on a tile's row count
    max_rank: int  # An upper bound on the LoRA ranks in the batch


class LoraKernels(Protocol):
    """The functions of a kernel module. `x` is `[rows, inputs]` and `y` is `[rows, outputs]`.

    `y` is updated in place, and only in the rows that `tiles` covers.
    """

    def add_low_rank(self, y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles) -> None:
        """Run `shrink` and then `expand`, for when no all-reduce is needed between them."""

    def shrink(self, x: Tensor, site: SiteTables, tiles: Tiles) -> Tensor:
        """Return `x @ A.T` as float32 partial sums, `[parts, rows, modules, max_rank]`.

        Summing over `parts` gives the product. The last dimension may be padded. Values beyond a
        module's LoRA rank, and rows outside the tiles, are undefined.
        """

    def expand(self, y: Tensor, low: Tensor, site: SiteTables, tiles: Tiles) -> None:
        """Add `scale * low.sum(0) @ B.T` to `y`, where `low` is the result of `shrink`."""

    def affine(self, y: Tensor, site: SiteTables, tiles: Tiles) -> None:
        """Compute `y * scale + shift` for each module that has an affine update."""

    def project(self, x: Tensor, arena: Tensor, pages: Tensor, stride: int, height: int) -> Tensor:
        """Return `x @ matrix.T` as float32 `[rows, height]`, for an embedding or LM head update.

        The matrix has `height` rows, `stride` elements apart, in the arena pages that `pages`
        lists. Each page holds as many whole rows as fit.
        """
