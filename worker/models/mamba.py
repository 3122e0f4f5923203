"""The Mamba2 block that hybrid families share, and Nemotron-H."""

import math
from dataclasses import replace
from typing import Any

from lora.layout import Axis, Module, Rule
from worker.models.blocks import (
    NO_ROPE,
    BlockSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerSpec,
    Mamba2Spec,
    Mixer,
    Parameter,
    SquaredRelu,
    VectorSpec,
)
from worker.models.spec import ModelSpec
from worker.models.spec_builder import SpecBuilder, require, split


def mamba2(
    builder: SpecBuilder,
    block: str,
    *,
    heads: int,
    head_dim: int,
    groups: int,
    state_size: int,
    taps: int,
    conv_bias: bool,
) -> Mamba2Spec:
    # transformers applies a limit in prefill only, so no one answer would match it.
    require("time_step_limit", tuple(builder.config.time_step_limit or ()), (0, math.inf))
    x, per_head = split("Mamba heads", heads, head_dim), split("Mamba heads", heads)
    state = Axis("Mamba groups", groups, state_size, Rule.SHARE)
    channels = x, state, state
    return Mamba2Spec(
        inputs=builder.projection(block, builder.hidden, in_proj=(x, *channels, per_head)),
        out=builder.projection(block, x, out_proj=builder.hidden),
        norm=replace(builder.norm(f"{block}.norm", over=x), groups=groups),
        key_heads=state,
        value_heads=x,
        conv=Parameter(f"{block}.conv1d.weight", channels, (1, taps)),
        log_rates=Parameter(f"{block}.A_log", (per_head,)),
        step_bias=Parameter(f"{block}.dt_bias", (per_head,)),
        conv_bias=VectorSpec((Module(f"{block}.conv1d", channels, True),)) if conv_bias else None,
        skip=Parameter(f"{block}.D", (per_head,)),
    )


def nemotron_h(config: Any) -> ModelSpec:
    """Each layer is a single block, which is named `mixer` whatever its kind."""
    require("mamba_hidden_act", config.mamba_hidden_act, "silu")
    require("mlp_hidden_act", config.mlp_hidden_act, "relu2")
    in_mlp = "up_proj", "down_proj", "fc1_latent_proj", "fc2_latent_proj"
    biased = ("in_proj", "out_proj") * config.use_bias + in_mlp * config.mlp_bias
    builder = SpecBuilder(config, biased, eps="layer_norm_epsilon")

    def layer(name: str, kind: str) -> LayerSpec:
        return LayerSpec((BlockSpec(builder.norm(f"{name}.norm"), _body(builder, name, kind)),))

    spec = builder.model(map(layer, builder.names, config.layer_types))
    return replace(spec, embedding="model.embeddings", final_norm=builder.norm("model.norm_f"))


def _body(builder: SpecBuilder, layer: str, kind: str) -> Mixer | FeedForwardSpec | ExpertsSpec:
    require("layer type", kind, "full_attention", "linear_attention", "mlp", "moe")
    config, block = builder.config, f"{layer}.mixer"
    if kind == "full_attention":
        return builder.attention(layer, rope=NO_ROPE, block="mixer")
    if kind == "mlp":
        return _ungated(builder, block, config.intermediate_size)
    if kind == "moe":
        return _experts(builder, block)
    return mamba2(
        builder,
        block,
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_size=config.ssm_state_size,
        taps=config.conv_kernel,
        conv_bias=config.use_conv_bias,
    )


def _ungated(builder: SpecBuilder, block: str, width: int) -> FeedForwardSpec:
    ff, hidden = split("feed-forward features", width), builder.hidden
    up = builder.projection(block, hidden, up_proj=ff)
    return FeedForwardSpec(up, builder.projection(block, ff, down_proj=hidden), SquaredRelu())


def _experts(builder: SpecBuilder, block: str) -> ExpertsSpec:
    config, hidden = builder.config, builder.hidden
    ff = split("features of an expert", config.moe_intermediate_size)
    inner = Axis("latent features", config.moe_latent_size) if config.moe_latent_size else hidden
    unbiased, count = SpecBuilder(config, eps="layer_norm_epsilon"), config.n_routed_experts
    up = unbiased.stack(f"{block}.experts.up_proj", count, inner, up_proj=ff)
    down = unbiased.stack(f"{block}.experts.down_proj", count, ff, down_proj=inner)
    latent = (
        builder.projection(block, hidden, fc1_latent_proj=inner),
        builder.projection(block, inner, fc2_latent_proj=hidden),
    )
    return ExpertsSpec(
        builder.sigmoid_router(f"{block}.gate"),
        FeedForwardSpec(up, down, SquaredRelu()),
        _ungated(builder, f"{block}.shared_experts", config.moe_shared_expert_intermediate_size),
        latent=latent if config.moe_latent_size else (),
    )
