"""Model families whose layers are all attention and a gated MLP.

Each public function takes a transformers config and returns its `ModelSpec`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from worker.models.spec import LayerSpec, ModelSpec
from worker.models.spec_builder import SpecBuilder, require

QKV = ("q_proj", "k_proj", "v_proj")
ATTENTION = (*QKV, "o_proj")
FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")


def llama(config: Any) -> ModelSpec:
    builder = SpecBuilder(
        config, ATTENTION * config.attention_bias + FEED_FORWARD * config.mlp_bias
    )
    spec = builder.model(builder.layer(name, builder.attention(name)) for name in builder.names)
    # transformers' Llama attention ignores `sliding_window`, but its KV cache applies it. The two
    # agree only within the window, so limit sequences to that length.
    window = getattr(config, "sliding_window", None) or spec.max_model_len
    return replace(spec, max_model_len=min(spec.max_model_len, window))


def mistral(config: Any) -> ModelSpec:
    return _with_windows(SpecBuilder(config), [config.sliding_window] * config.num_hidden_layers)


def ministral(config: Any, biased: tuple[str, ...] = ()) -> ModelSpec:
    return _with_windows(SpecBuilder(config, biased), _windows(config))


def qwen2(config: Any) -> ModelSpec:
    return ministral(config, biased=QKV)


def qwen3(config: Any) -> ModelSpec:
    builder = SpecBuilder(config, ATTENTION * config.attention_bias)
    return _with_windows(builder, _windows(config), normed=True)


def phi3(config: Any) -> ModelSpec:
    builder = SpecBuilder(config, partial_rope=True)
    hidden, q, kv, ff = builder.hidden, builder.q, builder.kv, builder.ff

    def layer(name: str) -> LayerSpec:
        qkv = builder.projection(f"{name}.self_attn", hidden, qkv_proj=(q, kv, kv))
        gate_up = builder.projection(f"{name}.mlp", hidden, gate_up_proj=(ff, ff))
        mixer = replace(builder.attention(name, config.sliding_window), qkv=qkv)
        return builder.layer(name, mixer, replace(builder.feed_forward(name), gate_up=gate_up))

    return builder.model(map(layer, builder.names))


def gemma3(config: Any) -> ModelSpec:
    require("attn_logit_softcapping", config.attn_logit_softcapping, None)
    require("use_bidirectional_attention", bool(config.use_bidirectional_attention), False)
    builder = SpecBuilder(config, ATTENTION * config.attention_bias, norm_offset=1.0)

    def layer(name: str, window: int | None, kind: str) -> LayerSpec:
        attention = builder.attention(name, window, normed=True, rope_kind=kind)
        after = f"{name}.post_attention_layernorm", f"{name}.post_feedforward_layernorm"
        return LayerSpec(
            mixer_norm=builder.norm(f"{name}.input_layernorm"),
            mixer=replace(attention, scale=config.query_pre_attn_scalar**-0.5),
            feed_forward_norm=builder.norm(f"{name}.pre_feedforward_layernorm"),
            feed_forward=builder.feed_forward(name, "hidden_activation"),
            output_norms=tuple(map(builder.norm, after)),
        )

    return replace(
        builder.model(map(layer, builder.names, _windows(config), config.layer_types)),
        overflows_float16=True,
        embedding_gain=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        multimodal=True,
    )


def _with_windows(
    builder: SpecBuilder, windows: Iterable[int | None], normed: bool = False
) -> ModelSpec:
    """Llama's layers, each with its own sliding window or with none."""
    layers = zip(builder.names, windows, strict=True)
    return builder.model(builder.layer(n, builder.attention(n, w, normed)) for n, w in layers)


def _windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or `None` for full attention."""
    for kind in config.layer_types:
        require("layer type", kind, "full_attention", "sliding_attention")
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    return [config.sliding_window if slides else None for slides in sliding]
