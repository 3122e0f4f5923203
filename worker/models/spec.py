"""A model as data: what the one decoder needs to know to run any family."""

from dataclasses import dataclass
from functools import cached_property

from lora.layout import Axis, LoraTargets, Module, Projection, Shard
from worker.kernels import Activation


@dataclass(frozen=True)
class NormSpec:
    modules: tuple[Module, ...]
    offset: float = 0.0  # added to the stored weights


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # they turn twice as many features, at the start of each head
    amplitude: float


@dataclass(frozen=True)
class AttentionSpec:
    qkv: Projection
    out: Projection
    rope: RopeSpec
    scale: float
    window: int | None = None
    norm: NormSpec | None = None  # for each head of the queries, and of the keys
    gated: bool = False  # each query head is followed by a gate for its output

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.qkv, self.out


@dataclass(frozen=True)
class DeltaNetSpec:
    """A GatedDeltaNet mixer."""

    name: str
    inputs: Projection  # q, k and v, then the output gate, the write strength and the decay
    out: Projection
    norm: NormSpec
    key_heads: Axis
    value_heads: Axis
    taps: int

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.inputs, self.out

    def state_rows(self, shard: Shard) -> int:
        """A sequence's state, in rows of a value head's width: matrices, then recent inputs."""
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
    chosen: int
    renormalised: bool

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.router, self.gate_up, self.down


@dataclass(frozen=True)
class LayerSpec:
    mixer_norm: NormSpec
    mixer: AttentionSpec | DeltaNetSpec
    feed_forward_norm: NormSpec
    feed_forward: FeedForwardSpec | ExpertsSpec
    output_norms: tuple[NormSpec, ...] = ()  # if any, one for each block's output


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: Axis
    hidden: Axis
    kv_heads: Axis
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied: bool
    eps: float
    max_model_len: int  # the longest sequence that the model is defined for
    dtype: str  # the type that the checkpoint declares
    embedding_gain: float = 1.0
    logit_cap: float | None = None
    multimodal: bool = False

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

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the decoder reads, by name."""
        lora_targets, table = self.lora_targets, (self.vocabulary.width, self.hidden.width)
        shapes: dict[str, tuple[int, ...]] = {
            f"{name}.weight": table for name in (lora_targets.embedding, lora_targets.head)
        }
        shapes |= {f"{m.name}.weight": (m.width,) for norm in lora_targets.norms for m in norm}
        for projection in lora_targets.projections:
            for module in projection.modules:
                shapes[f"{module.name}.weight"] = module.width, projection.input.width
                if module.bias:
                    shapes[f"{module.name}.bias"] = (module.width,)
        for delta in self.deltas:
            shapes[f"{delta.name}.conv1d.weight"] = delta.inputs.modules[0].width, 1, delta.taps
            for name in "A_log", "dt_bias":
                shapes[f"{delta.name}.{name}"] = (delta.value_heads.units,)
        return shapes

    @property
    def layer_weights(self) -> int:
        """How many the projections have."""
        return sum(
            p.input.width * m.width for p in self.lora_targets.projections for m in p.modules
        )

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def deltas(self) -> list[DeltaNetSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNetSpec)]
