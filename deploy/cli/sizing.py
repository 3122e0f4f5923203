"""`polyrank check --gpu-memory`: how many cards of a size a model needs, and what they hold."""

from contextlib import suppress
from dataclasses import replace

from cluster.types import Json
from worker.config import GIB
from worker.rank_plan import RankPlan
from worker.runner.memory import workspace_bytes
from worker.weights.synthetic import uniform_plan

TYPICAL_TOKENS = 4096  # of a sequence, unless --max-model-len is given
LARGEST_GROUP = 64


def smallest_fit(
    rank_plan: RankPlan, gpu_memory: int, lora_rank: int, size: int | None
) -> tuple[RankPlan, Json]:
    """The plan and figures of the smallest group whose arena holds a sequence and an adapter.

    The adapter has `lora_rank` on every projection. If a group `size` is given, only that one is
    tried. Raises `ValueError` if none fits.
    """
    config = replace(rank_plan.config, gpu_memory=gpu_memory)
    tokens = config.max_model_len or min(TYPICAL_TOKENS, rank_plan.max_model_len)
    for ranks in [size] if size else range(1, LARGEST_GROUP + 1):
        with suppress(ValueError):  # the size does not divide the model, or the arena is too small
            plan = RankPlan(replace(config, tensor_parallel_size=ranks), spec=rank_plan.spec)
            share = gpu_memory * (1 if config.cache_memory else config.gpu_memory_utilization)
            left = int(share) - plan.weight_bytes - workspace_bytes(plan)
            if 0 < (arena := config.cache_memory or left) <= left:
                plan = RankPlan(replace(plan.config, cache_memory=arena), spec=plan.spec)
                if figures := _holds(plan, arena, tokens, lora_rank):
                    return plan, {"memory": gpu_memory, "tensor_parallel_size": ranks} | figures
    groups = f"{size} GPUs" if size else "any number of GPUs"
    raise ValueError(
        f"a sequence of {tokens} tokens and an adapter of rank {lora_rank} do not fit beside the "
        f"weights on {groups} with {gpu_memory / GIB:.3g} GiB each"
    )


def _holds(rank_plan: RankPlan, arena: int, tokens: int, lora_rank: int) -> Json | None:
    capacity, projections = rank_plan.capacity(arena), rank_plan.spec.lora_targets.projections
    modules = [module for projection in projections for module in projection.modules]
    adapter = uniform_plan(rank_plan.layout, modules, lora_rank).pages
    sequence = capacity.sequence_pages(tokens)
    if adapter + sequence > capacity.pages:
        return None
    room = min(capacity.adapter_pages, capacity.pages - sequence)
    adapters = min(max(1, room // adapter), capacity.adapter_slots)
    return {
        "sequence_tokens": tokens,
        "sequences": capacity.pages // sequence,
        "lora_rank": lora_rank,
        "adapter_bytes": adapter * capacity.page_bytes,
        "adapters": adapters,
        "sequences_beside_adapters": (capacity.pages - adapters * adapter) // sequence,
    }
