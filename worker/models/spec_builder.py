"""Builds the parts of a `ModelSpec` that families share, with Llama's module names and shapes."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lora.layout import Axis, Module, Projection, Rule
from worker.kernels import Activation
from worker.models.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerSpec,
    ModelSpec,
    NormSpec,
    RopeSpec,
)

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")
ACTIVATIONS = {"silu": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU}


def require(field: str, value: object, *supported: object) -> None:
    """Raise a `ValueError` that names the config field, unless `value` is one of `supported`."""
    if value not in supported:
        names = ", ".join(map(str, supported))
        raise ValueError(f"the model's {field} is {value!r}, which is not supported (only {names})")


class SpecBuilder:
    """Declares a config's axes once, and builds specs from them. Build the layers before `model`.

    `biased` names the modules that have a bias, such as `q_proj`. `norm_offset` is added to every
    norm's weights. `partial_rope` says whether the family supports `partial_rotary_factor`.
    """

    def __init__(
        self,
        config: Any,
        biased: Iterable[str] = (),
        norm_offset: float = 0.0,
        partial_rope: bool = False,
    ) -> None:
        self.config, self.biased = config, set(biased)
        self.norm_offset, self.partial_rope = norm_offset, partial_rope
        heads = config.num_attention_heads
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        self.hidden = Axis("hidden features", config.hidden_size)
        self.q = Axis("attention heads", heads, self.head_dim, Rule.SPLIT)
        self.kv = Axis("KV heads", config.num_key_value_heads, self.head_dim, Rule.SHARE)
        self.ff = Axis("feed-forward features", config.intermediate_size, rule=Rule.SPLIT)
        self.names = [f"model.layers.{index}" for index in range(config.num_hidden_layers)]
        self._length_limits: list[int] = []  # the length limit of each attention layer built so far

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

    def norm(self, *names: str, width: int | None = None) -> NormSpec:
        axis = Axis("features", width or self.hidden.width)
        return NormSpec(tuple(Module(name, (axis,)) for name in names), self.norm_offset)

    def attention(
        self,
        layer: str,
        window: int | None = None,
        normed: bool = False,
        rope_kind: str | None = None,
    ) -> AttentionSpec:
        block = f"{layer}.self_attn"
        head_norm = self.norm(f"{block}.q_norm", f"{block}.k_norm", width=self.head_dim)
        return AttentionSpec(
            qkv=self.projection(block, self.hidden, q_proj=self.q, k_proj=self.kv, v_proj=self.kv),
            out=self.projection(block, self.q, o_proj=self.hidden),
            rope=self._rope(rope_kind),
            scale=self.head_dim**-0.5,
            window=window,
            norm=head_norm if normed else None,
        )

    def feed_forward(self, layer: str, field: str = "hidden_act") -> FeedForwardSpec:
        require(field, activation := getattr(self.config, field), *ACTIVATIONS)
        return FeedForwardSpec(
            gate_up=self.projection(
                f"{layer}.mlp", self.hidden, gate_proj=self.ff, up_proj=self.ff
            ),
            down=self.projection(f"{layer}.mlp", self.ff, down_proj=self.hidden),
            activation=ACTIVATIONS[activation],
        )

    def layer(
        self,
        name: str,
        mixer: AttentionSpec | DeltaNetSpec,
        feed_forward: FeedForwardSpec | ExpertsSpec | None = None,
    ) -> LayerSpec:
        return LayerSpec(
            mixer_norm=self.norm(f"{name}.input_layernorm"),
            mixer=mixer,
            feed_forward_norm=self.norm(f"{name}.post_attention_layernorm"),
            feed_forward=feed_forward or self.feed_forward(name),
        )

    def model(self, layers: Iterable[LayerSpec]) -> ModelSpec:
        config, layers = self.config, tuple(layers)
        if not self._length_limits:
            raise ValueError("the model has no attention layer, which is not supported")
        return ModelSpec(
            vocabulary=Axis("tokens", config.vocab_size, rule=Rule.PAD),
            hidden=self.hidden,
            kv_heads=self.kv,
            layers=layers,
            final_norm=self.norm("model.norm"),
            tied=config.tie_word_embeddings,
            eps=config.rms_norm_eps,
            max_model_len=min(self._length_limits),
            dtype=str(config.dtype or torch.float32).removeprefix("torch."),
        )

    def _rope(self, kind: str | None) -> RopeSpec:
        """Build a layer's RoPE. `kind` is the layer type, if `rope_parameters` is keyed by type."""
        rope = self.config.rope_parameters[kind] if kind else self.config.rope_parameters
        require("rope_type", rope["rope_type"], *ROPE_TYPES)
        share = rope.get("partial_rotary_factor", 1)
        if not self.partial_rope:
            require("partial_rotary_factor", share, 1)
        self._length_limits.append(_max_model_len(rope, self.config.max_position_embeddings))
        if rope["rope_type"] == "default":
            rotary_dim = int(self.head_dim * share)
            frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
            amplitude = 1.0
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](
                self.config, layer_type=kind
            )
        return RopeSpec(tuple(frequencies.tolist()), amplitude)


def _max_model_len(rope: dict[str, Any], declared: int) -> int:
    """The longest supported sequence, given the RoPE parameters and `max_position_embeddings`.

    The fixed scalings `linear` and `yarn` extend the trained length. `dynamic` and `longrope` are
    limited to it: beyond that length they change the frequencies at every position, so cached keys
    would depend on the sequence's final length.
    """
    trained = int(rope.get("original_max_position_embeddings", declared))
    if rope["rope_type"] in ("linear", "yarn"):
        return max(declared, int(trained * (rope.get("factor") or 1)))
    return trained if rope["rope_type"] == "longrope" else declared
