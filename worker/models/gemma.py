"""The Gemma families, whose blocks have a norm on both sides."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lora.layout import Axis
from worker.models.blocks import (
    AttentionSpec,
    BlockSpec,
    CacheSpec,
    ExpertsSpec,
    LayerInputSpec,
    LayerSpec,
    Parameter,
    PerLayerInputsSpec,
)
from worker.models.spec import ModelSpec
from worker.models.spec_builder import ATTENTION, SpecBuilder, require

PLACEHOLDERS = "image_token_id", "video_token_id", "audio_token_id"


def gemma2(config: Any) -> ModelSpec:
    require("use_bidirectional_attention", bool(config.use_bidirectional_attention), False)
    builder, scale = _builder(config, norm_offset=1.0), config.query_pre_attn_scalar**-0.5

    def layer(name: str, window: int | None) -> LayerSpec:
        attention = builder.attention(name, window)
        attention = replace(attention, scale=scale, soft_cap=config.attn_logit_softcapping)
        return LayerSpec(_blocks(builder, name, attention))

    return _model(builder, map(layer, builder.names, builder.windows))


def gemma3(config: Any) -> ModelSpec:
    require("attn_logit_softcapping", config.attn_logit_softcapping, None)
    require("use_bidirectional_attention", bool(config.use_bidirectional_attention), False)
    builder, scale = _builder(config, norm_offset=1.0), config.query_pre_attn_scalar**-0.5

    def layer(name: str, window: int | None, kind: str) -> LayerSpec:
        attention = builder.attention(name, window, normed=True, rope=builder.rope(kind))
        return LayerSpec(_blocks(builder, name, replace(attention, scale=scale)))

    return _model(builder, map(layer, builder.names, builder.windows, config.layer_types))


def gemma3_multimodal(config: Any) -> ModelSpec:
    """In transformers, only Gemma 3's text-only class caps the logits."""
    return replace(gemma3(config.text_config), logit_cap=None)


def gemma4(config: Any) -> ModelSpec:
    require("use_bidirectional_attention", config.use_bidirectional_attention, None, "vision")
    # Full layers have their own head width and KV heads, so each layer has its own builder.
    builders = [_builder(config.per_layer_config[i]) for i in range(config.num_hidden_layers)]
    first_shared = config.num_hidden_layers - config.num_kv_shared_layers
    if set(config.layer_types[:first_shared]) != set(config.layer_types):
        raise ValueError("the model's num_kv_shared_layers leaves a layer type with no KV to share")
    layers, unused, caches = [], list[str](), dict[str, CacheSpec]()
    for index, (builder, kind) in enumerate(zip(builders, config.layer_types, strict=True)):
        attention = _gemma4_attention(
            builder, index, caches[kind] if index >= first_shared else None
        )
        caches[kind] = attention.cache
        if index >= first_shared:
            unused += (f"{attention.name}.{name}." for name in ("k_proj", "v_proj", "k_norm"))
        is_wide = config.use_double_wide_mlp and index >= first_shared
        layers.append(_gemma4_layer(builder, index, attention, is_wide))
    spec = replace(_model(builders[0], layers), unused=tuple(unused))
    return replace(spec, per_layer_inputs=_per_layer_inputs(builders[0]))


def gemma4_multimodal(config: Any) -> ModelSpec:
    """With no image or sound for it, a placeholder token is embedded as padding."""
    pad, tokens = config.text_config.pad_token_id, (getattr(config, name) for name in PLACEHOLDERS)
    substitutes = tuple((token, pad) for token in tokens if None not in (token, pad))
    return replace(gemma4(config.text_config), substitutes=substitutes)


def _builder(config: Any, norm_offset: float = 0.0) -> SpecBuilder:
    biased = ATTENTION * config.attention_bias
    return SpecBuilder(config, biased, norm_offset, activation="hidden_activation")


def _blocks(
    builder: SpecBuilder, layer: str, attention: AttentionSpec, width: int | None = None
) -> tuple[BlockSpec, BlockSpec]:
    names = "input", "post_attention", "pre_feedforward", "post_feedforward"
    norms = [builder.norm(f"{layer}.{name}_layernorm") for name in names]
    mlp = builder.feed_forward(f"{layer}.mlp", width)
    return BlockSpec(norms[0], attention, norms[1]), BlockSpec(norms[2], mlp, norms[3])


def _model(builder: SpecBuilder, layers: Iterable[LayerSpec]) -> ModelSpec:
    return replace(
        builder.model(layers),
        overflows_float16=True,
        embedding_gain=builder.hidden.width**0.5,
        logit_cap=builder.config.final_logit_softcapping,
        multimodal=True,
    )


def _gemma4_attention(builder: SpecBuilder, index: int, shared: CacheSpec | None) -> AttentionSpec:
    kind, window = builder.config.layer_types[index], builder.windows[index]
    spec = builder.attention(builder.names[index], window, True, builder.rope(kind))
    if shared:
        qkv = replace(spec.qkv, modules=spec.qkv.modules[:1])
        q_norm = builder.norm(f"{spec.name}.q_norm", over=builder.head_dim)
        return replace(spec, scale=1.0, qkv=qkv, head_norm=q_norm, cache=shared)
    keys_as_values = builder.config.attention_k_eq_v and kind == "full_attention"
    qkv = replace(spec.qkv, modules=spec.qkv.modules[: 2 if keys_as_values else 3])
    return replace(spec, scale=1.0, qkv=qkv, value_norm=True, keys_as_values=keys_as_values)


def _gemma4_layer(
    builder: SpecBuilder, index: int, attention: AttentionSpec, is_wide: bool
) -> LayerSpec:
    config, name, hidden = builder.config, builder.names[index], builder.hidden
    mixer, mlp = _blocks(builder, name, attention, config.intermediate_size * (1 + is_wide))
    if getattr(config, "enable_moe_block", False):
        after = [builder.norm(f"{name}.post_feedforward_layernorm_{number}") for number in (1, 2)]
        experts = BlockSpec(None, _gemma4_experts(builder, name), after[1])
        mlp = BlockSpec(None, (replace(mlp, output_norm=after[0]), experts), mlp.output_norm)
    blocks = [mixer, mlp]
    if width := getattr(config, "hidden_size_per_layer_input", 0):
        own = Axis("per-layer input features", width)
        gate = builder.projection(name, hidden, per_layer_input_gate=own)
        out = builder.projection(name, own, per_layer_projection=hidden)
        body = LayerInputSpec(index, gate, out, builder.activation)
        blocks.append(BlockSpec(None, body, builder.norm(f"{name}.post_per_layer_input_norm")))
    return LayerSpec(tuple(blocks), Parameter(f"{name}.layer_scalar", (Axis("scalars", 1),)))


def _gemma4_experts(builder: SpecBuilder, layer: str) -> ExpertsSpec:
    config = builder.config
    router = builder.router(f"{layer}.router.proj", config.num_experts, config.top_k_experts)
    router = replace(
        router,
        expert_gains=Parameter(
            f"{layer}.router.per_expert_scale", router.logits.modules[0].outputs
        ),
        input_scale=Parameter(f"{layer}.router.scale", (builder.hidden,)),
        is_linear=True,
    )
    experts = builder.experts(layer, config.num_experts, config.moe_intermediate_size)
    return ExpertsSpec(router, experts, norm=builder.norm(f"{layer}.pre_feedforward_layernorm_2"))


def _per_layer_inputs(builder: SpecBuilder) -> PerLayerInputsSpec | None:
    config = builder.config
    if not (width := getattr(config, "hidden_size_per_layer_input", 0)):
        return None
    require("vocab_size_per_layer_input", config.vocab_size_per_layer_input, config.vocab_size)
    inputs = Axis("per-layer inputs", config.num_hidden_layers, width)
    return PerLayerInputsSpec(
        "model.embed_tokens_per_layer",
        builder.projection("model", builder.hidden, per_layer_model_projection=inputs),
        builder.norm("model.per_layer_projection_norm", over=width),
    )
