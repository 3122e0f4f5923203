"""Builds the parts of a `ModelSpec` that families share, with Llama's module names and shapes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lora.layout import Axis, Module, Projection, Rule
from worker.kernels import Activation
from worker.models.blocks import (
    NO_ROPE,
    AttentionSpec,
    BlockSpec,
    CacheSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerSpec,
    Mixer,
    NormSpec,
    Parameter,
    RopeSpec,
    RouterSpec,
)
from worker.models.spec import ModelSpec

ROPE_TYPES = "default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"
ACTIVATIONS = {"silu": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU}
QKV = "q_proj", "k_proj", "v_proj"
ATTENTION = *QKV, "o_proj"
FEED_FORWARD = "gate_proj", "up_proj", "down_proj"


def require(field: str, value: object, *supported: object) -> None:
    """Raise a `ValueError` that names the config field, unless `value` is one of `supported`."""
    if value not in supported:
        names = ", ".join(map(str, supported))
        raise ValueError(f"the model's {field} is {value!r}, which is not supported (only {names})")


def split(name: str, units: int, unit_width: int = 1) -> Axis:
    return Axis(name, units, unit_width, Rule.SPLIT)


class SpecBuilder:
    """Declares a config's axes once, and builds specs from them.

    `biased` names the modules that have a bias, such as `q_proj`. `norm_offset` is added to every
    norm's weights. `partial_rope` says whether the family supports `partial_rotary_factor`.
    `activation` and `eps` are the names of those fields in the config.
    """

    def __init__(
        self,
        config: Any,
        biased: Iterable[str] = (),
        norm_offset: float = 0.0,
        partial_rope: bool = False,
        activation: str = "hidden_act",
        eps: str = "rms_norm_eps",
    ) -> None:
        self.config, self.biased, self._activation = config, set(biased), activation
        self.norm_offset, self.partial_rope = norm_offset, partial_rope
        self.eps, heads = getattr(config, eps), config.num_attention_heads
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        self.hidden = Axis("hidden features", config.hidden_size)
        self.q = split("attention heads", heads, self.head_dim)
        self.kv = Axis("KV heads", config.num_key_value_heads, self.head_dim, Rule.SHARE)
        self.names = [f"model.layers.{index}" for index in range(config.num_hidden_layers)]

    @property
    def activation(self) -> Activation:
        require(self._activation, name := getattr(self.config, self._activation), *ACTIVATIONS)
        return ACTIVATIONS[name]

    @property
    def windows(self) -> list[int | None]:
        """Each layer's sliding window by `layer_types`, or `None` for full attention."""
        for kind in self.config.layer_types:
            require("layer type", kind, "full_attention", "sliding_attention")
        sliding = [kind == "sliding_attention" for kind in self.config.layer_types]
        return [self.config.sliding_window if slides else None for slides in sliding]

    def projection(
        self, block: str, source: Axis, **outputs: Axis | tuple[Axis, ...]
    ) -> Projection:
        """Modules of `block` with the input axis `source`. Each keyword gives one's output axes."""
        modules = (
            Module(
                f"{block}.{name}", axes if isinstance(axes, tuple) else (axes,), name in self.biased
            )
            for name, axes in outputs.items()
        )
        return Projection(source, tuple(modules))

    def stack(self, parameter: str, count: int, source: Axis, **outputs: Axis) -> Projection:
        """A projection for each of `count` experts, which transformers holds as one `parameter`."""
        block = parameter.rpartition(".")[0]
        each = (self.projection(f"{block}.{expert}", source, **outputs) for expert in range(count))
        modules = tuple(module for expert in each for module in expert.modules)
        return Projection(source, modules, count, parameter)

    def norm(self, *names: str, over: Axis | int | None = None) -> NormSpec:
        axis = Axis("features", over) if isinstance(over, int) else over or self.hidden
        return NormSpec(tuple(Module(name, (axis,)) for name in names), self.eps, self.norm_offset)

    def attention(
        self,
        layer: str,
        window: int | None = None,
        normed: bool = False,
        rope: RopeSpec | None = None,
        block: str = "self_attn",
    ) -> AttentionSpec:
        name = f"{layer}.{block}"
        head_norm = self.norm(f"{name}.q_norm", f"{name}.k_norm", over=self.head_dim)
        return AttentionSpec(
            name=name,
            qkv=self.projection(name, self.hidden, q_proj=self.q, k_proj=self.kv, v_proj=self.kv),
            out=self.projection(name, self.q, o_proj=self.hidden),
            cache=CacheSpec(name, self.kv, window),
            rope=rope or self.rope(),
            scale=self.head_dim**-0.5,
            head_norm=head_norm if normed else None,
        )

    def feed_forward(self, block: str, width: int | None = None) -> FeedForwardSpec:
        ff = split("feed-forward features", width or self.config.intermediate_size)
        return FeedForwardSpec(
            gate_up=self.projection(block, self.hidden, gate_proj=ff, up_proj=ff),
            down=self.projection(block, ff, down_proj=self.hidden),
            activation=self.activation,
        )

    def experts(
        self, block: str, count: int, width: int, names: tuple[str, str, str] = FEED_FORWARD
    ) -> FeedForwardSpec:
        """`names` are those of an expert's gate, up and down, where a file has them one by one."""
        ff, hidden, (gate, up, down) = split("features of an expert", width), self.hidden, names
        return FeedForwardSpec(
            self.stack(f"{block}.experts.gate_up_proj", count, hidden, **{gate: ff, up: ff}),
            self.stack(f"{block}.experts.down_proj", count, ff, **{down: hidden}),
            self.activation,
        )

    def router(self, module: str, count: int, top_k: int | None = None) -> RouterSpec:
        block, _, name = module.rpartition(".")
        logits = self.projection(block, self.hidden, **{name: Axis("experts", count)})
        return RouterSpec(logits, top_k or self.config.num_experts_per_tok)

    def sigmoid_router(self, module: str) -> RouterSpec:
        """DeepSeek-V3's router, which other families have with the same config fields."""
        config = self.config
        router = self.router(module, config.n_routed_experts)
        experts = router.logits.modules[0].outputs
        return replace(
            router,
            renormalised=bool(config.norm_topk_prob),
            gain=config.routed_scaling_factor,
            correction=Parameter(f"{module}.e_score_correction_bias", experts),
            groups=config.n_group,
            top_groups=config.topk_group,
        )

    def layer(
        self, name: str, mixer: Mixer, feed_forward: FeedForwardSpec | ExpertsSpec | None = None
    ) -> LayerSpec:
        feed_forward = feed_forward or self.feed_forward(f"{name}.mlp")
        first = BlockSpec(self.norm(f"{name}.input_layernorm"), mixer)
        second = BlockSpec(self.norm(f"{name}.post_attention_layernorm"), feed_forward)
        return LayerSpec((first, second))

    def model(self, layers: Iterable[LayerSpec]) -> ModelSpec:
        config = self.config
        spec = ModelSpec(
            vocabulary=Axis("tokens", config.vocab_size, rule=Rule.PAD),
            hidden=self.hidden,
            heads=self.q,
            layers=tuple(layers),
            final_norm=self.norm("model.norm"),
            tied=getattr(config, "tie_word_embeddings", False),
            max_model_len=config.max_position_embeddings,
            dtype=str(config.dtype or torch.float32).removeprefix("torch."),
        )
        if not spec.caches:
            raise ValueError("the model has no attention layer, which is not supported")
        return replace(spec, max_model_len=self._max_model_len(spec))

    def rope(self, kind: str | None = None) -> RopeSpec:
        """Build a layer's RoPE. `kind` is the layer type, if `rope_parameters` is keyed by type."""
        rope = self.config.rope_parameters[kind] if kind else self.config.rope_parameters
        require("rope_type", rope_type := rope["rope_type"], *ROPE_TYPES)
        share = rope.get("partial_rotary_factor", 1)
        if not (self.partial_rope or rope_type == "proportional"):
            require("partial_rotary_factor", share, 1)
        if rope_type == "default":
            rotary_dim = int(self.head_dim * share)
            frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
            return RopeSpec(tuple(frequencies.tolist()))
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope_type](self.config, layer_type=kind)
        spec = RopeSpec(tuple(frequencies.tolist()), amplitude)
        if rope_type != "longrope":
            return spec
        trained = rope["original_max_position_embeddings"]
        long, _ = ROPE_INIT_FUNCTIONS[rope_type](self.config, seq_len=trained + 1, layer_type=kind)
        return replace(spec, long_frequencies=tuple(long.tolist()), long_after=trained)

    def _max_model_len(self, spec: ModelSpec) -> int:
        config, declared = self.config, spec.max_model_len
        ropes = config.rope_parameters if set(spec.parts(RopeSpec)) != {NO_ROPE} else {}
        by_kind = [
            ropes[kind] for kind in getattr(config, "layer_types", ()) or () if kind in ropes
        ]
        limit = min(_rope_limit(rope, declared) for rope in by_kind or [ropes])
        # With no `layer_types`, transformers' KV cache applies `sliding_window` even if the
        # family's attention ignores it. The two agree only within the window.
        if not (hasattr(config, "layer_types") or any(cache.window for cache in spec.caches)):
            return min(limit, getattr(config, "sliding_window", None) or limit)
        return limit


def _rope_limit(rope: dict[str, Any], declared: int) -> int:
    """The longest supported sequence, given the RoPE parameters and `max_position_embeddings`.

    The fixed scalings `linear` and `yarn` extend the trained length. `dynamic` does not: beyond it,
    each new token would change the frequencies of all the cached keys.
    """
    if rope.get("rope_type") not in ("linear", "yarn"):
        return declared
    trained = rope.get("original_max_position_embeddings", declared)
    return max(declared, int(trained * (rope.get("factor") or 1)))
