"""The decoder's kernels, three times over the same tables.

`reference` is plain torch and is the oracle, `cpu` is Numba and `gpu` is Triton.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

from torch import Tensor

VALUES, KEYS = 0, 1  # the two halves of a layer's part of a page
PREFILL_ROWS = 64  # the most rows in a prefill tile
L2_EPS = 1e-6  # under the root, when the delta rule normalises queries and keys


class Activation(IntEnum):
    SILU = 0
    GELU = 1  # in its tanh form
    SIGMOID = 2


@dataclass(frozen=True)
class AttentionMetadata:
    """Where each row of a step stands in its sequence, and where that sequence's past lies."""

    # [pages, layers, 2, KV heads, page tokens, head width]. Unwritten places may hold NaN. The
    # order within one head's block is private to each set of kernels.
    cache: Tensor
    page_table: Tensor  # [seats, pages]
    state: Tensor  # the same arena as float32. A page holds as many whole rows of state as fit
    state_table: Tensor  # [seats, pages]
    req_indices: Tensor  # [rows]
    positions: Tensor  # [rows]; -1 marks a padding row, which reads and writes no past
    chunks: Tensor  # [sequences, 2]: first row and row count
    decode_rows: Tensor  # the rows that are their sequence's only one
    prefill_tiles: Tensor  # [tiles, 2]: first row and row count, for all other rows


@dataclass(frozen=True)
class RopeParams:
    """What is done to queries and keys before they meet."""

    cos_sin: Tensor  # [positions, turned features], float32: the cosines, then the sines
    norms: Tensor | None  # [1 or rows, 2 * head width]: RMS norm weights for queries, then keys
    eps: float


@dataclass(frozen=True)
class DeltaNetParams:
    """One GatedDeltaNet layer on one rank. Its tensors are float32.

    A sequence's state is rows of `value_width`. From `first_row` on lie each head's `key_width`
    rows, and then the convolution's last inputs as a flat `[taps - 1, channels]`.
    """

    taps: Tensor  # [taps, channels]
    decay_rate: Tensor  # [heads]
    decay_bias: Tensor  # [heads]
    key_heads: int
    key_width: int
    value_width: int
    first_row: int

    @property
    def heads(self) -> int:
        return self.decay_rate.shape[0]

    @property
    def recent_row(self) -> int:
        return self.first_row + self.heads * self.key_width


class Kernels(Protocol):
    def pack(self, weight: Tensor) -> Any:
        """An `[out, in]` or `[experts, out, in]` weight in the form that the products read."""

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        """`x @ weight.T`."""

    def grouped_linear(self, x: Tensor, weight: Any, tiles: Tensor, height: int) -> Tensor:
        """The same for each tile of (expert, first row, at most `height` rows)."""

    def norm(self, x: Tensor, residual: Tensor | None, weights: Tensor, eps: float) -> Tensor:
        """The RMS norm of `x`, or of `residual` once `x` has been added to it in place.

        Each row of the float32 `weights` serves an equal run of rows.
        """

    def gate(self, gates_and_values: Tensor, activation: Activation) -> Tensor:
        """The activation of the first half of each row, times the second half."""

    def rotate_and_store(
        self, qkv: Tensor, rope: RopeParams, batch: AttentionMetadata, layer: int
    ) -> Tensor:
        """Cache each row's keys and values. Return its queries as `[rows, heads, head width]`.

        `qkv` may be overwritten.
        """

    def attend(
        self, q: Tensor, batch: AttentionMetadata, layer: int, window: int, scale: float
    ) -> Tensor:
        """Causal attention over the last `window` cached positions, as `[rows, heads * width]`."""

    def convolve(
        self, projected: Tensor, layer: DeltaNetParams, batch: AttentionMetadata
    ) -> Tensor:
        """SiLU of the causal convolution of each row's first channels. Position 0 has no past."""

    def delta_rule(
        self, qkv: Tensor, projected: Tensor, layer: DeltaNetParams, batch: AttentionMetadata
    ) -> Tensor:
        """Advance each head's state, and read it with the queries, as `[rows, heads * width]`.

        The last columns of `projected` are each head's write strength, and then each head's decay.
        """
