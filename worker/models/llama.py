"""Families with Llama's layers and a few changes: Llama, Mistral, Phi, SmolLM and OLMo."""

from dataclasses import replace
from typing import Any

from worker.models.blocks import NO_ROPE, BlockSpec, ExpertsSpec, LayerSpec
from worker.models.spec import ModelSpec
from worker.models.spec_builder import ATTENTION, FEED_FORWARD, SpecBuilder


def llama(config: Any) -> ModelSpec:
    builder = SpecBuilder(
        config, ATTENTION * config.attention_bias + FEED_FORWARD * config.mlp_bias
    )
    return builder.model(builder.layer(name, builder.attention(name)) for name in builder.names)


def mistral(config: Any) -> ModelSpec:
    builder, window = SpecBuilder(config), config.sliding_window
    return builder.model(builder.layer(n, builder.attention(n, window)) for n in builder.names)


def ministral(config: Any) -> ModelSpec:
    return with_layer_types(SpecBuilder(config))


def with_layer_types(builder: SpecBuilder, normed: bool = False) -> ModelSpec:
    """Llama's layers, each with its own sliding window or with none."""
    layers = zip(builder.names, builder.windows, strict=True)
    return builder.model(builder.layer(n, builder.attention(n, w, normed)) for n, w in layers)


def ministral3(config: Any) -> ModelSpec:
    builder, rope = SpecBuilder(config), config.rope_parameters
    beta = rope.get("llama_4_scaling_beta")
    temperature = (beta, rope["original_max_position_embeddings"]) if beta else None

    def layer(name: str) -> LayerSpec:
        attention = builder.attention(name, config.sliding_window)
        return builder.layer(name, replace(attention, temperature=temperature))

    return builder.model(map(layer, builder.names))


def mixtral(config: Any) -> ModelSpec:
    builder, count = SpecBuilder(config), config.num_local_experts

    def layer(name: str) -> LayerSpec:
        experts = builder.experts(
            f"{name}.mlp", count, config.intermediate_size, ("w1", "w3", "w2")
        )
        sparse = ExpertsSpec(builder.router(f"{name}.mlp.gate", count), experts)
        return builder.layer(name, builder.attention(name, config.sliding_window), sparse)

    spec = builder.model(map(layer, builder.names))
    return replace(spec, renames=((r"\.block_sparse_moe\.", ".mlp."),))


def phi3(config: Any) -> ModelSpec:
    builder = SpecBuilder(config, partial_rope=True)
    hidden, q, kv = builder.hidden, builder.q, builder.kv

    def layer(name: str) -> LayerSpec:
        mlp = builder.feed_forward(f"{name}.mlp")
        qkv = builder.projection(f"{name}.self_attn", hidden, qkv_proj=(q, kv, kv))
        gate_up = builder.projection(f"{name}.mlp", hidden, gate_up_proj=(mlp.down.input,) * 2)
        mixer = replace(builder.attention(name, config.sliding_window), qkv=qkv)
        return builder.layer(name, mixer, replace(mlp, gate_up=gate_up))

    return builder.model(map(layer, builder.names))


def smollm3(config: Any) -> ModelSpec:
    builder = SpecBuilder(
        config, ATTENTION * config.attention_bias + FEED_FORWARD * config.mlp_bias
    )

    # Despite its name, `no_rope_layers` has 1 for the layers that do have RoPE.
    def layer(name: str, window: int | None, has_rope: int) -> LayerSpec:
        return builder.layer(
            name, builder.attention(name, window, rope=None if has_rope else NO_ROPE)
        )

    return builder.model(map(layer, builder.names, builder.windows, config.no_rope_layers))


def olmo3(config: Any) -> ModelSpec:
    builder = SpecBuilder(config, ATTENTION * config.attention_bias)

    def layer(name: str, window: int | None, kind: str) -> LayerSpec:
        q_norm = builder.norm(f"{name}.self_attn.q_norm", over=builder.q)
        k_norm = builder.norm(f"{name}.self_attn.k_norm", over=builder.kv)
        attention = builder.attention(name, window, rope=builder.rope(kind))
        attention = replace(attention, whole_norms=(q_norm, k_norm))
        mlp = builder.feed_forward(f"{name}.mlp")
        first = BlockSpec(None, attention, builder.norm(f"{name}.post_attention_layernorm"))
        second = BlockSpec(None, mlp, builder.norm(f"{name}.post_feedforward_layernorm"))
        return LayerSpec((first, second))

    return builder.model(map(layer, builder.names, builder.windows, config.layer_types))
