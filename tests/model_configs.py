"""The configs of the tiny models: each family, with unequal widths."""

from tests.adapter_configs import INVOCATION

VOCABULARY = 301
GEOMETRY = {
    "hidden_size": 40, "intermediate_size": 100, "num_attention_heads": 8, "head_dim": 8,
    "num_key_value_heads": 2, "num_hidden_layers": 2, "vocab_size": VOCABULARY,
    "max_position_embeddings": 512, "initializer_range": 0.15, "bos_token_id": 0,
    "eos_token_id": 1, "pad_token_id": None,
}  # fmt: skip


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0} | fields}


ORIGINAL = {"original_max_position_embeddings": 128}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 21,
    "query_pre_attn_scalar": 5, "rope_scaling": {"rope_type": "linear", "factor": 2.0},
}  # fmt: skip
QWEN35 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3, "head_dim": 16, "linear_num_key_heads": 2, "linear_key_head_dim": 10,
    "linear_num_value_heads": 8, "linear_value_head_dim": 6,
}  # fmt: skip
TOWER = {
    "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2,
}  # fmt: skip
QWEN_TOWER = {
    "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 40,
}  # fmt: skip
# By multimodal class: the fields of its config beside `text_config`.
VISION = {
    "qwen3_5": {"vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"vision_config": QWEN_TOWER},
    "gemma3": {"vision_config": TOWER},
    "gemma4": {
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8},
        "image_token_id": INVOCATION[1],  # so that prompts have it, with no image
    },
    "gemma4_unified": {},
    "mistral3": {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8}},
}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 21}
SPARSE = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN_EXPERTS = SPARSE | {"num_experts": 5, "shared_expert_intermediate_size": 28}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 12}
SIGMOID = SPARSE | {
    "n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7, "n_shared_experts": 2,
}  # fmt: skip
MLA = {
    "num_key_value_heads": 8, "q_lora_rank": 28, "kv_lora_rank": 20, "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 10, "v_head_dim": 14, "head_dim": 6, "rms_norm_eps": 0.1,
}  # fmt: skip
GEMMA4 = {
    "sliding_window": 21, "global_head_dim": 16, "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0, "layer_types": WINDOWS["layer_types"],
}  # fmt: skip
GEMMA4_E = GEMMA4 | {
    "num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
    "layer_types": ["sliding_attention", *WINDOWS["layer_types"] * 2],
    "hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCABULARY,
}  # fmt: skip
GEMMA4_DENSE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GRANITE = {
    "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2,
    "logits_scaling": 1.5, "attention_bias": True,
}  # fmt: skip
GRANITE4 = GRANITE | {
    "layer_types": QWEN35["layer_types"], "num_hidden_layers": 3, "shared_intermediate_size": 28,
    "mamba_n_heads": 8, "mamba_d_state": 7, "mamba_chunk_size": 16,
}  # fmt: skip
NEMOTRON = SIGMOID | {
    "hybrid_override_pattern": "ME*M-", "num_hidden_layers": 5, "mamba_num_heads": 8,
    "mamba_head_dim": 6, "ssm_state_size": 10, "n_groups": 4, "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 28, "rescale_prenorm_residual": False,
}  # fmt: skip
MINISTRAL3 = rope(
    "yarn", original_max_position_embeddings=16, factor=32.0, llama_4_scaling_beta=0.4
)
MODELS = {
    "llama": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": 19}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
        | {"tie_word_embeddings": True},
    ),
    "qwen3": ("qwen3", {"attention_bias": True}),
    "llama2": ("llama", {"num_key_value_heads": 8}),
    "llama-linear": ("llama", rope("linear") | {"attention_bias": True, "mlp_bias": True}),
    "llama-dynamic": ("llama", rope("dynamic")),
    "qwen2-yarn": ("qwen2", rope("yarn", **ORIGINAL)),
    "phi3": ("phi3", {"hidden_size": 64, "sliding_window": 30, "partial_rotary_factor": 0.75}),
    "phi3-longrope": (
        "phi3",
        {"hidden_size": 64}
        | ORIGINAL
        | rope("longrope", short_factor=[1.0, 1.5, 2.0, 3.0], long_factor=[4.0] * 4),
    ),
    "gemma3": ("gemma3_text", GEMMA | {"final_logit_softcapping": 4.0}),
    "gemma3-vision": (
        "gemma3",
        GEMMA | {"final_logit_softcapping": 4.0, "tie_word_embeddings": True},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
        | {"norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "qwen3.5": ("qwen3_5_text", QWEN35),
    "qwen3.5-vision": ("qwen3_5", QWEN35 | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN35 | QWEN_EXPERTS),
    "qwen3.5-moe-vision": ("qwen3_5_moe", QWEN35 | QWEN_EXPERTS),
    "qwen3-next": (
        "qwen3_next",
        QWEN35
        | QWEN_EXPERTS
        | {"linear_num_key_heads": 4, "norm_topk_prob": False, "mlp_only_layers": [2]},
    ),
    "gemma2": (
        "gemma2",
        WINDOWS
        | {"query_pre_attn_scalar": 3, "attn_logit_softcapping": 1.5}
        | {"final_logit_softcapping": 4.0},
    ),
    "gemma4-e": ("gemma4_text", GEMMA4_E),
    "gemma4-dense": ("gemma4_text", GEMMA4_DENSE | {"attention_bias": True}),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4_DENSE
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
        | {"moe_intermediate_size": 12},
    ),
    "gemma4-e-vision": ("gemma4", GEMMA4_E | {"pad_token_id": 3, "tie_word_embeddings": True}),
    "gemma4-unified": ("gemma4_unified", GEMMA4_DENSE | {"pad_token_id": 3}),
    "gpt-oss": (
        "gpt_oss",
        WINDOWS
        | LOCAL_EXPERTS
        | rope("yarn", truncate=False, **ORIGINAL)
        | {"intermediate_size": 40, "swiglu_limit": 1.2},  # `down_proj` is square, as published
    ),
    "ministral3": ("ministral3", MINISTRAL3),
    "ministral3-vision": ("mistral3", MINISTRAL3 | {"model_type": "ministral3"}),
    "mixtral": ("mixtral", LOCAL_EXPERTS | {"sliding_window": 19}),
    "smollm3": ("smollm3", WINDOWS | {"no_rope_layers": [0, 1], "use_sliding_window": True}),
    "olmo3": (
        "olmo3",
        WINDOWS | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL},
    ),
    "granite": ("granite", GRANITE | {"mlp_bias": True}),
    "granite-moe": ("granitemoe", GRANITE | LOCAL_EXPERTS),
    "granite4": ("granitemoehybrid", GRANITE4 | LOCAL_EXPERTS),
    "granite4-dense": (
        "granitemoehybrid",
        GRANITE4
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False},
    ),
    "glm4-moe": ("glm4_moe", SIGMOID | {"attention_bias": True, "use_qk_norm": True}),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        SIGMOID
        | MLA
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
        | {"n_group": 1, "topk_group": 1},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        SIGMOID
        | MLA
        | rope("yarn", mscale=0.7, mscale_all_dim=1.3, **ORIGINAL)
        | {"first_k_dense_replace": 1, "attention_bias": True},
    ),
    "nemotron-h": ("nemotron_h", NEMOTRON),
    "nemotron-h-latent": (
        "nemotron_h",
        NEMOTRON | {"moe_latent_size": 20, "mlp_bias": True, "use_bias": True},
    ),
}
# These get every adapter of `ADAPTERS`, and several group sizes.
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3", "qwen3-moe", "qwen3.5"]
MORE_FAMILIES = list(MODELS)[list(MODELS).index("qwen3.5-moe") :]
