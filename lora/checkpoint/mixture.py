"""Mixtures: a weighted sum of plain LoRA adapters, served as one adapter.

Their factors are concatenated along the rank, as in PEFT's `add_weighted_adapter` with `cat`.
"""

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
    """One adapter of a mixture, with its weight in the sum."""

    plan: LoadPlan
    tensors: Tensors
    weight: float


def check_plain(name: str, plan: LoadPlan, lora_targets: LoraTargets) -> None:
    """Raise `RefusedError` unless the adapter `name` can be part of a mixture.

    Only plain LoRA qualifies, because only updates that add to the base weights can be summed.
    """
    updates = plan.updates.values()
    traits = {
        f"has the task {plan.task}": plan.task != "generate",
        "uses DoRA": any(update.magnitude for update in updates),
        "changes biases or norms": any(update.lora_bias or update.vector for update in updates),
        "has its own vocabulary": plan.vocabulary != lora_targets.vocabulary.width,
        "replaces token rows": any(update.table_rows or update.tokens for update in updates),
        "is an activated LoRA": plan.invocation,
    }
    if found := [trait for trait, has_it in traits.items() if has_it]:
        raise RefusedError(f"{name!r} {found[0]}, so it cannot be scaled or mixed")


def mixed_plan(plans: Sequence[LoadPlan]) -> LoadPlan:
    """Return the plan of a mixture of adapters that have passed `check_plain`.

    The plan's keys refer to `mixed_tensors`, which folds all scales into B, so each scale here is
    1. Raises `RefusedError` if a module's ranks add up to more than `MAX_RANK`.
    """
    ranks: dict[str, int] = defaultdict(int)
    for plan in plans:
        for module, update in plan.updates.items():
            if update.low_rank:
                ranks[module] += update.low_rank.rank
    if (most := max(ranks.values(), default=0)) > MAX_RANK:
        raise RefusedError(f"the ranks add up to {most}, and the limit is {MAX_RANK}")
    updates = {
        module: ModuleUpdate(LowRank(Factor(f"{module}.a"), Factor(f"{module}.b"), rank, 1.0))
        for module, rank in ranks.items()
    }
    return LoadPlan(updates, plans[0].vocabulary)


def mixed_tensors(ingredients: Sequence[MixturePart]) -> Tensors:
    """Return the tensors that `mixed_plan` refers to. Each is concatenated when it is read."""

    def read(key: str) -> Tensor:
        module, _, side = key.rpartition(".")
        pieces = []
        for plan, tensors, weight in ingredients:
            if pair := plan.updates.get(module, ModuleUpdate()).low_rank:
                factor = tensors.factor(pair.a if side == "a" else pair.b)
                pieces.append(factor if side == "a" else factor * (weight * pair.scale))
        return torch.cat(pieces, dim=0 if side == "a" else 1)

    return Tensors({}, read)
