"""Validation that returns the load plan: every tensor is used, or is a reason to refuse."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from lora.config import AdapterConfig
from lora.layout import Projection
from lora.refusal import RefusedError

FLOAT_TYPES = ("F32", "F16", "BF16")
# Left in keys by PEFT's own wrapper, torch.compile and activation checkpointing.
WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|base_model\.model)\.")
FACTOR_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])(\.default)?\.weight")
VOCABULARY_MODULES = re.compile(r"\b(embed_tokens|lm_head)\b")


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class LowRank:
    """The term `scale * B @ A` of one module, with the file's keys for A and B."""

    a: str
    b: str
    rank: int
    scale: float


@dataclass(frozen=True)
class LoadPlan:
    """An adapter's terms, by checkpoint module. Only `bind` makes one."""

    low_rank: Mapping[str, LowRank]


def bind(
    projections: Iterable[Projection], config: AdapterConfig, header: Mapping[str, TensorInfo]
) -> LoadPlan:
    """Match an adapter's tensors to a model, or raise `RefusedError` with every reason."""
    shapes = {
        module.name: (module.width, projection.input.width)
        for projection in projections
        for module in projection.modules
    }
    reasons: list[str] = []
    pairs: dict[str, dict[str, str]] = {}
    for key in header:
        found = FACTOR_KEY.fullmatch(WRAPPERS.sub("", key))
        if VOCABULARY_MODULES.search(key):
            reasons.append(f"{key}: changes to the embedding or the head are not supported")
        elif not found:
            reasons.append(f"{key} is not a lora_A or lora_B weight, and only those are supported")
        elif found["module"] not in shapes:
            reasons.append(f"{key}: the model has no such module; is the adapter for this model?")
        elif (
            other := pairs.setdefault(found["module"], {}).setdefault(found["factor"], key)
        ) != key:
            reasons.append(f"{key} and {other} name the same factor")

    for module, shape in shapes.items():
        if module in pairs:
            reasons += _objections(module, shape, pairs[module], config, header)
        elif config.init_lora_weights is False and config.selects(module):
            reasons.append(
                f"{module} is selected but has no tensors, so PEFT would use random ones"
            )
    if config.init_lora_weights is False and config.target_modules != "all-linear":
        selected = filter(config.selects, ("model.embed_tokens", "lm_head"))
        reasons += [f"{module} is selected, which is not supported" for module in selected]
    if not header:
        reasons.append("the weights file holds no tensors")
    if reasons:
        raise RefusedError(*reasons)
    return LoadPlan(
        {
            module: LowRank(keys["A"], keys["B"], config.rank(module), config.scale(module))
            for module, keys in pairs.items()
        }
    )


def _objections(
    module: str,
    shape: tuple[int, int],
    keys: Mapping[str, str],
    config: AdapterConfig,
    header: Mapping[str, TensorInfo],
) -> Iterator[str]:
    if not config.selects(module):
        yield f"{module} has tensors, but the config's target_modules and layers do not select it"
        return
    rank, (outputs, inputs) = config.rank(module), shape
    for factor, expected in ("A", (rank, inputs)), ("B", (outputs, rank)):
        if factor not in keys:
            yield f"{module} has no lora_{factor} to complete its pair"
            continue
        found = header[keys[factor]]
        if found.shape != expected:
            yield (
                f"{keys[factor]} has shape {list(found.shape)}, "
                f"expected {list(expected)} for rank {rank} on this model"
            )
        if found.dtype not in FLOAT_TYPES:
            yield f"{keys[factor]} is {found.dtype}, expected one of {', '.join(FLOAT_TYPES)}"
