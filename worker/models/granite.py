"""The Granite families, which scale the embeddings, scores, blocks and logits by constants."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from worker.models.blocks import (
    NO_ROPE,
    AttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerSpec,
    Mamba2Spec,
    RopeSpec,
)
from worker.models.mamba import mamba2
from worker.models.spec import ModelSpec
from worker.models.spec_builder import ATTENTION, FEED_FORWARD, SpecBuilder, require, split

RENAMES = (
    (r"_moe\.input_linear\.weight", "_moe.experts.gate_up_proj"),
    (r"_moe\.output_linear\.weight", "_moe.experts.down_proj"),
    (r"\.router\.layer\.", ".router."),
)


def granite(config: Any) -> ModelSpec:
    builder = SpecBuilder(
        config, ATTENTION * config.attention_bias + FEED_FORWARD * config.mlp_bias
    )
    return _model(builder, (builder.layer(n, _attention(builder, n)) for n in builder.names))


def granite_moe(config: Any) -> ModelSpec:
    builder = SpecBuilder(config, ATTENTION * config.attention_bias)
    layers = (builder.layer(n, _attention(builder, n), _experts(builder, n)) for n in builder.names)
    return _model(builder, layers)


def granite_hybrid(config: Any) -> ModelSpec:
    biased = ATTENTION * config.attention_bias + ("in_proj", "out_proj") * config.mamba_proj_bias
    builder = SpecBuilder(config, biased)
    rope = builder.rope() if config.position_embedding_type == "rope" else NO_ROPE
    hidden, ff = builder.hidden, split("feed-forward features", config.shared_intermediate_size)

    def layer(name: str, kind: str) -> LayerSpec:
        require("layer type", kind, "full_attention", "linear_attention")
        is_full = kind == "full_attention"
        mixer = _attention(builder, name, rope) if is_full else _mamba(builder, name)
        shared = FeedForwardSpec(
            builder.projection(f"{name}.shared_mlp", hidden, input_linear=(ff, ff)),
            builder.projection(f"{name}.shared_mlp", ff, output_linear=hidden),
            builder.activation,
        )
        if not config.num_local_experts:
            return builder.layer(name, mixer, shared)
        return builder.layer(name, mixer, replace(_experts(builder, name), shared=shared))

    return _model(builder, map(layer, builder.names, config.layer_types))


def _attention(builder: SpecBuilder, layer: str, rope: RopeSpec | None = None) -> AttentionSpec:
    return replace(builder.attention(layer, rope=rope), scale=builder.config.attention_multiplier)


def _mamba(builder: SpecBuilder, layer: str) -> Mamba2Spec:
    config = builder.config
    require("hidden_act", config.hidden_act, "silu")
    return mamba2(
        builder,
        f"{layer}.mamba",
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_size=config.mamba_d_state,
        taps=config.mamba_d_conv,
        conv_bias=config.mamba_conv_bias,
    )


def _experts(builder: SpecBuilder, layer: str) -> ExpertsSpec:
    block, count = f"{layer}.block_sparse_moe", builder.config.num_local_experts
    experts = builder.experts(block, count, builder.config.intermediate_size)
    return ExpertsSpec(builder.router(f"{block}.router", count), experts)


def _model(builder: SpecBuilder, layers: Iterable[LayerSpec]) -> ModelSpec:
    config, gain = builder.config, builder.config.residual_multiplier
    scaled = (LayerSpec(tuple(replace(b, gain=gain) for b in own.blocks)) for own in layers)
    return replace(
        builder.model(scaled),
        embedding_gain=config.embedding_multiplier,
        logit_gain=1 / config.logits_scaling,
        renames=RENAMES,
    )
