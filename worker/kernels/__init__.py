"""The interface of the base model's kernels. The LoRA kernels are in `lora.kernels`.

Three modules implement `Kernels` with the same arguments: `gpu` in Triton, `cpu` in Numba, and
`reference` in plain torch, against which the other two are tested. A "row" is one token of the
flattened batch, and a "chunk" is the consecutive rows of one sequence. Head counts and widths are
those of one tensor-parallel rank.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

from torch import Tensor

from worker.kernels.quantized import Weight

VALUES, KEYS = 0, -1  # Indices into dimension 1 of `AttentionMetadata.cache`
LATENT_ALIGN = 16  # The `head_dim` of a latent cache is a multiple of this
PREFILL_ROWS = 128  # The most rows in a prefill tile
L2_EPS = 1e-6  # Added under the square root when the delta rule L2-normalises queries and keys


class Activation(IntEnum):
    SILU = 0
    GELU = 1  # The tanh approximation
    SIGMOID = 2


@dataclass(frozen=True)
class AttentionMetadata:
    """Each row's sequence and position, and where that sequence has one KV group and its state."""

    # The arena as [blocks, 2, KV heads, block tokens, head_dim]. Unwritten elements may hold NaN.
    # Each kernel implementation chooses its own order for the last two dimensions. A uint8 cache
    # holds FP8 (E4M3) with no scale. Values beyond its range, and NaN, are clamped. A latent cache
    # (MLA) has 1 in place of the 2, since its values are a part of its keys.
    cache: Tensor
    # [max_num_seqs, blocks]: each sequence's blocks in the group's first layer, as in vLLM. Each
    # is followed by the next layer's. Entries before a sliding window are stale.
    block_table: Tensor
    # The same arena as float32 [pages, elements], for recurrent state. A page holds as many whole
    # rows of state as fit (see `RecurrentParams`).
    state: Tensor
    state_table: Tensor  # [max_num_seqs, pages]: the pages of each sequence's recurrent state
    req_indices: Tensor  # [rows]: the index of each row's sequence in the two tables above
    positions: Tensor  # [rows]; -1 marks a padding row, whose results are undefined
    # In the three tables below, a row of zeros is padding.
    chunks: Tensor  # [sequences, 2]: each chunk's first row and row count
    # [spans, 3]: a row, a part and a number of parts. The context of each decode row is split
    # into parts, which are listed in order, so that a long context is spread over the GPU.
    decode_spans: Tensor
    prefill_tiles: Tensor  # [tiles, 2]: first row and row count; other chunks cut to PREFILL_ROWS
    rope_positions: Tensor  # [rows]: each row's index into `RopeParams.cos_sin`
    grid_places: Tensor  # [rows, 2]: with M-RoPE, an image token's row and column; or else zeros
    lookahead: Tensor  # [rows]: the later tokens of a row's image, if it can attend to them; or 0


@dataclass(frozen=True)
class RopeParams:
    """The optional QK norm, and the rotary embedding, to apply to queries and keys."""

    cos_sin: Tensor  # [positions, rotary_dim], float32: the cosines, then the sines
    norms: Tensor | None  # [1 or rows, features]: a head's RMS norm weights for queries, then keys
    eps: float


@dataclass(frozen=True)
class AttentionParams:
    """How one layer attends."""

    layer: int  # The index, within its group, of the layer whose KV it reads
    window: int  # Each row attends to this many of the last positions, its own included
    scale: float  # Multiplies the scores
    soft_cap: float = 0.0  # Unless 0, a scaled score `x` becomes `soft_cap * tanh(x / soft_cap)`
    sinks: Tensor | None = None  # [heads], float32: one more score in the softmax, with no value
    value_start: int = 0  # In a latent cache, a value is its key's features from this one on
    looks_ahead: bool = False  # Whether rows also attend to their `AttentionMetadata.lookahead`


@dataclass(frozen=True)
class RecurrentParams:
    """The float32 parameters of one GatedDeltaNet or Mamba2 layer on one tensor-parallel rank.

    A sequence's recurrent state, for all layers together, is a matrix with `value_width` columns.
    This layer's part begins at `first_row`. It has `key_width` rows for each head, followed by the
    convolution state: the latest inputs, `[taps - 1, channels]`, flattened.
    """

    taps: Tensor  # [taps, channels]: the convolution's weights; `taps` is its kernel size
    decay_rate: Tensor  # [heads]: exp(A_log)
    decay_bias: Tensor  # [heads]: dt_bias
    key_heads: int
    key_width: int
    value_width: int
    first_row: int
    first_channel: int = 0  # The column of the layer's projection at which the channels begin
    is_delta: bool = True  # If not, the recurrence is Mamba2's (see `Kernels.delta_rule`)

    @property
    def starts(self) -> tuple[int, int, int]:
        """The channels at which the queries, the keys and the values begin."""
        keys, values = self.key_heads * self.key_width, self.heads * self.value_width
        return (0, keys, 2 * keys) if self.is_delta else (values + keys, values, 0)

    @property
    def heads(self) -> int:
        """The number of value heads, which is a multiple of `key_heads`."""
        return self.decay_rate.shape[0]

    @property
    def conv_state_row(self) -> int:
        """The row of the state at which the convolution state begins."""
        return self.first_row + self.heads * self.key_width


class Kernels(Protocol):
    """The functions of a kernel module. Activations are `[rows, features]` unless noted."""

    def pack(self, weight: Weight) -> Any:
        """Convert a weight, once at load, to the layout that `linear` and `grouped_linear` read.

        `weight` is `[out, in]` or `[experts, out, in]`. A quantized one stays packed.
        """

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        """Return `x @ weight.T`, where `weight` comes from `pack`."""

    def grouped_linear(self, x: Tensor, weight: Any, tiles: Tensor, height: int) -> Tensor:
        """Like `linear`, but multiply each tile of rows by the weight of that tile's expert.

        `tiles` is `[tiles, 3]`: expert, first row, and a row count of at most `height`.
        """

    def norm(self, x: Tensor, residual: Tensor | None, weights: Tensor, eps: float) -> Tensor:
        """Return the RMS norm of `x`. Given `residual`, add `x` to it in place and normalise that.

        `weights` is float32 `[n, width]`. The rows of `x` form `n` equal consecutive groups, and
        each group uses one row of `weights`. That lets each token use its adapter's weights.
        """

    def gate(self, gates_and_values: Tensor, activation: Activation) -> Tensor:
        """Return `activation(first half) * second half` of each row, like vLLM's `SiluAndMul`."""

    def rope_and_cache(
        self, qkv: Tensor, rope: RopeParams, batch: AttentionMetadata, layer: int | None
    ) -> Tensor:
        """Apply `rope` to queries and keys, and write keys and values to the KV cache.

        `qkv` is the fused projection's output, and may be overwritten. For a latent cache it has no
        values. `layer` is as in `AttentionParams`; if it is `None`, there are only queries. Returns
        the queries as `[rows, heads, head_dim]`.
        """

    def attend(self, q: Tensor, batch: AttentionMetadata, params: AttentionParams) -> Tensor:
        """Return causal attention over the KV cache, as `[rows, heads * a value's width]`.

        `q` comes from `rope_and_cache`.
        """

    def convolve(
        self,
        projected: Tensor,
        bias: Tensor | None,
        layer: RecurrentParams,
        batch: AttentionMetadata,
    ) -> Tensor:
        """Return SiLU of a causal depthwise convolution of `projected`, as `[rows, channels]`.

        `bias` is float32 `[1 or rows, channels]`. Each sequence's convolution state is read and
        then updated. A chunk that begins at position 0 starts from zeros.
        """

    def delta_rule(
        self, qkv: Tensor, projected: Tensor, layer: RecurrentParams, batch: AttentionMetadata
    ) -> Tensor:
        """Run the gated delta rule, and return its output as `[rows, heads * value_width]`.

        `qkv` comes from `convolve`. The last `2 * heads` columns of `projected` are transformers'
        `b` and then `a`, which give each head's beta (write strength) and decay. Each sequence's
        state is read and then updated. A chunk that begins at position 0 starts from zeros.

        Mamba2's selective scan is the same with three changes. Queries and keys are not normalised.
        A write is not corrected by what the state holds. And there is no `b`: the write strength is
        the step size, `softplus(a + decay_bias)`.
        """

    def sample(
        self, probabilities: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor
    ) -> Tensor:
        """Draw a column from each row of float32 `probabilities`, as int64 `[rows]`.

        Only the fewest columns that hold the share `top_p` of a row's sum may be drawn; of equal
        values, the first ones count. Nor may any below `min_p` times the row's largest. The draw
        inverts the CDF at `uniform`, which is float64. The three options are each `[rows]`.
        """
