"""`ModelSpec` and its parts: a model's architecture as data, from which `Decoder` is built."""

from dataclasses import dataclass
from functools import cached_property

from lora.layout import Axis, LoraTargets, Module, Projection, Shard
from worker.kernels import Activation
from worker.models.quantization import Quantization
from worker.models.scheme import Scheme


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm. Several modules, such as `q_norm` and `k_norm`, are applied by one kernel."""

    modules: tuple[Module, ...]
    offset: float = 0.0  # added to the stored weights; 1 where the norm scales by `1 + weight`


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # `inv_freq`; rotates the first `2 * len` features of each head
    amplitude: float  # multiplies the cosines and sines; transformers' `attention_scaling`


@dataclass(frozen=True)
class AttentionSpec:
    qkv: Projection
    out: Projection
    rope: RopeSpec
    scale: float  # multiplies the attention scores
    window: int | None = None  # the sliding window in tokens; `None` for full attention
    norm: NormSpec | None = None  # QK norm, applied to each query head and each key head
    gated: bool = False  # in `qkv`, each query head is followed by a gate for that head's output

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.qkv, self.out


@dataclass(frozen=True)
class DeltaNetSpec:
    """A GatedDeltaNet (linear attention) block."""

    name: str  # the prefix of its tensors' names
    inputs: Projection  # q, k and v, then the output gate (z), write strength (b) and decay (a)
    out: Projection
    norm: NormSpec
    key_heads: Axis
    value_heads: Axis
    taps: int  # the convolution's kernel size

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.inputs, self.out

    def state_rows(self, shard: Shard) -> int:
        """The size of one sequence's state in this layer, in rows as wide as a value head.

        The state is each head's recurrent matrix, and then the convolution's last `taps - 1`
        inputs.
        """
        recent = (self.taps - 1) * self.inputs.modules[0].local_width(shard)
        matrices = self.value_heads.local_units(shard) * self.key_heads.unit_width
        return matrices + -(-recent // self.value_heads.unit_width)


@dataclass(frozen=True)
class FeedForwardSpec:
    gate_up: Projection
    down: Projection
    activation: Activation = Activation.SILU

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.gate_up, self.down


@dataclass(frozen=True)
class ExpertsSpec:
    router: Projection
    gate_up: Projection
    down: Projection
    top_k: int  # experts for each token: the router's top-k
    renormalised: bool  # whether the chosen experts' weights are rescaled to sum to 1

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.router, self.gate_up, self.down


@dataclass(frozen=True)
class LayerSpec:
    """A decoder layer. Its mixer is the block that mixes information across positions."""

    mixer_norm: NormSpec
    mixer: AttentionSpec | DeltaNetSpec
    feed_forward_norm: NormSpec
    feed_forward: FeedForwardSpec | ExpertsSpec
    output_norms: tuple[NormSpec, ...] = ()  # none, or one after each of the two blocks


@dataclass(frozen=True)
class ModelSpec:
    """A whole model, unsharded. The spec is the same on every rank."""

    vocabulary: Axis
    hidden: Axis
    kv_heads: Axis
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied: bool  # whether the embedding and the head share their weights
    eps: float  # of every RMS norm
    max_model_len: int  # the longest sequence that the model is defined for
    dtype: str  # the dtype that `config.json` declares
    overflows_float16: bool = False  # its activations do, whatever `dtype` says
    embedding_gain: float = 1.0  # multiplies the embeddings
    logit_cap: float | None = None  # soft cap on the final logits
    multimodal: bool = False  # its adapters may contain vision tensors, which are ignored
    quantization: Quantization | None = None

    @cached_property
    def lora_targets(self) -> LoraTargets:
        blocks = [block for layer in self.layers for block in (layer.mixer, layer.feed_forward)]
        norms = [self.final_norm]
        for layer in self.layers:
            norms += [layer.mixer_norm, layer.feed_forward_norm, *layer.output_norms]
            norms += [layer.mixer.norm] if layer.mixer.norm else []
        return LoraTargets(
            projections=tuple(projection for block in blocks for projection in block.projections),
            norms=tuple(norm.modules for norm in norms),
            vocabulary=self.vocabulary,
            hidden=self.hidden,
            tied=self.tied,
            multimodal=self.multimodal,
        )

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The unsharded shape of each projection's and each table's weight, by module name."""
        lora_targets, table = self.lora_targets, (self.vocabulary.width, self.hidden.width)
        shapes = dict.fromkeys((lora_targets.embedding, lora_targets.head), table)
        projections = lora_targets.projections
        return shapes | {m.name: (m.width, p.input.width) for p in projections for m in p.modules}

    @cached_property
    def schemes(self) -> dict[str, Scheme]:
        """The modules that `quantization` says are quantized. A checkpoint may hold others."""
        if not self.quantization:
            return {}
        blocks = (layer.feed_forward for layer in self.layers)
        # Quantizers convert `nn.Linear` modules, which routers and the embedding are not.
        kept = {b.router.modules[0].name for b in blocks if isinstance(b, ExpertsSpec)}
        kept |= {self.lora_targets.embedding, *[self.lora_targets.head] * self.tied}
        expected = self.quantization.expected
        found = {
            n: expected(n, inputs) for n, (_, inputs) in self.matrices.items() if n not in kept
        }
        return {name: scheme for name, scheme in found.items() if scheme}

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The unsharded and unpacked shape of every tensor that the decoder reads, by name."""
        lora_targets = self.lora_targets
        shapes: dict[str, tuple[int, ...]] = {f"{n}.weight": s for n, s in self.matrices.items()}
        shapes |= {f"{m.name}.weight": (m.width,) for norm in lora_targets.norms for m in norm}
        modules = (
            module for projection in lora_targets.projections for module in projection.modules
        )
        shapes |= {f"{module.name}.bias": (module.width,) for module in modules if module.bias}
        for delta in self.delta_nets:
            shapes[f"{delta.name}.conv1d.weight"] = delta.inputs.modules[0].width, 1, delta.taps
            for name in "A_log", "dt_bias":
                shapes[f"{delta.name}.{name}"] = (delta.value_heads.units,)
        return shapes

    @property
    def num_layer_params(self) -> int:
        """The number of parameters in all the layers' projection matrices."""
        return sum(
            p.input.width * m.width for p in self.lora_targets.projections for m in p.modules
        )

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def delta_nets(self) -> list[DeltaNetSpec]:
        """The GatedDeltaNet blocks, in layer order."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNetSpec)]
