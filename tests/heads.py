"""Adapters for classification and embeddings, and their right outputs by transformers + PEFT."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

CLASSES = {
    "SEQ_CLS": AutoModelForSequenceClassification,
    "TOKEN_CLS": AutoModelForTokenClassification,
    "FEATURE_EXTRACTION": AutoModel,
}


def base_for(model, task, vocabulary=None, **config):
    base = CLASSES[task].from_pretrained(model, dtype=torch.float32, **config)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    return base.eval()


def save_head(folder, model, task, labels=3, vocabulary=None, **fields):
    torch.manual_seed(labels)
    base = base_for(model, task, vocabulary, num_labels=labels)
    fields = {"target_modules": ["q_proj", "o_proj", "down_proj"], "task_type": task} | fields
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(base, LoraConfig(**fields))
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter.data += torch.randn_like(parameter) * 0.15
        adapted.save_pretrained(folder)
    return folder


@torch.no_grad()
def outputs(model, adapter, task, tokens, labels=3, **config):
    """A classifier's logits, or else the hidden state at each token."""
    reference = base_for(model, task, num_labels=labels, **config)
    reference = PeftModel.from_pretrained(reference, adapter).eval() if adapter else reference
    return reference(input_ids=torch.tensor([tokens]), use_cache=False)[0][0]
