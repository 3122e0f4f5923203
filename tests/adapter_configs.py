"""The `LoraConfig` fields of the tiny adapters."""

import torch

INVOCATION = [7, 8]

ADAPTERS = {
    "all-r3": {"r": 3, "lora_alpha": 6},
    "all-r24": {"r": 24, "lora_alpha": 4, "use_rslora": True, "dtype": torch.bfloat16},
    "v-r1": {"r": 1, "lora_alpha": 4, "target_modules": ["v_proj"]},
    "o": {"r": 8, "lora_alpha": 16, "target_modules": ["o_proj"]},
    "q": {"r": 4, "lora_alpha": 16, "target_modules": r".*\.q_proj"},
    "k-up": {"r": 9, "lora_alpha": 9, "target_modules": ["k_proj", "up_proj"], "dtype": torch.half},
    "last-layer": {
        "r": 5, "lora_alpha": 10, "target_modules": ["q_proj", "gate_proj", "down_proj"],
        "layers_to_transform": [1], "layers_pattern": "layers",
    },
    "patterns": {
        "r": 2, "lora_alpha": 3, "exclude_modules": ["layers.0.mlp.up_proj"],
        "rank_pattern": {r"layers\.1\..*_proj": 17, "q_proj": 7, "proj": 30},
        "alpha_pattern": {"^model.layers.0.self_attn.v_proj": -5, "v_proj": 11, "down_proj": 0.5},
    },
    "r512": {
        "r": 512, "lora_alpha": 1, "use_rslora": True, "target_modules": ["k_proj", "down_proj"],
    },
}  # fmt: skip


TABLES = ["embed_tokens", "lm_head"]
NORMS = ["input_layernorm", "q_norm", "norm"]
# Options beyond a plain pair. `vocabulary` resizes the model before it is adapted.
TYPES = {
    "dora": {"use_dora": True, "target_modules": "linear"},
    "lora-bias": {"lora_bias": True, "target_modules": "linear", "also": ["lm_head"]},
    "biases": {"bias": "all", "use_dora": True, "target_modules": ["o_proj"]},
    "tables": {"target_modules": TABLES, "r": 3},
    "tables-dora": {"target_modules": TABLES, "use_dora": True},
    "tied-tables": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved": {"target_modules": ["o_proj"], "modules_to_save": TABLES + NORMS},
    "saved-head": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]},
    "saved-embedding": {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]},
    "token-rows": {"target_modules": ["o_proj"], "trainable_token_indices": [9, 7, 250]},
    "own-token-rows": {
        "target_modules": ["o_proj"],
        "trainable_token_indices": {"embed_tokens": [7], "lm_head": [3, 8]},
    },
    "added-saved": {"target_modules": ["o_proj"], "modules_to_save": TABLES, "vocabulary": 310},
    "added-lora": {"target_modules": ["o_proj", *TABLES], "use_dora": True, "vocabulary": 304},
    "added-rows": {
        "target_modules": ["o_proj"], "trainable_token_indices": [302, 7], "vocabulary": 303,
    },
    "shrunk": {"target_modules": ["o_proj"], "vocabulary": 258},
    "activated": {
        "alora_invocation_tokens": INVOCATION, "target_modules": "linear", "also": ["lm_head"],
    },
}  # fmt: skip
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = {"target_modules": [], "target_parameters": [*STACKS, "mlp.gate.weight"], "r": 3}
ADAPTERS_BY_FAMILY = {
    "phi3": {"qkv-r1": {"r": 1, "target_modules": ["qkv_proj"]}, "fused-r1": {"r": 1}},
    "qwen3-moe": {
        "gate-up": {"target_modules": [], "target_parameters": ["experts.gate_up_proj"], "r": 3},
        "down": {"target_modules": [], "target_parameters": ["down_proj"], "use_rslora": True},
        "router": {"target_modules": ["gate"], "lora_alpha": 32},
    },
    "qwen3.5": {
        "+".join(names): {"target_modules": list(names), "lora_alpha": 32}
        for names in [
            ["in_proj_qkv"], ["in_proj_z"], ["in_proj_qkv", "in_proj_z"], ["in_proj_b"],
            ["in_proj_a", "out_proj"], ["q_proj"],
        ]
    },
    "qwen3.5-moe": {"experts": EXPERTS, "gate": {"target_modules": ["shared_expert_gate"]}},
    "qwen3-next": {"ba": {"target_modules": ["in_proj_ba"], "lora_alpha": 32}},
    "gemma4-e": {
        "inputs": {
            "target_modules": ["per_layer_model_projection", "k_proj"],
            "modules_to_save": ["per_layer_projection_norm", "k_norm"],
        },
    },
    "gemma4-moe": {"experts": EXPERTS | {"target_parameters": STACKS, "target_modules": ["proj"]}},
    "gpt-oss": {
        "experts": EXPERTS | {"target_parameters": [*STACKS, "router.weight"]},
        "down": EXPERTS | {"target_parameters": ["down_proj"]},
    },
    "olmo3": {"norms": {"target_modules": ["k_proj"], "modules_to_save": ["k_norm"]}},
    "granite-moe": {"experts": EXPERTS | {"target_parameters": [*STACKS, "router.weight"]}},
    "granite4": {"experts": EXPERTS | {"target_parameters": STACKS}},
    "deepseek-v3": {
        "kv-b": {"target_modules": ["kv_b_proj"], "r": 19, "lora_alpha": 38},
    },
}  # fmt: skip
