"""The decoder's kernels, three times over the same tables.

`reference` is plain torch and is the oracle, `cpu` is Numba and `gpu` is Triton.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

VALUES, KEYS = 0, 1  # the two halves of a layer's part of a page
PREFILL_ROWS = 64  # the most rows in a prefill tile


@dataclass(frozen=True)
class AttentionBatch:
    """Where each row of a step stands in its sequence, and where that sequence's KV lies."""

    # [pages, layers, 2, KV heads, page tokens, head width]. Unwritten places may hold NaN. The
    # order within one head's block is private to each set of kernels.
    cache: Tensor
    page_table: Tensor  # [seats, pages]
    seats: Tensor  # [rows]
    positions: Tensor  # [rows]; -1 marks a padding row, which stores nothing and attends to nothing
    decode_rows: Tensor  # the rows that are their sequence's only one
    prefill_tiles: Tensor  # [tiles, 2]: first row and row count, for all other rows


@dataclass(frozen=True)
class Rotation:
    """What is done to queries and keys before they meet."""

    cos_sin: Tensor  # [positions, head width], float32: the cosines, then the sines
    norms: Tensor | None  # [2, head width]: RMS norm weights for queries and keys
    eps: float


class Kernels(Protocol):
    def pack(self, weight: Tensor) -> Any:
        """An `[out, in]` weight in the form that `linear` reads."""

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        """`x @ weight.T`."""

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the RMS norm of the sum."""

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """SiLU of the first half of each row, times the second half."""

    def rotate_and_store(
        self, qkv: Tensor, rotation: Rotation, batch: AttentionBatch, layer: int
    ) -> Tensor:
        """Cache each row's keys and values. Return its queries as `[rows, heads, head width]`."""

    def attend(self, q: Tensor, batch: AttentionBatch, layer: int, window: int) -> Tensor:
        """Causal attention over the last `window` cached positions, as `[rows, heads * width]`."""
