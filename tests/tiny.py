"""Tiny random models and adapters, and the right answers for them, all by transformers + PEFT."""

import random
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

logging.disable_progress_bar()

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples" / "adapters"
TOLERANCE = 1e-3
VOCABULARY = 301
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
}
FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]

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
            save_adapter(folder, self.model(model), seed, **ADAPTERS[name])
        return folder


def save_model(folder, kind, **fields):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **GEOMETRY | fields))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # ones and zeros would hide a misplaced norm or bias
            parameter.data.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)
    model.save_pretrained(folder, max_shard_size="60KB")
    byte_tokenizer().save_pretrained(folder)


def byte_tokenizer():
    letters = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_adapter(folder, model, seed=0, dtype=torch.float32, **fields):
    torch.manual_seed(seed)
    config = LoraConfig(task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | fields)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.15)
    adapted.to(dtype).save_pretrained(folder)
    return folder


def reference_model(model, adapter=None):
    """A fresh one every time, since PEFT changes the base model that it is given."""
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()


@torch.no_grad()
def reference_logprobs(model, adapter, tokens):
    """Row `i` is the distribution of token `i + 1`."""
    return reference_model(model, adapter)(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(2, VOCABULARY), k=length)
