"""Parsing `adapter_config.json`: which modules an adapter targets, at what rank and scale.

Every field that affects PEFT's output is either implemented or refused. Unknown fields are usually
an exporter's metadata, and are ignored as PEFT ignores them. The exception is a config written by a
PEFT newer than `NEWEST_KNOWN_PEFT`, where an unknown field may be a new option and is refused.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import regex

from lora.checkpoint.folder import POOLING_TASKS
from lora.checkpoint.refusal import RefusedError

MAX_RANK = 512
REGEX_SECONDS = 2  # The time limit for one match of a regex from an adapter's config
NEWEST_KNOWN_PEFT = (0, 22, 0)

# PEFT fields that do not affect inference with a saved adapter.
NO_EFFECT = frozenset({
    "astra_config", "auto_mapping", "base_model_name_or_path", "corda_config",
    "eva_config", "fan_in_fan_out", "inference_mode", "loftq_config",
    "lora_dropout", "lora_ga_config", "megatron_config", "megatron_core", "monteclora_config",
    "qalora_group_size", "revision", "runtime_config", "use_qalora",
    "velora_config",
})  # fmt: skip

# Fields that enable unsupported LoRA variants, with each variant's name for the error message.
NOT_SERVED = {
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "use_bdlora": "block-diagonal LoRA",
}

# Fields in which Unsloth records the layout of stacked expert tensors (see `bind.experts`).
UNSLOTH_RECORD, UNSLOTH_MARKER = "unsloth_fused_expert_lora", "lora_B_layout"
# SEQ_2_SEQ_LM is accepted because trainers sometimes mislabel a decoder with it, and PEFT adds no
# head or other weight for that task.
GENERATING_TASKS = "CAUSAL_LM", "SEQ_2_SEQ_LM"
# The values of `init_lora_weights` that leave the base weights unchanged, unlike PiSSA or LoftQ.
BASE_KEEPING_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def _is_rank(value: Any) -> bool:
    return type(value) is int and 1 <= value <= MAX_RANK


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and 0 < abs(value) < 1e30


def _is_regex(value: Any) -> bool:
    try:
        regex.compile(value)
    except (regex.error, OverflowError, RecursionError, TypeError):
        return False
    return True


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _is_tokens(value: Any) -> bool:
    return _is_list_of(int, value) and min(value, default=0) >= 0


def _is_selector(value: Any) -> bool:
    return _is_list_of(str, value) or _is_regex(value)


def _is_pattern(is_value: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda pattern: (
        isinstance(pattern, dict)
        and all(_is_regex(key) and is_value(value) for key, value in pattern.items())
    )


# For each validated field: a test of its value, and the text that describes a valid value.
EXPECTED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "task_type": (
        lambda value: value in (*GENERATING_TASKS, *POOLING_TASKS),
        f"CAUSAL_LM, {', '.join(POOLING_TASKS)} or none",
    ),
    "bias": (lambda value: value in ("none", "all", "lora_only"), "none, all or lora_only"),
    "peft_version": (lambda value: isinstance(value, str), "text"),
    "modules_to_save": (lambda value: _is_list_of(str, value), "a list of names"),
    "target_parameters": (lambda value: _is_list_of(str, value), "a list of names"),
    "alora_invocation_tokens": (_is_tokens, "a list of token ids"),
    "trainable_token_indices": (
        lambda value: all(map(_is_tokens, value.values() if isinstance(value, dict) else [value])),
        "a list of token ids, or a map from modules to such lists",
    ),
    "r": (_is_rank, f"a whole number from 1 to {MAX_RANK}"),
    "lora_alpha": (_is_alpha, "a finite number other than 0, which would switch the adapter off"),
    **dict.fromkeys(
        ("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying"),
        (lambda value: isinstance(value, bool), "true or false"),
    ),
    "rank_pattern": (_is_pattern(_is_rank), f"a map from regexes to ranks of 1 to {MAX_RANK}"),
    "alpha_pattern": (_is_pattern(_is_alpha), "a map from regexes to numbers other than 0"),
    "target_modules": (_is_selector, "a list of names or a regex"),
    "exclude_modules": (_is_selector, "a list of names or a regex"),
    "layers_to_transform": (
        lambda value: type(value) is int or _is_list_of(int, value),
        "a layer number or a list of them",
    ),
    "layers_pattern": (
        lambda value: all(map(_is_regex, value if isinstance(value, list) else [value])),
        "a name or a list of names",
    ),
    "init_lora_weights": (
        lambda value: str(value).lower() in BASE_KEEPING_INITS,
        "a method that leaves the base weights alone; save the adapter with "
        "path_initial_model_for_weight_conversion to convert it to plain LoRA",
    ),
}


@dataclass(frozen=True)
class AdapterConfig:
    """The fields of PEFT's `LoraConfig` that affect an adapter's output, with PEFT's defaults.

    Methods take a module's full name in the trainer's model (see `TensorClaims.path`). Those that
    match a regex from the config raise `RefusedError` if the match times out.
    """

    task_type: str | None = None
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    target_modules: str | list[str] = field(default_factory=lambda: ["q_proj", "v_proj"])
    exclude_modules: str | list[str] = field(default_factory=list)
    layers_to_transform: int | list[int] = field(default_factory=list)
    layers_pattern: str | list[str] = field(default_factory=list)
    init_lora_weights: bool | str = True
    use_dora: bool = False
    lora_bias: bool = False
    ensure_weight_tying: bool = False
    modules_to_save: list[str] = field(default_factory=list)
    target_parameters: list[str] = field(default_factory=list)
    trainable_token_indices: list[int] | Mapping[str, list[int]] = field(default_factory=list)
    alora_invocation_tokens: list[int] = field(default_factory=list)
    peft_version: str = ""
    extra_fields: Mapping[str, Any] = field(default_factory=dict)  # All other fields that are set

    @classmethod
    def read(cls, data: bytes) -> "AdapterConfig":
        """Parse the bytes of `adapter_config.json`. Raises `RefusedError` if it is unusable."""
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise RefusedError(f"adapter_config.json is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise RefusedError("adapter_config.json must hold a JSON object")
        if (method := fields.get("peft_type")) != "LORA":
            raise RefusedError(f"peft_type is {method!r}, and only 'LORA' is supported")
        given = {name: value for name, value in fields.items() if value is not None}
        if reasons := list(_invalid_fields(given)):
            raise RefusedError(*reasons)
        if given.get("target_parameters"):
            given.setdefault("target_modules", [])
        extra_fields = {k: v for k, v in given.items() if k not in EXPECTED and _is_set(v)}
        given["extra_fields"] = extra_fields
        config = cls(**{name: given[name] for name in cls.__dataclass_fields__ if name in given})
        if config.peft_version_tuple > NEWEST_KNOWN_PEFT:
            config._refuse_new_fields()
        return config

    @property
    def peft_version_tuple(self) -> tuple[int, ...]:
        """The PEFT version that wrote the config, such as `(0, 19, 1)`, or `()` if not recorded."""
        return tuple(map(int, regex.findall(r"\d{1,9}", self.peft_version)[:3]))

    @property
    def unknown_fields(self) -> list[str]:
        known = {"peft_type", UNSLOTH_RECORD, UNSLOTH_MARKER, *NO_EFFECT}
        return [name for name in self.extra_fields if name not in known]

    def _refuse_new_fields(self) -> None:
        if names := [name for name in self.unknown_fields if not name.startswith("unsloth_")]:
            raise RefusedError(
                f"the unknown field {names[0]!r:.80} is set, and may be an option of PEFT "
                f"{self.peft_version:.20}, which is newer than this release; remove it if it only "
                "affects training"
            )

    def saves(self, module: str) -> bool:
        """Return whether `modules_to_save` names the module."""
        return _matches(self.modules_to_save, module)

    def selects_parameter(self, parameter: str) -> bool:
        """Return whether `target_parameters` names the parameter."""
        return _matches(self.target_parameters, parameter)

    def trained_tokens(self, module: str, is_embedding: bool) -> list[int]:
        """Return a module's `trainable_token_indices`. A plain list applies to the embedding."""
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices if is_embedding else []
        return next((tokens for name, tokens in indices.items() if _matches([name], module)), [])

    def selects(self, module: str) -> bool:
        """Return whether `target_modules`, after exclusions and layer filters, names the module."""
        if _matches(self.exclude_modules, module) or self.saves(module):
            return False
        if self.target_modules == "all-linear":
            return True
        if not _matches(self.target_modules, module):
            return False
        # PEFT applies `layers_to_transform` only to suffix matches, not to a regex or a full name.
        by_suffix = isinstance(self.target_modules, list) and module not in self.target_modules
        return not by_suffix or self._in_chosen_layer(module)

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def _in_chosen_layer(self, module: str) -> bool:
        layers, stacks = self.layers_to_transform, self.layers_pattern or "[^.]+"
        if layers == []:
            return True
        for stack in [stacks] if isinstance(stacks, str) else stacks:
            if found := _match(rf"(?:.*?\.)??(?:{stack})\.(?P<layer>\d+)\..*", module):
                return int(found["layer"]) in ([layers] if isinstance(layers, int) else layers)
        return False


def _invalid_fields(given: Mapping[str, Any]) -> Iterator[str]:
    """Yield a reason to refuse for each invalid value and each unsupported option."""
    for name, value in given.items():
        if name in EXPECTED:
            accepts, expected = EXPECTED[name]
            if not accepts(value):
                yield f"{name} is {value!r:.80}, expected {expected}"
        elif name in NOT_SERVED and _is_set(value):
            yield f"{name} is set, and {NOT_SERVED[name]} is not supported"


def _is_set(value: Any) -> bool:
    return value is not False and value not in ("", [], {})


def _match(pattern: str, module: str) -> regex.Match[str] | None:
    """Like `re.fullmatch`, with a timeout so that catastrophic backtracking cannot hang a load."""
    try:
        return regex.fullmatch(pattern, module, timeout=REGEX_SECONDS)
    except (TimeoutError, regex.error) as error:
        raise RefusedError(f"the regex {pattern!r:.80} cannot be used: {error}") from error


def _matches(selector: str | list[str], module: str) -> bool:
    """Match as PEFT does: a string is a regex for the whole name, and a list holds suffixes."""
    if isinstance(selector, str):
        return _match(selector, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in selector)


def _first_match(pattern: Mapping[str, float], module: str, default: float) -> float:
    """Return the value of the first regex that matches the whole name, or all of it after a dot."""
    for key, value in pattern.items():
        if _match(rf"(.*\.)?({key})", module):
            return value
    return default
