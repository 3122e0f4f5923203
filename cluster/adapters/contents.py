"""A summary of what an adapter changes, for its card."""

from typing import NamedTuple

from lora.checkpoint.plan import LoadPlan


class AdapterContents(NamedTuple):
    ranks: tuple[int, ...]  # its distinct LoRA ranks
    modules: tuple[str, ...]  # the last parts of its modules' names, as in `target_modules`
    terms: tuple[str, ...]  # what it has besides plain LoRA


def contents_of(plan: LoadPlan) -> AdapterContents:
    by_name = {**plan.updates, **(plan.tower.updates if plan.tower else {})}
    updates = by_name.values()
    terms = {
        "dora": any(update.magnitude for update in updates),
        "lora_bias": any(update.lora_bias for update in updates),
        "saved_vectors": any(update.vector for update in updates),
        "saved_tables": any(update.table for update in updates),
        "trainable_tokens": any(update.token_rows for update in updates),
        "activated": plan.invocation,
        "vision_tower": plan.tower,
        "head": plan.head,
    }
    return AdapterContents(
        tuple(sorted({update.low_rank.rank for update in updates if update.low_rank})),
        tuple(sorted({_kind(name) for name in by_name})),
        tuple(name for name, is_present in terms.items() if is_present),
    )


def _kind(module: str) -> str:
    """The last part of a module's name that is not an index."""
    return next(part for part in reversed(module.split(".")) if not part.isdigit())
