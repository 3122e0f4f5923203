"""The Qwen families that are not dense: Qwen3-MoE, and Qwen3.5 with its GatedDeltaNet layers."""

from dataclasses import replace
from typing import Any

from lora.layout import Axis, Projection, Rule
from worker.models.dense import ATTENTION
from worker.models.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, LayerSpec, ModelSpec
from worker.models.spec_builder import SpecBuilder, require


def qwen3_moe(config: Any) -> ModelSpec:
    require("hidden_act", config.hidden_act, "silu")
    builder, count = SpecBuilder(config, ATTENTION * config.attention_bias), config.num_experts
    hidden = builder.hidden
    ff = Axis("features of an expert", config.moe_intermediate_size, rule=Rule.SPLIT)

    def stack(block: str, parameter: str, source: Axis, **outputs: Axis) -> Projection:
        each = (
            builder.projection(f"{block}.{expert}", source, **outputs) for expert in range(count)
        )
        modules = tuple(module for expert in each for module in expert.modules)
        return Projection(source, modules, count, f"{block}.{parameter}")

    def experts(mlp: str) -> ExpertsSpec:
        return ExpertsSpec(
            router=builder.projection(mlp, hidden, gate=Axis("experts", count)),
            gate_up=stack(f"{mlp}.experts", "gate_up_proj", hidden, gate_proj=ff, up_proj=ff),
            down=stack(f"{mlp}.experts", "down_proj", ff, down_proj=hidden),
            top_k=config.num_experts_per_tok,
            renormalised=config.norm_topk_prob,
        )

    def layer(index: int, name: str) -> LayerSpec:
        sparse = (
            count
            and index not in config.mlp_only_layers
            and (index + 1) % config.decoder_sparse_step == 0
        )
        attention = builder.attention(name, config.sliding_window, normed=True)
        return builder.layer(name, attention, experts(f"{name}.mlp") if sparse else None)

    return builder.model(layer(*entry) for entry in enumerate(builder.names))


def qwen3_5(config: Any) -> ModelSpec:
    require("hidden_act", config.hidden_act, "silu")
    builder = SpecBuilder(
        config, ATTENTION * config.attention_bias, norm_offset=1.0, partial_rope=True
    )
    hidden, kv = builder.hidden, builder.kv
    k = Axis(
        "linear key heads", config.linear_num_key_heads, config.linear_key_head_dim, Rule.SHARE
    )
    v = Axis(
        "linear value heads",
        config.linear_num_value_heads,
        config.linear_value_head_dim,
        Rule.SPLIT,
    )
    per_head = replace(v, unit_width=1)

    def attention(name: str) -> AttentionSpec:
        # `q_proj` stores each head's query and then that head's gate, so it is one axis of
        # double-width heads. Two axes, (queries, gates), would have the same shape but shard
        # wrongly.
        q_and_gate = replace(builder.q, unit_width=2 * builder.head_dim)
        qkv = builder.projection(
            f"{name}.self_attn", hidden, q_proj=q_and_gate, k_proj=kv, v_proj=kv
        )
        return replace(builder.attention(name, normed=True), qkv=qkv, gated=True)

    def delta(name: str) -> DeltaNetSpec:
        block = f"{name}.linear_attn"
        return DeltaNetSpec(
            name=block,
            inputs=builder.projection(
                block,
                hidden,
                in_proj_qkv=(k, k, v),
                in_proj_z=v,
                in_proj_b=per_head,
                in_proj_a=per_head,
            ),
            out=builder.projection(block, v, out_proj=hidden),
            norm=replace(builder.norm(f"{block}.norm", width=v.unit_width), offset=0.0),
            key_heads=k,
            value_heads=v,
            taps=config.linear_conv_kernel_dim,
        )

    layers = []
    for name, kind in zip(builder.names, config.layer_types, strict=True):
        require("layer type", kind, "full_attention", "linear_attention")
        layers.append(
            builder.layer(name, attention(name) if kind == "full_attention" else delta(name))
        )
    return replace(builder.model(layers), multimodal=True)
