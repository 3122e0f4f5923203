"""The registry of model families: for each `model_type`, a function from config to `ModelSpec`."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from worker.models import dense, quantization, qwen
from worker.models.files import CONFIG, INDEX, MODELOPT_CONFIG, SINGLE, read_json
from worker.models.spec import ModelSpec
from worker.models.spec_builder import require

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": dense.llama,
    "mistral": dense.mistral,
    "ministral": dense.ministral,  # transformers' name for a `mistral` with `layer_types`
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
    """Read the spec of the model in `folder`. Raises `ValueError` if the model is not supported."""
    # Check the type before transformers does, since it would offer to run an unknown model's code.
    require("model_type", read_json(folder / CONFIG).get("model_type"), *FAMILIES)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise many exception types
        raise ValueError(f"transformers rejects the model's config.json: {error}") from error
    spec = spec_of(config)
    if (side_file := folder / MODELOPT_CONFIG).is_file() and not spec.quantization:
        fields = read_json(side_file).get("quantization")
        fields = fields if isinstance(fields, dict) else {}
        stated = quantization.parse(fields | {"quant_method": "modelopt"})
        return replace(spec, quantization=stated)
    return spec


def spec_of(config: Any) -> ModelSpec:
    """The spec for a transformers config. Raises `ValueError` if the model is not supported."""
    require("model_type", config.model_type, *FAMILIES)
    text = config.get_text_config()
    for part in config, text:
        _check_common_fields(part)
    # In a multimodal model, the outer config says whether the head is tied.
    spec = replace(FAMILIES[config.model_type](text), tied=config.tie_word_embeddings)
    if text is not config:  # in transformers, only Gemma's text-only class caps the logits
        spec = replace(spec, logit_cap=None)
    # Early versions of compressed-tensors wrote `compression_config`.
    for part, name in product((config, text), ("quantization_config", "compression_config")):
        if not spec.quantization and (fields := getattr(part, name, None)):
            spec = replace(
                spec, quantization=quantization.parse(fields, config.transformers_version)
            )
    return replace(spec, dtype=str(config.dtype).removeprefix("torch.")) if config.dtype else spec


def _check_common_fields(config: Any) -> None:
    """Reject unsupported values of the fields that transformers applies to every family."""
    if getattr(config, "attention_chunk_size", None):
        raise ValueError("the model has an attention_chunk_size, which is not supported")
    if getattr(config, "is_heterogeneous", False):
        raise ValueError("the model has a per_layer_config, which is not supported")
    require("is_causal", getattr(config, "is_causal", True), True)
    weights = getattr(config, "transformers_weights", None) or SINGLE
    require("transformers_weights", weights, SINGLE, INDEX)
