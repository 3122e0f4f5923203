"""A model as data: what the one decoder needs to know to run any family."""

from dataclasses import dataclass

from lora.layout import Axis, Projection


@dataclass(frozen=True)
class AttentionSpec:
    qkv: Projection
    out: Projection
    window: int | None
    qk_norms: tuple[str, str] | None  # the checkpoint's names for per-head norms


@dataclass(frozen=True)
class FeedForwardSpec:
    gate_up: Projection
    down: Projection


@dataclass(frozen=True)
class LayerSpec:
    mixer_norm: str
    mixer: AttentionSpec
    feed_forward_norm: str
    feed_forward: FeedForwardSpec


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]
    amplitude: float


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: Axis
    hidden: Axis
    kv_heads: Axis
    layers: tuple[LayerSpec, ...]
    embedding: str
    final_norm: str
    head: str
    tied: bool
    eps: float
    rope: RopeSpec
    context: int  # the longest sequence that the model is defined for
    dtype: str  # the type that the checkpoint declares

    @property
    def projections(self) -> list[Projection]:
        """Every place where an adapter may act. An index in this list is a site."""
        return [
            projection
            for layer in self.layers
            for projection in (
                layer.mixer.qkv,
                layer.mixer.out,
                layer.feed_forward.gate_up,
                layer.feed_forward.down,
            )
        ]
