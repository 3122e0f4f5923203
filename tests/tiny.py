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

from tests.adapter_configs import ADAPTERS, ADAPTERS_BY_FAMILY, TYPES
from tests.model_configs import GEOMETRY, MODELS, VISION, VOCABULARY

logging.disable_progress_bar()

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples" / "adapters"
TOLERANCE = 1e-3
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{{ mood }}\n{% endif %}"
)

# No two widths are equal, heads times head_dim is not the hidden size, there are fewer KV heads
# than four ranks, and nothing is a round number of vector lanes.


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
