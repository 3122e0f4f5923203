"""vLLM's and SGLang's names for Polyrank's settings, and their spellings of the values."""

import json
import shlex
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from cluster.config import MAX_LOGPROBS
from deploy.config.flag_rules import SWITCH, VALUE, VALUES, Alias

THINK_TAGS = "<think>", "</think>"


def parse_bool(value: Any) -> bool:
    """Parse a boolean as pydantic does. Raises `ValueError`."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError as error:
        raise ValueError("it takes true or false") from error


def json_object(value: Any) -> dict[str, Any]:
    """A mapping, which may be given as JSON text. Raises `ValueError`."""
    try:
        fields = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{value} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{value} is not a JSON object")
    return fields


def _opposite(value: Any) -> bool:
    return not parse_bool(value)


def _if_on(result: Any) -> Callable[[Any], Any]:
    return lambda value: result if parse_bool(value) else None


def _runner(task: Any) -> str | None:
    if task in ("embed", "embedding", "classify", "reward"):
        return "pooling"
    if task not in ("auto", "none", "generate"):
        raise ValueError(
            "it takes generate, embed, classify or reward; cross-encoder scoring and transcription "
            "are not served"
        )
    return "generate" if task == "generate" else None


def _reasoning_parser(config: Any) -> Any:
    """The parser that a JSON flag names. Its other fields must leave answers as they are."""
    fields = json_object(config)
    for name, value in fields.items():
        is_needless = name in ("backend", "disable_any_whitespace", "disable_fallback")
        if value and not (is_needless or name == "reasoning_parser" or value in THINK_TAGS):
            raise ValueError(f"{name} would change answers, and has no counterpart here")
    return fields.get("reasoning_parser") or None


def _no_image_options(config: Any) -> None:
    """The options for video and audio have no effect, as neither is served."""
    if json_object(config).get("image"):
        raise ValueError("images are read as transformers reads them")


def _one_folder(paths: Any) -> Any:
    first, *others = [paths] if isinstance(paths, str) else paths or [None]
    if others:
        raise ValueError("give one folder that holds them all")
    return first


def _named_by_path(entries: Any) -> Any:
    """SGLang uses a path with no NAME= as the adapter's name too."""
    entries = adapter_entries(entries)
    if not isinstance(entries, list):
        return entries
    return [f"{e}={e}" if isinstance(e, str) and "=" not in e else e for e in entries]


def adapter_entries(value: Any) -> Any:
    """A list of adapters, of which those in JSON are parsed. Other forms pass through."""
    if isinstance(value, str):
        value = [value] if value.lstrip().startswith("{") else shlex.split(value)
    if not isinstance(value, list):
        return value
    return [json_object(e) if str(e).lstrip().startswith("{") else e for e in value]


# Each key lists one or more flags, separated by spaces.
HONOURED = {
    "model-path": Alias("model"),
    "lora-paths": Alias("lora_modules", VALUES, _named_by_path),
    "quant": Alias("quantization"),  # a prefix that was unique in older releases
    "tp tp-size": Alias("tensor_parallel_size"),
    "dp dp-size data-parallel-size": Alias("replicas"),
    "api-server-count": Alias("ingresses"),
    "context-length": Alias("max_model_len"),
    "max-running-requests": Alias("max_num_seqs"),
    "max-num-queued-reqs": Alias("max_queued_requests"),
    "chunked-prefill-size": Alias("max_num_batched_tokens"),
    "mem-fraction-static device-memory-utilization": Alias("gpu_memory_utilization"),
    "kv-cache-memory-bytes": Alias("cache_memory"),
    "watchdog-timeout": Alias("step_timeout"),
    "admin-api-key": Alias("admin_key"),
    "scheduling-policy": Alias("allow_priority"),
    "fully-sharded-lora": Alias("fully_sharded_loras", SWITCH),
    "disable-cuda-graph": Alias("enforce_eager", SWITCH),
    "enable-log-requests": Alias("log_requests", SWITCH),
    "disable-log-requests": Alias("log_requests", SWITCH, _opposite),
    "enable-prefix-caching": Alias("prefix_caching", SWITCH),
    "disable-radix-cache": Alias("prefix_caching", SWITCH, _opposite),
    "json-model-override-args": Alias("hf_overrides"),
    "rope-scaling": Alias("hf_overrides", VALUE, lambda v: {"rope_scaling": json_object(v)}),
    "rope-theta": Alias("hf_overrides", VALUE, lambda v: {"rope_theta": float(v)}),
    "preferred-sampling-params": Alias("override_generation_config"),
    "sampling-defaults": Alias("generation_config"),
    "structured-outputs-config reasoning-config": Alias(
        "reasoning_parser", VALUE, _reasoning_parser
    ),
    "convert task": Alias("runner", VALUE, _runner),
    "is-embedding": Alias("runner", SWITCH, _if_on("pooling")),
    "override-pooler-config": Alias("pooler_config"),
    "disable-normalize-embedding": Alias("pooler_config", SWITCH, _if_on({"normalize": False})),
    "disable-multimodal language-only": Alias("language_model_only", SWITCH),
    "limit-mm-data-per-request": Alias("limit_mm_per_prompt"),
    "mm-process-config": Alias("mm_processor_kwargs", VALUE, lambda v: json_object(v).get("image")),
    "media-io-kwargs": Alias("mm_processor_kwargs", VALUE, _no_image_options),
    "allowed-local-media-paths": Alias("allowed_local_media_path", VALUES, _one_folder),
}

# The flags that are written with one dash, as in `-tp 2`.
SHORT_FLAGS = {
    "ac": "attention_config", "asc": "api_server_count", "cc": "compilation_config",
    "dc": "diffusion_config", "dcp": "decode_context_parallel_size", "dp": "data_parallel_size",
    "dpa": "data_parallel_address", "dpb": "data_parallel_backend",
    "dpe": "data_parallel_external_lb", "dph": "data_parallel_hybrid_lb",
    "dpl": "data_parallel_size_local", "dpm": "data_parallel_multi_port_external_lb",
    "dpn": "data_parallel_rank", "dpp": "data_parallel_rpc_port",
    "dpr": "data_parallel_start_rank", "ep": "enable_expert_parallel", "n": "nnodes",
    "O": "optimization_level", "pcp": "prefill_context_parallel_size",
    "pp": "pipeline_parallel_size", "q": "quantization", "r": "node_rank",
    "sc": "speculative_config", "tp": "tensor_parallel_size",
}  # fmt: skip

# Setting -> Polyrank's value -> their spellings of it, separated by spaces.
SPELLINGS: dict[str, dict[Any, str]] = {
    "dtype": {"float16": "half", "float32": "float"},
    "quantization": {
        None: "none None moe_wna16",  # the last only picks kernels for a GPTQ or AWQ checkpoint
        "awq": "awq_marlin",
        "compressed-tensors": "compressed_tensors",
        "gptq": "gptq_marlin",
        "modelopt": "modelopt_fp4 modelopt_fp8",
    },
    "kv_cache_dtype": {"auto": "bf16 bfloat16 float16", "fp8": "fp8_e4m3"},
    "allow_priority": {"true": "priority", "false": "fcfs"},
    "generation_config": {"auto": "model", "vllm": "openai"},
    "max_logprobs": {MAX_LOGPROBS: "-1"},
    "tool_call_parser": {
        "deepseek_v3": "deepseekv3",
        "deepseek_v31": "deepseekv31",
        "glm45": "glm glm47",
        "hermes": "qwen qwen25 qwen3_json granite4",
        "llama3_json": "llama3 llama4_json",
        "openai": "gpt-oss",
        "qwen3_xml": "qwen3_coder",
    },
    "reasoning_parser": {
        "openai_gptoss": "gpt-oss",
        "think": "qwen3 qwen3-thinking deepseek_r1 deepseek-r1 deepseek_v3 deepseek-v3 glm45 glm47 "
        "nano_v3 nemotron_3 nemotron_v3 olmo3",
    },
}
