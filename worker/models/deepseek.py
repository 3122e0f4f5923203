"""DeepSeek-V3, and the GLM families that have its experts or its latent attention."""

import math
from dataclasses import replace
from typing import Any

from lora.layout import Axis
from worker.kernels import LATENT_ALIGN
from worker.models.blocks import CacheSpec, ExpertsSpec, LatentAttentionSpec, LayerSpec, NormSpec
from worker.models.spec import ModelSpec
from worker.models.spec_builder import QKV, SpecBuilder, require

LATENT_EPS = 1e-6  # of the norms on the two latents, whatever `rms_norm_eps` is


def glm4_moe(config: Any) -> ModelSpec:
    builder = SpecBuilder(config, QKV * config.attention_bias, partial_rope=True)

    def layer(index: int, name: str) -> LayerSpec:
        experts = _experts(builder, name) if index >= config.first_k_dense_replace else None
        return builder.layer(name, builder.attention(name, normed=config.use_qk_norm), experts)

    return builder.model(layer(*entry) for entry in enumerate(builder.names))


def deepseek_v3(config: Any) -> ModelSpec:
    layers = range(config.num_hidden_layers)
    return _with_latent_attention(config, [i >= config.first_k_dense_replace for i in layers])


def glm4_moe_lite(config: Any) -> ModelSpec:
    return _with_latent_attention(config, [kind == "sparse" for kind in config.mlp_layer_types])


def _with_latent_attention(config: Any, sparse: list[bool]) -> ModelSpec:
    require("num_key_value_heads", config.num_key_value_heads, config.num_attention_heads)
    builder = SpecBuilder(
        config, ("q_a_proj", "kv_a_proj_with_mqa", "o_proj") * config.attention_bias
    )

    def layer(name: str, is_sparse: bool) -> LayerSpec:
        experts = _experts(builder, name) if is_sparse else None
        return builder.layer(name, _latent_attention(builder, f"{name}.self_attn"), experts)

    return builder.model(map(layer, builder.names, sparse))


def _experts(builder: SpecBuilder, layer: str) -> ExpertsSpec:
    config, mlp, width = builder.config, f"{layer}.mlp", builder.config.moe_intermediate_size
    if not config.n_shared_experts:
        raise ValueError("the model's n_shared_experts is 0, which is not supported")
    return ExpertsSpec(
        builder.sigmoid_router(f"{mlp}.gate"),
        builder.experts(mlp, config.n_routed_experts, width),
        builder.feed_forward(f"{mlp}.shared_experts", width * config.n_shared_experts),
    )


def _latent_attention(builder: SpecBuilder, block: str) -> LatentAttentionSpec:
    def heads(width: int) -> Axis:
        return replace(builder.q, unit_width=width)

    def norm(name: str, latent: Axis) -> NormSpec:
        return replace(builder.norm(f"{block}.{name}", over=latent), eps=LATENT_EPS)

    config, hidden = builder.config, builder.hidden
    plain, value = config.qk_nope_head_dim, config.v_head_dim
    rotary = Axis("rotary features", config.qk_rope_head_dim)
    kv, q = Axis("latent features", config.kv_lora_rank), heads(plain + rotary.width)
    if config.q_lora_rank is None:
        down = builder.projection(block, hidden, q_proj=q, kv_a_proj_with_mqa=(kv, rotary))
        q_norm = q_up = None
    else:
        latent = Axis("latent query features", config.q_lora_rank)
        down = builder.projection(block, hidden, q_a_proj=latent, kv_a_proj_with_mqa=(kv, rotary))
        q_norm, q_up = norm("q_a_layernorm", latent), builder.projection(block, latent, q_b_proj=q)
    cached = kv.width + rotary.width
    return LatentAttentionSpec(
        down=down,
        q_norm=q_norm,
        q_up=q_up,
        kv_norm=norm("kv_a_layernorm", kv),
        kv_up=replace(builder.projection(block, kv, kv_b_proj=heads(plain + value)), absorbed=True),
        out=builder.projection(block, heads(value), o_proj=hidden),
        cache=CacheSpec(block, Axis("latents", 1, cached + -cached % LATENT_ALIGN), latent=True),
        rope=builder.rope(),
        scale=q.unit_width**-0.5 * _yarn_gain(config.rope_parameters) ** 2,
        interleaved=bool(config.rope_interleave),
    )


def _yarn_gain(rope: dict[str, Any]) -> float:
    """The gain of whole queries and keys. `RopeSpec.amplitude` reaches only their rotary part."""
    if rope["rope_type"] == "default" or not (strength := rope.get("mscale_all_dim")):
        return 1.0
    return 1 + 0.1 * float(strength) * math.log(max(rope["factor"], 1))
