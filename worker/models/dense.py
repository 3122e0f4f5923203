"""Model families whose layers are all attention and a gated MLP.

Each public function takes a transformers config and returns its `ModelSpec`.
"""

from dataclasses import replace
from typing import Any

from worker.models.spec import LayerSpec, ModelSpec
from worker.models.spec_builder import SpecBuilder, require

QKV = ("q_proj", "k_proj", "v_proj")
ATTENTION = (*QKV, "o_proj")
FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")


def llama(config: Any) -> ModelSpec:
    parts = SpecBuilder(config, ATTENTION * config.attention_bias + FEED_FORWARD * config.mlp_bias)
    spec = parts.model(parts.layer(name, parts.attention(name)) for name in parts.names)
    # transformers' Llama attention ignores `sliding_window`, but its KV cache applies it. The two
    # agree only within the window, so limit sequences to that length.
    window = getattr(config, "sliding_window", None) or spec.max_model_len
    return replace(spec, max_model_len=min(spec.max_model_len, window))


def mistral(config: Any) -> ModelSpec:
    parts, window = SpecBuilder(config), config.sliding_window
    return parts.model(parts.layer(name, parts.attention(name, window)) for name in parts.names)


def ministral(config: Any, biased: tuple[str, ...] = ()) -> ModelSpec:
    parts = SpecBuilder(config, biased)
    windows = zip(parts.names, _windows(config), strict=True)
    return parts.model(parts.layer(name, parts.attention(name, window)) for name, window in windows)


def qwen2(config: Any) -> ModelSpec:
    return ministral(config, biased=QKV)


def qwen3(config: Any) -> ModelSpec:
    parts = SpecBuilder(config, ATTENTION * config.attention_bias)
    windows = zip(parts.names, _windows(config), strict=True)
    return parts.model(
        parts.layer(name, parts.attention(name, w, normed=True)) for name, w in windows
    )


def phi3(config: Any) -> ModelSpec:
    parts = SpecBuilder(config, partial_rope=True)
    hidden, q, kv, ff = parts.hidden, parts.q, parts.kv, parts.ff

    def layer(name: str) -> LayerSpec:
        qkv = parts.projection(f"{name}.self_attn", hidden, qkv_proj=(q, kv, kv))
        gate_up = parts.projection(f"{name}.mlp", hidden, gate_up_proj=(ff, ff))
        mixer = replace(parts.attention(name, config.sliding_window), qkv=qkv)
        return parts.layer(name, mixer, replace(parts.feed_forward(name), gate_up=gate_up))

    return parts.model(map(layer, parts.names))


def gemma3(config: Any) -> ModelSpec:
    require("attn_logit_softcapping", config.attn_logit_softcapping, None)
    require("use_bidirectional_attention", bool(config.use_bidirectional_attention), False)
    parts = SpecBuilder(config, ATTENTION * config.attention_bias, norm_offset=1.0)

    def layer(name: str, window: int | None, kind: str) -> LayerSpec:
        attention = parts.attention(name, window, normed=True, rope_kind=kind)
        after = f"{name}.post_attention_layernorm", f"{name}.post_feedforward_layernorm"
        return LayerSpec(
            mixer_norm=parts.norm(f"{name}.input_layernorm"),
            mixer=replace(attention, scale=config.query_pre_attn_scalar**-0.5),
            feed_forward_norm=parts.norm(f"{name}.pre_feedforward_layernorm"),
            feed_forward=parts.feed_forward(name, "hidden_activation"),
            output_norms=tuple(map(parts.norm, after)),
        )

    return replace(
        parts.model(map(layer, parts.names, _windows(config), config.layer_types)),
        embedding_gain=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        multimodal=True,
    )


def _windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or `None` for full attention."""
    for kind in config.layer_types:
        require("layer type", kind, "full_attention", "sliding_attention")
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    return [config.sliding_window if slides else None for slides in sliding]
