"""The dimensions of published models, for checks that need no weights."""

from typing import Any

from transformers import AutoConfig

NAMES = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size",
)  # fmt: skip
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _sizes(*sizes: int, **others: Any) -> dict[str, Any]:
    return dict(zip(NAMES, sizes, strict=True)) | others


_GEMMA4 = {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
# By name: the family, and the fields that differ from transformers' defaults for it.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "DeepSeek-V3": ("deepseek_v3", {}),
    "Gemma-2-2B": ("gemma2", {}),
    "Gemma-3-4B": ("gemma3_text", _sizes(2560, 10240, 34, 8, 4, 256, 262208, sliding_window=1024)),
    "Gemma-3-27B": (
        "gemma3_text", _sizes(5376, 21504, 62, 32, 16, 128, 262208, sliding_window=1024),
    ),
    "Gemma-4-E2B": ("gemma4_text", _sizes(
        1536, 6144, 35, 8, 1, 256, 262144, layer_types=([SLIDING] * 4 + [FULL]) * 7,
        num_kv_shared_layers=20, use_double_wide_mlp=True,
    )),
    "Gemma-4-26B-A4B": ("gemma4_text", _sizes(
        2816, 2112, 30, 16, 8, 256, 262144, **_GEMMA4, num_global_key_value_heads=2,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    )),
    "Gemma-4-31B": ("gemma4_text", _sizes(
        5376, 21504, 60, 32, 16, 256, 262144, **_GEMMA4, num_global_key_value_heads=4,
    )),
    "GLM-4.5-Air": ("glm4_moe", {"head_dim": 128, "attention_bias": True}),
    "GLM-4.7-Flash": ("glm4_moe_lite", {}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "Granite-3.3-8B": ("granite", _sizes(4096, 12800, 40, 32, 8, 128, 49159)),
    "Granite-3.1-3B-A800M": ("granitemoe", _sizes(
        1536, 512, 32, 24, 8, 64, 49155, num_local_experts=40, num_experts_per_tok=8,
    )),
    "Granite-4.0-H-Tiny": ("granitemoehybrid", _sizes(
        1536, 512, 40, 12, 4, 128, 100352, layer_types=([LINEAR] * 5 + [FULL] + [LINEAR] * 4) * 4,
        num_local_experts=64, num_experts_per_tok=6, mamba_n_heads=48, mamba_d_state=128,
    )),
    "Ministral-3-8B": ("ministral3", {}),
    "Mixtral-8x7B": ("mixtral", {}),
    "Nemotron-3-Nano-30B-A3B": ("nemotron_h", _sizes(
        2688, 1856, 52, 32, 2, 128, 131072, mamba_num_heads=64, n_routed_experts=128,
        hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4, num_experts_per_tok=6,
        moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
    )),
    "OLMo-3-7B": ("olmo3", {"vocab_size": 100278}),
    "Qwen3-Next-80B-A3B": ("qwen3_next", {}),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", {}),
    "SmolLM3-3B": ("smollm3", {}),
}  # fmt: skip


def real_config(name: str, **changes: Any) -> Any:
    family, fields = MODELS[name]
    return AutoConfig.for_model(family, **fields | changes)
