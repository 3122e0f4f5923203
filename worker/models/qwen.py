"""The Qwen families: dense, with experts, and with GatedDeltaNet layers."""

from dataclasses import replace
from typing import Any

from lora.layout import Axis, Rule
from worker.models.blocks import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    Parameter,
)
from worker.models.llama import with_layer_types
from worker.models.spec import ModelSpec
from worker.models.spec_builder import ATTENTION, QKV, SpecBuilder, require, split


def qwen2(config: Any) -> ModelSpec:
    return with_layer_types(SpecBuilder(config, QKV))


def qwen3(config: Any) -> ModelSpec:
    return with_layer_types(SpecBuilder(config, ATTENTION * config.attention_bias), normed=True)


def qwen3_vl(config: Any) -> ModelSpec:
    builder = SpecBuilder(config, ATTENTION * config.attention_bias)
    return builder.model(builder.layer(n, builder.attention(n, normed=True)) for n in builder.names)


def qwen3_moe(config: Any) -> ModelSpec:
    return _with_experts(config, config.norm_topk_prob)


def qwen3_vl_moe(config: Any) -> ModelSpec:
    return _with_experts(config, renormalised=True)


def _with_experts(config: Any, renormalised: bool) -> ModelSpec:
    builder = SpecBuilder(config, ATTENTION * config.attention_bias)

    def layer(name: str, is_sparse: bool) -> LayerSpec:
        attention = builder.attention(name, config.sliding_window, normed=True)
        experts = _experts(builder, name, renormalised) if is_sparse else None
        return builder.layer(name, attention, experts)

    return builder.model(map(layer, builder.names, _sparse_layers(config)))


def qwen3_5(config: Any) -> ModelSpec:
    return replace(_hybrid(config, [False] * config.num_hidden_layers), multimodal=True)


def qwen3_5_moe(config: Any) -> ModelSpec:
    return replace(_hybrid(config, [True] * config.num_hidden_layers), multimodal=True)


def qwen3_next(config: Any) -> ModelSpec:
    return _hybrid(config, _sparse_layers(config), config.norm_topk_prob, by_key_head=True)


def _sparse_layers(config: Any) -> list[bool]:
    return [
        config.num_experts > 0
        and index not in config.mlp_only_layers
        and (index + 1) % config.decoder_sparse_step == 0
        for index in range(config.num_hidden_layers)
    ]


def _experts(builder: SpecBuilder, layer: str, renormalised: bool) -> ExpertsSpec:
    count, width = builder.config.num_experts, builder.config.moe_intermediate_size
    router = replace(builder.router(f"{layer}.mlp.gate", count), renormalised=renormalised)
    return ExpertsSpec(router, builder.experts(f"{layer}.mlp", count, width))


def _hybrid(
    config: Any, sparse: list[bool], renormalised: bool = True, by_key_head: bool = False
) -> ModelSpec:
    require("hidden_act", config.hidden_act, "silu")
    builder = SpecBuilder(
        config, ATTENTION * config.attention_bias, norm_offset=1.0, partial_rope=True
    )

    def experts(name: str) -> ExpertsSpec:
        mlp, width = f"{name}.mlp", config.shared_expert_intermediate_size
        return replace(
            _experts(builder, name, renormalised),
            shared=builder.feed_forward(f"{mlp}.shared_expert", width),
            shared_gate=builder.projection(
                mlp, builder.hidden, shared_expert_gate=Axis("gates", 1)
            ),
        )

    def layer(name: str, kind: str, is_sparse: bool) -> LayerSpec:
        require("layer type", kind, "full_attention", "linear_attention")
        is_full = kind == "full_attention"
        mixer = _gated_attention(builder, name) if is_full else _delta(builder, name, by_key_head)
        return builder.layer(name, mixer, experts(name) if is_sparse else None)

    return builder.model(map(layer, builder.names, config.layer_types, sparse))


def _gated_attention(builder: SpecBuilder, layer: str) -> AttentionSpec:
    # `q_proj` stores each head's query and then that head's gate, so it is one axis of double-width
    # heads. Two axes, (queries, gates), would have the same shape but shard wrongly.
    q_and_gate, kv = replace(builder.q, unit_width=2 * builder.head_dim), builder.kv
    qkv = builder.projection(
        f"{layer}.self_attn", builder.hidden, q_proj=q_and_gate, k_proj=kv, v_proj=kv
    )
    return replace(builder.attention(layer, normed=True), qkv=qkv, gated=True)


def _delta(builder: SpecBuilder, layer: str, by_key_head: bool) -> DeltaNetSpec:
    config, block, hidden = builder.config, f"{layer}.linear_attn", builder.hidden
    k = Axis(
        "linear key heads", config.linear_num_key_heads, config.linear_key_head_dim, Rule.SHARE
    )
    v = split("linear value heads", config.linear_num_value_heads, config.linear_value_head_dim)
    per_head = replace(v, unit_width=1)
    if by_key_head:
        group = v.units // k.units
        qkvz = split(k.name, k.units, 2 * k.unit_width + 2 * group * v.unit_width)
        ba = replace(qkvz, unit_width=2 * group)
        inputs = builder.projection(block, hidden, in_proj_qkvz=qkvz, in_proj_ba=ba)
    else:
        inputs = builder.projection(
            block,
            hidden,
            in_proj_qkv=(k, k, v),
            in_proj_z=v,
            in_proj_b=per_head,
            in_proj_a=per_head,
        )
    return DeltaNetSpec(
        inputs=inputs,
        out=builder.projection(block, v, out_proj=hidden),
        norm=replace(builder.norm(f"{block}.norm", over=v.unit_width), offset=0.0),
        key_heads=k,
        value_heads=v,
        conv=Parameter(f"{block}.conv1d.weight", (k, k, v), (1, config.linear_conv_kernel_dim)),
        log_rates=Parameter(f"{block}.A_log", (per_head,)),
        step_bias=Parameter(f"{block}.dt_bias", (per_head,)),
        by_key_head=by_key_head,
    )
