"""A weighted sum of plain adapters as one: their factors side by side, as in PEFT's `cat`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lora.checkpoint.config import MAX_RANK
from lora.checkpoint.plan import Factor, LoadPlan, LowRank, ModuleUpdate
from lora.checkpoint.refusal import RefusedError
from lora.checkpoint.tensors import Tensors
from lora.layout import LoraTargets


class MixturePart(NamedTuple):
    plan: LoadPlan
    tensors: Tensors
    weight: float


def check_plain(name: str, plan: LoadPlan, lora_targets: LoraTargets) -> None:
    """Only updates that are added to the base's weights have a sum."""
    updates = plan.updates.values()
    traits = {
        "uses DoRA": any(own.magnitude for own in updates),
        "changes biases or norms": any(own.lora_bias or own.vector for own in updates),
        "has its own vocabulary": plan.vocabulary != lora_targets.vocabulary.width,
        "replaces token rows": any(own.table_rows or own.tokens for own in updates),
        "is an activated LoRA": plan.invocation,
    }
    if found := [trait for trait, has_it in traits.items() if has_it]:
        raise RefusedError(f"{name!r} {found[0]}, so it cannot be scaled or mixed")


def mixed_plan(plans: Sequence[LoadPlan]) -> LoadPlan:
    """Its factors' keys are those of `mixed_tensors`, which also take in the scales."""
    ranks: dict[str, int] = defaultdict(int)
    for plan in plans:
        for module, own in plan.updates.items():
            if own.low_rank:
                ranks[module] += own.low_rank.rank
    if (most := max(ranks.values(), default=0)) > MAX_RANK:
        raise RefusedError(f"the ranks add up to {most}, and the limit is {MAX_RANK}")
    updates = {
        module: ModuleUpdate(LowRank(Factor(f"{module}.a"), Factor(f"{module}.b"), rank, 1.0))
        for module, rank in ranks.items()
    }
    return LoadPlan(updates, plans[0].vocabulary)


def mixed_tensors(ingredients: Sequence[MixturePart]) -> Tensors:
    def read(key: str) -> Tensor:
        module, _, side = key.rpartition(".")
        pieces = []
        for plan, tensors, weight in ingredients:
            if pair := plan.updates.get(module, ModuleUpdate()).low_rank:
                factor = tensors.factor(pair.a if side == "a" else pair.b)
                pieces.append(factor if side == "a" else factor * (weight * pair.scale))
        return torch.cat(pieces, dim=0 if side == "a" else 1)

    return Tensors({}, read)
