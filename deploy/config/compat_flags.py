"""Accepts vLLM's and SGLang's server flags, so that an existing command line can be reused.

Each flag gives a Polyrank setting (`honoured_flags.py`), is ignored with a log line
(`ignored_flags.py`), or is refused (`refused_flags.py`).
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, get_args

from cluster.config import LogprobsMode, ReasoningParser, ToolCallParser
from cluster.logs import logger
from deploy.config.flag_rules import VALUE, Alias, Ignored, Rule, Unsupported
from deploy.config.honoured_flags import (
    HONOURED,
    SPELLINGS,
    adapter_entries,
    json_object,
    parse_bool,
)
from deploy.config.ignored_flags import IGNORED
from deploy.config.refused_flags import REFUSED
from worker.config import KvCacheDtype, QuantizationFlag

# The settings that several flags may each give some fields of.
MERGED = "hf_overrides", "override_generation_config", "pooler_config", "mm_processor_kwargs"
# Refused flags that are harmless when they only repeat a setting.
REPEATS = {
    "tokenizer": "model", "tokenizer_path": "model", "hf_config_path": "model",
    "tokenizer_revision": "revision", "data_parallel_size_local": "replicas",
}  # fmt: skip
MISTRAL_FORMATS = "tokenizer_mode", "config_format", "load_format"
ANY = '["*"]', ['["*"]'], ["*"]  # a list of `*`, as text, as a flag's words, and in a file
EMPTY = "", "none", "false", "{}", "[]"
# The settings for which vLLM and SGLang have more values: Polyrank's, and advice.
CHOICES = {
    "tool_call_parser": (get_args(ToolCallParser), "no parser here reads that format"),
    "reasoning_parser": (get_args(ReasoningParser), "no parser here reads that format"),
    "quantization": (get_args(QuantizationFlag), "a quantized checkpoint needs no flag"),
    "kv_cache_dtype": (get_args(KvCacheDtype), "8-bit KV is kept as E4M3"),
    "logprobs_mode": (get_args(LogprobsMode), "logits are not reported"),
    "generation_config": (("auto", "vllm"), "--override-generation-config gives other defaults"),
}


def _rules() -> Iterator[tuple[str, Rule]]:
    for names, alias in HONOURED.items():
        yield from ((name, alias) for name in names.split())
    for reason, entries in IGNORED.items():
        for name, equals, rest in (entry.partition("=") for entry in entries.split()):
            yield name, Ignored(reason, equals + rest)
    for reason, entries in REFUSED.items():
        for name, equals, rest in (entry.partition("=") for entry in entries.split()):
            if rest in ("", "?", "..."):
                yield name, Unsupported(reason, equals + rest)
            else:
                yield name, Unsupported(reason, VALUE, tuple(rest.split("|")))


FLAGS = {name.replace("-", "_"): rule for name, rule in _rules()}


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """Convert vLLM's and SGLang's names and values to Polyrank's. Other settings pass through.

    Keys are spelled with underscores. Raises `ValueError` with a line for each flag that is
    refused, and for each setting that gets different values under two names.
    """
    ours: dict[str, Any] = {}
    problems = []
    # Aliases go first, because whether a refused flag is harmless may depend on a setting.
    for name in sorted(given, key=lambda name: isinstance(FLAGS.get(name), Unsupported)):
        value, flag = given[name], "--" + name.replace("_", "-")
        try:
            match _rule(name, given):
                case Ignored(reason):
                    logger.info("%s is not needed: %s", flag, reason)
                case Unsupported(reason, _, harmless):
                    if not (str(value).lower() in EMPTY + harmless or _repeats(name, value, ours)):
                        raise ValueError(reason)
                case Alias(setting, _, None):
                    _give(ours, setting, value)
                case Alias(setting, _, convert) if convert:
                    if value is not None and (value := convert(value)) is not None:
                        _give(ours, setting, value)
        except ValueError as error:
            problems.append(f"{flag} is not supported: {error}")
    if problems:
        raise ValueError("\n".join(problems))
    return ours


def merged(old: Any, new: Any) -> dict[str, Any]:
    """Two JSON objects as one. Raises `ValueError` if they give a field different values."""
    fields = dict(json_object(old))
    for name, value in json_object(new).items():
        if isinstance(value, dict) and isinstance(fields.get(name), dict):
            fields[name] = merged(fields[name], value)
        elif fields.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice")
    return fields


def nested(path: str, value: Any) -> dict[str, Any]:
    """The JSON object that vLLM makes of `--flag.a.b VALUE`. With `b+`, the value is a list."""
    if isinstance(value, str):
        try:
            value = value.split(",") if path.endswith("+") else json.loads(value)
        except ValueError:
            value = {"True": True, "False": False}.get(value, value)
    *outer, last = path.removesuffix("+").split(".")
    fields = {last: value}
    for name in reversed(outer):
        fields = {name: fields}
    return fields


def _rule(name: str, given: dict[str, Any]) -> Rule:
    """The flag's rule, which for a few flags depends on its value or on another flag."""
    rule, value = FLAGS.get(name, Alias(name)), given[name]
    if (name, value) == ("load_format", "bitsandbytes"):  # in vLLM, each implies the other
        return Alias("quantization")
    if name in MISTRAL_FORMATS and value == "mistral":
        return Ignored("transformers' files are read, so the model must have those too")
    if name == "hf_token" and value in (True, os.environ.get("HF_TOKEN")):
        return Ignored("HF_TOKEN or the saved login is always used")
    if name in ("allowed_methods", "allowed_headers") and value in ANY:
        return Ignored("an allowed origin may use any method and header")
    # With this switch, SGLang's --dp divides the ranks of --tp, and adds none.
    if rule == Alias("replicas") and name != "replicas" and _is_on(given, "enable_dp_attention"):
        return FLAGS["enable_dp_attention"]
    return rule


def _is_on(given: dict[str, Any], switch: str) -> bool:
    return parse_bool(given.get(switch, False))


def _repeats(name: str, value: Any, ours: dict[str, Any]) -> bool:
    default = {"tokenizer_revision": "main", "data_parallel_size_local": 1}.get(name)
    return name in REPEATS and str(value) == str(ours.get(REPEATS[name], default))


def _give(ours: dict[str, Any], setting: str, value: Any) -> None:
    """Add a value to `ours`, in Polyrank's spelling."""
    if setting == "lora_modules" and isinstance(value := adapter_entries(value), list):
        if pinned := [_adapter(entry).partition("=")[0] for entry in value if _is_pinned(entry)]:
            _give(ours, "pinned_adapters", pinned)
        value = list(map(_adapter, value))
    elif setting in ("max_model_len", "max_num_batched_tokens"):
        value = _count(value)
    for spelling, theirs in SPELLINGS.get(setting, {}).items():
        value = spelling if str(value) in theirs.split() else value
    if setting in CHOICES and value is not None:
        choices, advice = CHOICES[setting]
        if value not in choices:
            raise ValueError(f"{value} is not one of {', '.join(choices)}; {advice}")
    old = ours.get(setting, "auto")
    if setting in MERGED and setting in ours:
        ours[setting] = merged(old, value)
    elif old in ("auto", value):
        ours[setting] = value
    elif value != "auto":
        raise ValueError(f"{setting.replace('_', '-')} is given twice, by two names")


def _count(value: Any) -> Any:
    """Parse a token count as vLLM does: 32k is 32,000 and 32K is 32,768. -1 and auto are `None`."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value)):
        return int(float(match[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]])
    return None if str(value) in ("-1", "auto") else value


def _is_pinned(entry: Any) -> bool:
    return isinstance(entry, dict) and parse_bool(entry.get("pinned") or False)


def _adapter(entry: Any) -> Any:
    """Convert an adapter given as a JSON object, as vLLM and SGLang allow, to NAME=PATH."""
    if not isinstance(entry, dict):
        return entry
    name, path = (entry.get(key) or entry.get(f"lora_{key}") for key in ("name", "path"))
    if not (name and path):
        raise ValueError(f"{entry} needs a name and a path")
    return f"{name}={path}"
