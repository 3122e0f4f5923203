"""Model families. Each is one function from its `config.json` to a spec."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lora.layout import Axis, Module, Projection, Rule
from worker.spec import AttentionSpec, FeedForwardSpec, LayerSpec, ModelSpec, RopeSpec

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


def llama(config: Any) -> ModelSpec:
    biased = ("q", "k", "v", "o") * config.attention_bias + ("gate", "up", "down") * config.mlp_bias
    return _decoder(config, [None] * config.num_hidden_layers, biased)


def mistral(config: Any) -> ModelSpec:
    return _decoder(config, [config.sliding_window] * config.num_hidden_layers)


def qwen2(config: Any) -> ModelSpec:
    return _decoder(config, _windows(config), biased=("q", "k", "v"))


def qwen3(config: Any) -> ModelSpec:
    biased = ("q", "k", "v", "o") * config.attention_bias
    return _decoder(config, _windows(config), biased, qk_norms=True)


FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    family.__name__: family for family in (llama, mistral, qwen2, qwen3)
}


def read_spec(folder: Path) -> ModelSpec:
    """The spec of the model in a folder, or a `ValueError` that says why it is not supported."""
    # Asked before transformers is, which would offer to run an unknown model's own code.
    _require(
        "model_type", json.loads((folder / "config.json").read_bytes()).get("model_type"), *FAMILIES
    )
    return spec_of(AutoConfig.from_pretrained(folder, trust_remote_code=False))


def spec_of(config: Any) -> ModelSpec:
    _require("model_type", config.model_type, *FAMILIES)
    _require("hidden_act", config.hidden_act, "silu")
    _require("rope_type", config.rope_parameters["rope_type"], *ROPE_TYPES)
    _require("partial_rotary_factor", config.rope_parameters.get("partial_rotary_factor", 1), 1)
    if getattr(config, "quantization_config", None):
        raise ValueError("the model has a quantization_config, and quantization is not supported")
    return FAMILIES[config.model_type](config)


def _require(field: str, value: object, *supported: object) -> None:
    if value not in supported:
        names = ", ".join(map(str, supported))
        raise ValueError(f"the model's {field} is {value!r}, which is not supported (only {names})")


def _windows(config: Any) -> list[int | None]:
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    return [config.sliding_window if slides else None for slides in sliding]


def _decoder(
    config: Any, windows: list[int | None], biased: tuple[str, ...] = (), qk_norms: bool = False
) -> ModelSpec:
    """The Llama layout: grouped-query attention and a gated feed-forward, each after a norm."""
    head_width = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    hidden = Axis("hidden features", config.hidden_size)
    q = Axis("attention heads", config.num_attention_heads, head_width, Rule.SPLIT)
    kv = Axis("KV heads", config.num_key_value_heads, head_width, Rule.SHARE)
    ff = Axis("feed-forward features", config.intermediate_size, rule=Rule.SPLIT)

    def projection(block: str, source: Axis, **outputs: Axis) -> Projection:
        modules = (Module(f"{block}.{n}_proj", (axis,), n in biased) for n, axis in outputs.items())
        return Projection(source, tuple(modules))

    def layer(name: str, window: int | None) -> LayerSpec:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        return LayerSpec(
            mixer_norm=f"{name}.input_layernorm",
            mixer=AttentionSpec(
                qkv=projection(attention, hidden, q=q, k=kv, v=kv),
                out=projection(attention, q, o=hidden),
                window=window,
                qk_norms=(f"{attention}.q_norm", f"{attention}.k_norm") if qk_norms else None,
            ),
            feed_forward_norm=f"{name}.post_attention_layernorm",
            feed_forward=FeedForwardSpec(
                gate_up=projection(mlp, hidden, gate=ff, up=ff),
                down=projection(mlp, ff, down=hidden),
            ),
        )

    return ModelSpec(
        vocabulary=Axis("tokens", config.vocab_size, rule=Rule.PAD),
        hidden=hidden,
        kv_heads=kv,
        layers=tuple(layer(f"model.layers.{i}", window) for i, window in enumerate(windows)),
        embedding="model.embed_tokens",
        final_norm="model.norm",
        head="lm_head",
        tied=config.tie_word_embeddings,
        eps=config.rms_norm_eps,
        rope=_rope(config, head_width),
        context=_context(config),
        dtype=str(config.dtype or torch.float32).removeprefix("torch."),
    )


def _rope(config: Any, head_width: int) -> RopeSpec:
    kind, theta = config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]
    if kind == "default":
        frequencies, amplitude = 1.0 / theta ** (torch.arange(0, head_width, 2) / head_width), 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    return RopeSpec(tuple(frequencies.tolist()), amplitude)


def _context(config: Any) -> int:
    """Fixed scalings stretch the context.

    Dynamic scaling does not: past the trained length its frequencies change with every token, so
    cached keys would depend on how the prompt was chunked.
    """
    rope, declared = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] not in ("linear", "yarn"):
        return declared
    trained = rope.get("original_max_position_embeddings", declared)
    return max(declared, int(trained * (rope.get("factor") or 1)))
