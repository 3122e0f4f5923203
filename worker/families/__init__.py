"""Model families. Each is one function from its `config.json` to a spec."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from worker.families import dense, qwen
from worker.families.parts import require
from worker.spec import ModelSpec

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": dense.llama,
    "mistral": dense.mistral,
    "qwen2": dense.qwen2,
    "qwen3": dense.qwen3,
    "phi3": dense.phi3,
    "gemma3": dense.gemma3,
    "gemma3_text": dense.gemma3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_text": qwen.qwen3_5,
}


def read_spec(folder: Path) -> ModelSpec:
    """The spec of the model in a folder, or a `ValueError` that says why it is not supported."""
    # Asked before transformers is, which would offer to run an unknown model's own code.
    require(
        "model_type", json.loads((folder / "config.json").read_bytes()).get("model_type"), *FAMILIES
    )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise many kinds
        raise ValueError(f"transformers rejects the model's config.json: {error}") from error
    return spec_of(config)


def spec_of(config: Any) -> ModelSpec:
    require("model_type", config.model_type, *FAMILIES)
    text = config.get_text_config()
    if any(getattr(part, "quantization_config", None) for part in (config, text)):
        raise ValueError("the model has a quantization_config, and quantization is not supported")
    # In a model that also takes images, the outer config says whether the head is tied.
    spec = replace(FAMILIES[config.model_type](text), tied=config.tie_word_embeddings)
    if text is not config:  # only Gemma's text class applies the cap
        spec = replace(spec, logit_cap=None)
    return replace(spec, dtype=str(config.dtype).removeprefix("torch.")) if config.dtype else spec
