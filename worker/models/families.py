"""The registry of model families: for each `model_type`, a function from config to `ModelSpec`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig

from lora.checkpoint.folder import MODULES
from worker.models import (
    deepseek,
    gemma,
    gpt_oss,
    granite,
    llama,
    mamba,
    quantization,
    qwen,
    vision,
)
from worker.models.files import CONFIG, INDEX, MODELOPT_CONFIG, SINGLE, read_json
from worker.models.overrides import overridden
from worker.models.spec import ModelSpec
from worker.models.spec_builder import require


def _multimodal(config: Any) -> ModelSpec:
    """The language model of a class that also has towers."""
    require("text_config's model_type", config.text_config.model_type, *FAMILIES)
    return replace(FAMILIES[config.text_config.model_type](config.text_config), multimodal=True)


FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3_multimodal,
    "gemma3_text": gemma.gemma3,
    "gemma4": gemma.gemma4_multimodal,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified": gemma.gemma4_multimodal,
    "gemma4_unified_text": gemma.gemma4,
    "glm4_moe": deepseek.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite_hybrid,
    "llama": llama.llama,
    "ministral": llama.ministral,  # transformers' name for a `mistral` with `layer_types`
    "ministral3": llama.ministral3,
    "mistral": llama.mistral,
    "mistral3": _multimodal,
    "mixtral": llama.mixtral,
    "nemotron_h": mamba.nemotron_h,
    "olmo3": llama.olmo3,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl": _multimodal,
    "qwen2_5_vl_text": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5": _multimodal,
    "qwen3_5_moe": _multimodal,
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen.qwen3_next,
    "qwen3_vl": _multimodal,
    "qwen3_vl_moe": _multimodal,
    "qwen3_vl_moe_text": qwen.qwen3_vl_moe,
    "qwen3_vl_text": qwen.qwen3_vl,
    "smollm3": llama.smollm3,
}
PER_LAYER_CONFIGS = {gemma.gemma4}  # the families whose layers obey `per_layer_config`


def read_spec(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelSpec:
    """Read the spec of the model in `folder`. Raises `ValueError` if the model is not supported."""
    # Check the type before transformers does, since it would offer to run an unknown model's code.
    stated = overridden(read_json(folder / CONFIG), overrides or {})
    require("model_type", stated.get("model_type"), *FAMILIES)
    try:
        with TemporaryDirectory(prefix="polyrank-") as edited:
            Path(edited, CONFIG).write_text(json.dumps(stated))
            config = AutoConfig.from_pretrained(edited, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise many exception types
        raise ValueError(f"transformers rejects the model's config.json: {error}") from error
    spec = _with_task(spec_of(config), config, (folder / MODULES).is_file())
    # A multimodal class may default to tied tables, as Mistral 3's does, but transformers unties
    # them once it finds that the checkpoint has a head of its own.
    in_text = getattr(config.get_text_config(), "tie_word_embeddings", True)
    if spec.tied and not stated.get("tie_word_embeddings", in_text):
        spec = replace(spec, tied=False, tied_by_default=True)
    if (side_file := folder / MODELOPT_CONFIG).is_file() and not spec.quantization:
        fields = read_json(side_file).get("quantization")
        fields = fields if isinstance(fields, dict) else {}
        return replace(spec, quantization=quantization.parse(fields | {"quant_method": "modelopt"}))
    return spec


def spec_of(config: Any) -> ModelSpec:
    """The spec for a transformers config. Raises `ValueError` if the model is not supported."""
    require("model_type", config.model_type, *FAMILIES)
    text = config.get_text_config()
    for part in config, text:
        _check_common_fields(part)
    # In a multimodal model, the outer config says whether the head is tied.
    spec = replace(FAMILIES[config.model_type](config), tied=config.tie_word_embeddings)
    if tower := vision.TOWERS.get(config.model_type):
        spec = replace(spec, vision=tower(config))
    # Early versions of compressed-tensors wrote `compression_config`.
    for part, name in product((config, text), ("quantization_config", "compression_config")):
        if not spec.quantization and (fields := getattr(part, name, None)):
            spec = replace(
                spec, quantization=quantization.parse(fields, config.transformers_version)
            )
    return replace(spec, dtype=str(config.dtype).removeprefix("torch.")) if config.dtype else spec


def _with_task(spec: ModelSpec, config: Any, has_pooler: bool) -> ModelSpec:
    """As in vLLM, the class that saved the model, or sentence-transformers' files, decide."""
    spec = replace(spec, pad_token_id=getattr(config.get_text_config(), "pad_token_id", None))
    architecture = "".join((config.architectures or [])[:1])
    if architecture.endswith("ForSequenceClassification"):
        return replace(spec, task="classify", labels=config.num_labels)
    if architecture.endswith("ForTokenClassification"):
        has_bias = getattr(config, "token_classification_bias", True)
        return replace(spec, task="token_classify", labels=config.num_labels, score_bias=has_bias)
    is_bare = architecture.endswith("Model") and not architecture.endswith("RewardModel")
    return replace(spec, task="embed") if is_bare or has_pooler else spec


def _check_common_fields(config: Any) -> None:
    """Reject unsupported values of the fields that transformers applies to every family."""
    if getattr(config, "attention_chunk_size", None):
        raise ValueError("the model has an attention_chunk_size, which is not supported")
    is_obeyed = FAMILIES.get(config.model_type) in PER_LAYER_CONFIGS
    if getattr(config, "is_heterogeneous", False) and not is_obeyed:
        raise ValueError("the model has a per_layer_config, which is not supported")
    require("is_causal", getattr(config, "is_causal", True), True)
    weights = getattr(config, "transformers_weights", None) or SINGLE
    require("transformers_weights", weights, SINGLE, INDEX)
