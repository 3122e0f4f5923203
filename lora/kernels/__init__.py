"""The interface of the LoRA kernels, which read adapters directly from arena pages.

Three modules implement `LoraKernels` with the same arguments: `gpu` in Triton, `cpu` in Numba, and
`reference` in plain torch, against which the other two are tested. As in Punica and vLLM, "shrink"
is the product with A and "expand" is the product with B.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

SHORT_BATCH = 512  # Batches of up to this many rows use the kernel settings tuned for decode


def max_tiles(rows: int, height: int, runs: int) -> int:
    """The most tiles of up to `height` rows into which `rows` rows in `runs` runs can be cut."""
    return min(rows, rows // height + runs)


@dataclass(frozen=True)
class Outputs:
    """The output columns that each module of a site writes, for B or for the affine update."""

    # [modules, 4]: the index of the module's entry in its record, the index at which its strip
    # addresses begin, its first output column, and its width.
    table: Tensor
    width: int  # The width of the widest module
    align: int  # A power of two that divides every module's first column and width


@dataclass(frozen=True)
class SiteTables:
    """The kernel arguments for one `LoraSite`. They stay the same as adapters are loaded."""

    arena: Tensor  # [pages, page size]
    # `lora.directory` describes records. A tile's record is at `records[key * unit]`: in the
    # directory for a dense site, and in the arena, viewed as int32, for experts.
    records: Tensor
    unit: int
    stride: int  # `LoraSite.stride`
    strip_width: int
    in_start: int  # The first column of the input that this TP rank's A multiplies
    in_width: int  # The number of such columns
    b: Outputs
    affine: Outputs

    @property
    def a_strips(self) -> int:
        """How many strips wide A is. The directory has an address for each, just before B's."""
        return -(-self.in_width // self.strip_width)


@dataclass(frozen=True)
class Tiles:
    """The rows of a batch that have an adapter, as runs of consecutive rows with the same one."""

    # [tiles, 3]: key, first row, row count. The key is the adapter's slot, or at an MoE site, the
    # address of the expert's record. A tile with a count of 0 is padding.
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

    def add_per_head(
        self, y: Tensor, x: Tensor, site: SiteTables, tiles: Tiles, first: int, transposed: bool
    ) -> None:
        """Like `add_low_rank` at a site of one module, but with an input for each head.

        `x` is `[heads, rows, inputs]` and `y` is `[heads, rows, outputs]`. Each head has an equal
        run of B's rows, and uses only those from `first` on: `y += scale * x @ A.T @ part.T`. If
        `transposed`, it is `y += scale * x @ part @ A`.
        """

    def affine(self, y: Tensor, site: SiteTables, tiles: Tiles) -> None:
        """Compute `y * scale + shift` for each module that has an affine update."""

    def project(self, x: Tensor, arena: Tensor, pages: Tensor, stride: int, height: int) -> Tensor:
        """Return `x @ matrix.T` as float32 `[rows, height]`, for an embedding or LM head update.

        The matrix has `height` rows, `stride` elements apart, in the arena pages that `pages`
        lists. Each page holds as many whole rows as fit.
        """

    def tile_sorted(
        self, keys: Tensor, height: int, distinct: int, lookup: Tensor | None = None
    ) -> Tensor:
        """Tile rows on the device, given their sorted int64 `keys`, of which `distinct` may differ.

        The result is int32 `[tiles, 3]`: key, first row, row count. Its length does not depend on
        the keys' values, so there is no device-to-host sync. Unused tiles are all zero.

        With `lookup`, a matrix, each key is an index into its flattened form, and is replaced by
        the value there. Rows whose value is negative get no tile.
        """
