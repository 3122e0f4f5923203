"""The specs of a decoder's blocks: mixers, feed-forward blocks, and the norms around them.

A spec lists its weights as fields that hold a `Projection`, a `VectorSpec` or a `Parameter`.
`ModelSpec` finds them there, so a new block needs no other declaration.
"""

from dataclasses import dataclass
from typing import NamedTuple

from lora.layout import Axis, Module, Projection, Shard
from worker.kernels import Activation


@dataclass(frozen=True)
class Parameter:
    """A small tensor that no adapter changes. Its first dimension is `axes`, and is sharded."""

    name: str
    axes: tuple[Axis, ...]
    trailing: tuple[int, ...] = ()

    @property
    def module(self) -> Module:
        return Module(self.name, self.axes)


@dataclass(frozen=True)
class VectorSpec:
    """Vectors that an adapter may replace, as in `LoraTargets.vectors`."""

    modules: tuple[Module, ...]


@dataclass(frozen=True)
class NormSpec(VectorSpec):
    """An RMS norm. Several modules, such as `q_norm` and `k_norm`, are applied by one kernel."""

    eps: float
    offset: float = 0.0  # added to the stored weights; 1 where the norm scales by `1 + weight`
    groups: int = 1  # if the features are sharded: how many equal runs are normalized separately


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # `inv_freq`; rotates the first `2 * len` features of each head
    amplitude: float = 1.0  # multiplies the cosines and sines; transformers' `attention_scaling`
    # LongRoPE: all positions of a sequence that is longer than `long_after` use these instead.
    long_frequencies: tuple[float, ...] = ()
    long_after: int = 0


NO_ROPE = RopeSpec((0.0,))


@dataclass(frozen=True)
class CacheSpec:
    """The KV of one attention layer. Layers that share KV have equal specs."""

    name: str  # of the block that writes it
    heads: Axis
    window: int | None = None  # the sliding window in tokens; `None` for full attention
    latent: bool = False  # MLA: there are no separate values, which are a part of the keys


@dataclass(frozen=True)
class AttentionSpec:
    name: str
    qkv: Projection  # with no k and v if `cache` is another block's
    out: Projection
    cache: CacheSpec
    rope: RopeSpec
    scale: float  # multiplies the attention scores
    head_norm: NormSpec | None = None  # QK norm, applied to each query head and each key head
    whole_norms: tuple[NormSpec, ...] = ()  # QK norm across all heads: that of q, and that of k
    value_norm: bool = False  # each value head gets `head_norm`'s RMS norm, but with no weights
    keys_as_values: bool = False  # `qkv` has no v, and k stands for it before its norm and RoPE
    gated: bool = False  # in `qkv`, each query head is followed by a gate for that head's output
    soft_cap: float | None = None  # on the scaled scores
    sinks: Parameter | None = None
    # Llama 4's attention temperature: (beta, step) scale q by `1 + beta * ln(1 + position // step)`
    temperature: tuple[float, int] | None = None


@dataclass(frozen=True)
class LatentAttentionSpec:
    """Multi-head latent attention (MLA). Each query head is plain features and then rotary ones."""

    down: Projection  # the queries or their latent, then the KV latent and the rotary key
    q_norm: NormSpec | None
    q_up: Projection | None
    kv_norm: NormSpec
    kv_up: Projection  # for each head, the plain key and then the value
    out: Projection
    cache: CacheSpec
    rope: RopeSpec
    scale: float
    interleaved: bool  # RoPE turns adjacent pairs, and not the two halves


@dataclass(frozen=True)
class RecurrentSpec:
    """A mixer with recurrent state: a short causal convolution, and then a linear recurrence."""

    inputs: Projection
    out: Projection
    norm: NormSpec
    key_heads: Axis
    value_heads: Axis
    conv: Parameter  # [channels, 1, taps]
    log_rates: Parameter  # A_log
    step_bias: Parameter  # dt_bias

    def state_rows(self, shard: Shard) -> int:
        """The size of one sequence's state in this layer, in rows as wide as a value head.

        The state is each head's recurrent matrix, and then the convolution's last `taps - 1`
        inputs.
        """
        recent = (self.conv.trailing[1] - 1) * self.conv.module.local_width(shard)
        matrices = self.value_heads.local_units(shard) * self.key_heads.unit_width
        return matrices + -(-recent // self.value_heads.unit_width)


@dataclass(frozen=True)
class DeltaNetSpec(RecurrentSpec):
    """GatedDeltaNet. `inputs` is q, k, v, the output gate (z), write strength (b) and decay (a)."""

    by_key_head: bool = False  # instead, each key head has its q, k, v and z, then each its b and a


@dataclass(frozen=True)
class Mamba2Spec(RecurrentSpec):
    """Mamba2. `inputs` is z, x, B, C and dt. In attention's terms x, B and C are v, k and q."""

    conv_bias: VectorSpec | None
    skip: Parameter  # D


class ClampedSwiGlu(NamedTuple):
    """gpt-oss's activation. Its input alternates between a gate and a value."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class SquaredRelu:
    """An activation with no gate."""


@dataclass(frozen=True)
class FeedForwardSpec:
    """An MLP, or a stack of expert MLPs."""

    gate_up: Projection
    down: Projection
    activation: Activation | ClampedSwiGlu | SquaredRelu = Activation.SILU


@dataclass(frozen=True)
class RouterSpec:
    """Chooses `top_k` experts for each token. Their scores are a softmax unless noted."""

    logits: Projection
    top_k: int
    renormalised: bool = True  # whether the chosen experts' weights are rescaled to sum to 1
    gain: float = 1.0  # then multiplies the weights
    expert_gains: Parameter | None = None  # and so does this
    # With this, scores are sigmoids, and it is added to them only to choose the experts. They are
    # chosen from the best `top_groups` of `groups`.
    correction: Parameter | None = None
    groups: int = 1
    top_groups: int = 1
    # With this, the input first gets an RMS norm whose weights are these over `sqrt(hidden)`.
    input_scale: Parameter | None = None
    is_linear: bool = False  # in transformers it is an `nn.Linear`, which quantizers convert


@dataclass(frozen=True)
class ExpertsSpec:
    router: RouterSpec
    experts: FeedForwardSpec
    shared: FeedForwardSpec | None = None  # an expert that every token uses
    shared_gate: Projection | None = None  # its sigmoid weighs the shared expert
    norm: NormSpec | None = None  # on the routed experts' input, but not the router's
    latent: tuple[Projection, ...] = ()  # into the routed experts' own width, and back


@dataclass(frozen=True)
class LayerInputSpec:
    """Adds a layer's own part of `PerLayerInputsSpec`, through a gate."""

    index: int
    gate: Projection
    out: Projection
    activation: Activation


@dataclass(frozen=True)
class PerLayerInputsSpec:
    """Per-layer embeddings: an input for each layer, from a second table and from the first."""

    table: str
    projection: Projection
    norm: NormSpec


@dataclass(frozen=True)
class BlockSpec:
    """A residual block: `residual += gain * output_norm(body(norm(residual)))`.

    If `body` is a tuple of blocks, each gets the same input and their outputs are added.
    """

    norm: NormSpec | None
    body: "Mixer | FeedForwardSpec | ExpertsSpec | LayerInputSpec | tuple[BlockSpec, ...]"
    output_norm: NormSpec | None = None
    gain: float = 1.0


@dataclass(frozen=True)
class LayerSpec:
    blocks: tuple[BlockSpec, ...]
    scalar: Parameter | None = None  # multiplies the whole residual after the last block


# The blocks that mix information across positions.
Mixer = AttentionSpec | LatentAttentionSpec | DeltaNetSpec | Mamba2Spec
