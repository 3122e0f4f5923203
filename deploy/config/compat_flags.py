"""Accepts vLLM's and SGLang's server flags, so that an existing command line can be reused.

Each flag is mapped to a Polyrank setting (`Alias`), ignored with a log line (`Ignored`), or refused
(`Unsupported`).
"""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from cluster.logs import logger

SWITCH, VALUE, VALUES = 0, 1, "*"  # a flag's arguments: none, one, or a list


@dataclass(frozen=True)
class Alias:
    """A flag that is an alias of `setting`. With `opposite`, its boolean value is negated."""

    setting: str
    takes: int | str = VALUE
    opposite: bool = False


@dataclass(frozen=True)
class Ignored:
    """A flag that Polyrank does not need. It is ignored, and `reason` is logged."""

    reason: str
    takes: int | str = VALUE


@dataclass(frozen=True)
class Unsupported:
    """A flag that is refused, because ignoring it would change results.

    It is accepted if its value is one of `harmless`.
    """

    reason: str
    takes: int | str = VALUE
    harmless: tuple[str, ...] = ()


ANY_ADAPTERS = "adapters of any rank and number share the arena, which --cache-memory sizes"
KERNELS = "the device decides the kernels"
LOWER_FIRST = "give --allow-priority; on /v1 routes lower then goes first, as in vLLM"
OWN_CONFIG = "the model's own config.json is used; edit a copy of it"

# Each key lists one or more flags, separated by spaces.
_TABLE: dict[str, Alias | Ignored | Unsupported] = {
    "model-path": Alias("model"),
    "lora-paths": Alias("lora_modules", VALUES),
    "q": Alias("quantization"),
    "tp tp-size": Alias("tensor_parallel_size"),
    "dp dp-size data-parallel-size": Alias("replicas"),
    "api-server-count": Alias("ingresses"),
    "context-length": Alias("max_model_len"),
    "max-running-requests": Alias("max_num_seqs"),
    "chunked-prefill-size": Alias("max_num_batched_tokens"),
    "mem-fraction-static": Alias("gpu_memory_utilization"),
    "kv-cache-memory-bytes": Alias("cache_memory"),
    "watchdog-timeout": Alias("step_timeout"),
    "admin-api-key": Alias("admin_key"),
    "scheduling-policy": Alias("allow_priority"),
    "fully-sharded-lora": Alias("fully_sharded_loras", SWITCH),
    "disable-cuda-graph": Alias("enforce_eager", SWITCH),
    "enable-log-requests": Alias("log_requests", SWITCH),
    "disable-log-requests": Alias("log_requests", SWITCH, opposite=True),
    "enable-prefix-caching": Alias("prefix_caching", SWITCH),
    "disable-radix-cache": Alias("prefix_caching", SWITCH, opposite=True),
    "enable-lora": Ignored("adapters are always served", SWITCH),
    "max-loras max-loras-per-batch max-lora-rank": Ignored(ANY_ADAPTERS),
    "max-cpu-loras max-loaded-loras": Ignored("--host-cache-memory sizes the host tier"),
    "lora-target-modules": Ignored("an adapter may target any module", VALUES),
    "lora-extra-vocab-size": Ignored("each adapter has its own vocabulary"),
    "lora-eviction-policy": Ignored("adapters are evicted by demand"),
    "enable-lora-overlap-loading": Ignored("adapters always load beside the steps", SWITCH),
    "lora-backend max-lora-chunk-size attention-backend sampling-backend": Ignored(KERNELS),
    "block-size page-size": Ignored("a page holds 16 tokens"),
    "enable-chunked-prefill enable-mixed-chunk": Ignored("prompts always run in chunks", SWITCH),
    "max-prefill-tokens": Ignored("--max-num-batched-tokens limits a step"),
    "disable-custom-all-reduce": Ignored(KERNELS, SWITCH),
    "cuda-graph-max-bs compilation-config": Ignored(KERNELS),
    "async-scheduling disable-overlap-schedule": Ignored("a GPU's steps always overlap", SWITCH),
    "schedule-policy": Ignored("adapters take turns, by priority"),
    "swap-space": Ignored("a preempted sequence is computed again"),
    "distributed-executor-backend": Ignored("Ray starts the ranks"),
    "enable-auto-tool-choice": Ignored("tool calls are always read", SWITCH),
    "grammar-backend guided-decoding-backend": Ignored("llguidance follows all constraints"),
    "trust-remote-code": Ignored("no code of a model's is ever run", SWITCH),
    "seed random-seed": Ignored("a request's own seed decides its draws"),
    "enable-metrics": Ignored("/metrics is always served", SWITCH),
    "enable-cache-report enable-prompt-tokens-details": Ignored("usage always has it", SWITCH),
    "disable-log-stats disable-uvicorn-access-log": Ignored("that is never logged", SWITCH),
    "log-level uvicorn-log-level": Ignored("only start-up and faults are logged"),
    "lora-dtype": Unsupported("--dtype decides the adapters' type", harmless=("auto",)),
    "load-format": Unsupported("weights come from safetensors", harmless=("auto", "safetensors")),
    "pipeline-parallel-size pp pp-size": Unsupported("use tensor parallelism", harmless=("1",)),
    "json-model-override-args rope-scaling rope-theta": Unsupported(OWN_CONFIG),
    "tokenizer tokenizer-path": Unsupported("the model's or the adapter's own is used"),
    "tokenizer-mode": Unsupported("transformers' tokenizer is used", harmless=("auto", "hf")),
    "revision": Unsupported("download that revision, and give its folder", harmless=("main",)),
    "download-dir": Unsupported("set HF_HUB_CACHE"),
    "speculative-config speculative-algorithm": Unsupported("there is no speculative decoding"),
    "enable-priority-scheduling": Unsupported(LOWER_FIRST, SWITCH, harmless=("false",)),
    "ssl-keyfile ssl-certfile": Unsupported("put a proxy in front for TLS"),
}
FLAGS = {name.replace("-", "_"): rule for names, rule in _TABLE.items() for name in names.split()}

# vLLM's and SGLang's spellings of values: setting -> Polyrank's value -> space-separated aliases.
_VALUES: dict[str, dict[str | None, str]] = {
    "dtype": {"float16": "half", "float32": "float"},
    "quantization": {
        None: "none None",
        "awq": "awq_marlin",
        "compressed-tensors": "compressed_tensors",
        "gptq": "gptq_marlin",
        "modelopt": "modelopt_fp4 modelopt_fp8",
    },
    "kv_cache_dtype": {"fp8": "fp8_e4m3"},
    "allow_priority": {"true": "priority", "false": "fcfs"},
    "tool_call_parser": {
        "deepseek_v3": "deepseekv3",
        "deepseek_v31": "deepseekv31",
        "glm45": "glm glm47",
        "hermes": "qwen qwen25 granite4",
        "llama3_json": "llama3 llama4_json",
        "openai": "gpt-oss",
        "qwen3_xml": "qwen3_coder",
    },
    "reasoning_parser": {
        "openai_gptoss": "gpt-oss",
        "think": "qwen3 qwen3-thinking deepseek_r1 deepseek-r1 deepseek_v3 deepseek-v3 glm45 glm47 "
        "nemotron_v3 olmo3",
    },
}


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """Convert vLLM's and SGLang's names and values to Polyrank's. Other settings pass through.

    Keys are spelled with underscores. Raises `ValueError` for an unsupported flag, or for a setting
    that gets different values under two names.
    """
    ours: dict[str, Any] = {}
    for name, value in given.items():
        if (name, value) == ("load_format", "bitsandbytes"):  # in vLLM, each implies the other
            name = "quantization"
        flag = "--" + name.replace("_", "-")
        match FLAGS.get(name, Alias(name)):
            case Ignored(reason):
                logger.info("%s is not needed: %s", flag, reason)
            case Unsupported(reason, _, harmless) if str(value).lower() not in harmless:
                raise ValueError(f"{flag} is not supported: {reason}")
            case Alias(setting, _, opposite):
                value = not parse_bool(flag, value) if opposite else value
                if setting == "lora_modules" and isinstance(value, str):
                    value = [value] if value.lstrip().startswith("{") else shlex.split(value)
                # A path with no NAME= is also used as the adapter's name.
                if name == "lora_paths" and isinstance(value, list):
                    value = [f"{v}={v}" if re.fullmatch("[^={]+", str(v)) else v for v in value]
                value = _value(setting, value)
                if ours.setdefault(setting, value) != value:
                    raise ValueError(f"{setting.replace('_', '-')} is given twice, by two names")
    return ours


def parse_bool(flag: str, value: Any) -> bool:
    """Parse a boolean as pydantic does. Raises `ValueError`, naming `flag`."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"{flag} takes true or false") from error


def _value(setting: str, value: Any) -> Any:
    if setting == "lora_modules" and isinstance(value, list):
        return list(map(_adapter, value))
    if setting in ("max_model_len", "max_num_batched_tokens"):
        return _count(value)
    known = _VALUES.get(setting, {}).items()
    return next((ours for ours, theirs in known if value in theirs.split()), value)


def _count(value: Any) -> Any:
    """Parse a token count as vLLM does: 32k is 32,000 and 32K is 32,768. -1 and auto are `None`."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value)):
        return int(float(match[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]])
    return None if str(value) in ("-1", "auto") else value


def _adapter(entry: Any) -> Any:
    """Convert an adapter given as a JSON object, as vLLM and SGLang allow, to NAME=PATH."""
    if isinstance(entry, str) and entry.startswith("{"):
        try:
            entry = json.loads(entry)
        except ValueError as error:
            raise ValueError(f"{entry} is not valid JSON: {error}") from error
    if not isinstance(entry, dict):
        return entry
    name, path = (entry.get(key) or entry.get(f"lora_{key}") for key in ("name", "path"))
    if not (name and path):
        raise ValueError(f"{entry} needs a name and a path")
    if str(entry.get("pinned")).lower() == "true":
        logger.warning("%s is not pinned at start-up; run `polyrank adapters pin` once", name)
    return f"{name}={path}"
