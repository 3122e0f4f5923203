"""Tiny random models and adapters, and the right answers for them, all by transformers + PEFT."""

import json
import random
import re
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora.variants import calculate_alora_offsets
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)
from transformers.utils import logging

logging.disable_progress_bar()

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples" / "adapters"
TOLERANCE = 1e-3
VOCABULARY = 301
INVOCATION = [7, 8]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{{ mood }}\n{% endif %}"
)

# No two widths are equal, heads times head_dim is not the hidden size, there are fewer KV heads
# than four ranks, and nothing is a round number of vector lanes.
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


class Zoo:
    """Builds each model and adapter on first use."""

    def __init__(self, root):
        self.root = root

    def model(self, name):
        folder = self.root / name
        if not folder.exists():
            kind, fields = MODELS[name]
            save_model(folder, kind, **fields)
        return folder

    def adapter(self, model, name, seed=0):
        """`None` stands for the base model."""
        if name is None:
            return None
        folder = self.root / f"{model}-{name}-{seed}"
        if not folder.exists():
            known = ADAPTERS | TYPES | ADAPTERS_BY_FAMILY.get(model.removesuffix("-vision"), {})
            save_adapter(folder, self.model(model), seed, **known[name])
        return folder


def save_model(folder, kind, max_shard_size="60KB", outer=None, **fields):
    torch.manual_seed(0)
    config = (
        AutoConfig.for_model(kind, **GEOMETRY | fields)
        if not (outer or kind in VISION)
        else AutoConfig.for_model(
            kind,
            text_config=GEOMETRY | fields,
            **(outer or VISION[kind]),
            tie_word_embeddings=fields.get("tie_word_embeddings", False),
        )
    )
    model = _model_class(config).from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # a slow decay, so that old state still matters
            tensor.normal_(-3, 1)
        elif name.endswith("bias"):  # ones and zeros would hide a misplaced norm or bias
            tensor.normal_(0, 0.2)
        elif name.endswith(("put_min", "put_max")):  # the clamps in Gemma 4's tower
            tensor.fill_(2 if name.endswith("max") else -2)
        elif name.endswith("mm_input_projection_weight"):  # which begins as zeros
            tensor.normal_(0, 0.5)
        elif tensor.dim() == 1:
            tensor.normal_(1, 0.2)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save_pretrained(folder)


def byte_tokenizer():
    letters = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_adapter(folder, model, seed=0, dtype=torch.float32, vocabulary=None, also=(), **fields):
    """As a trainer would leave it: whatever PEFT trains has moved."""
    torch.manual_seed(seed)
    base, fields = reference_model(model), {"target_modules": "all-linear"} | fields
    if fields["target_modules"] == "linear":  # without experts, which take no DoRA or bias
        fields["target_modules"] = [*linear_modules(base), *also]
    if "alora_invocation_tokens" in fields:  # PEFT fails on these, whose input has another shape
        flattened = r"shared_expert(_gate|\.\w+)|router\.proj|latent_proj|kv_b_proj"
        fields.setdefault("exclude_modules", f".*({flattened})")
    if base.config.model_type == "gemma4":  # PEFT cannot wrap the tower's clamped layers
        fields["exclude_modules"] = r".*vision_tower.*_proj"
    if base.config.model_type == "nemotron_h":
        fields = for_nemotron(fields, base)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **fields))
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter.data += torch.randn_like(parameter) * 0.15
        adapted.to(dtype).save_pretrained(folder)
    return folder


def for_nemotron(fields, base):
    """Its embedding has another name, and PEFT refuses its `out_proj`."""
    if fields["target_modules"] == "all-linear":
        stacks = ["experts.up_proj", "experts.down_proj", "gate.weight"]
        return fields | {"target_modules": linear_modules(base), "target_parameters": stacks}
    return json.loads(json.dumps(fields).replace("embed_tokens", "embeddings"))


def linear_modules(base):
    """The names of the linear layers, but for those that PEFT refuses or takes for experts."""
    kind = base.config.model_type
    skipped = {"out_proj"} if kind == "nemotron_h" else set()
    if kind in ("qwen3_moe", "qwen3_next", "glm4_moe", "glm4_moe_lite", "deepseek_v3"):
        skipped = {"gate_proj", "up_proj", "down_proj"}
    modules = base.get_decoder().named_modules()
    names = {name.rpartition(".")[2] for name, own in modules if type(own) is torch.nn.Linear}
    return sorted(names - skipped)


def reference_model(model, adapter=None):
    """A fresh one every time, since PEFT changes the base model that it is given."""
    base = _model_class(AutoConfig.from_pretrained(model)).from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager", attn_implementation="eager"
    )
    if adapter is None:
        return base.eval()
    for key, tensor in load_file(Path(adapter, "adapter_model.safetensors")).items():
        is_table = re.search(r"embed_tokens\.|embeddings\.", key) and key.endswith("weight")
        if is_table and len(tensor) != len(base.get_input_embeddings().weight):
            base.resize_token_embeddings(len(tensor), mean_resizing=False)  # PEFT leaves this to us
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(base, adapter).eval()


@torch.no_grad()
def reference_logprobs(model, adapter, tokens, prompt_length=None):
    """Row `i` is the distribution of token `i + 1`."""
    reference, options = reference_model(model, adapter), {}
    if adapter and reference.peft_config["default"].alora_invocation_tokens:
        # As in `generate`, only the prompt is searched. Offsets count from the end.
        prompt = torch.tensor([tokens[:prompt_length]])
        (offset,) = calculate_alora_offsets(reference.peft_config, "default", prompt)
        options["alora_offsets"] = [offset and offset + len(tokens) - prompt.shape[1]]
    return reference(torch.tensor([tokens]), **options).logits[0, :-1].log_softmax(-1)


def _model_class(config):
    return (
        AutoModelForImageTextToText if "text_config" in config.sub_configs else AutoModelForCausalLM
    )


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(2, VOCABULARY), k=length)
