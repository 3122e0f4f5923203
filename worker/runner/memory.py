"""Sizing the arena on a GPU: from a measured peak at start-up, and from an estimate before that."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from lora.checkpoint.config import MAX_RANK
from lora.group import TPGroup
from worker.config import GIB
from worker.models.blocks import LatentAttentionSpec, RopeSpec, RouterSpec
from worker.rank_plan import RankPlan
from worker.runner.graphs import buckets, kinds
from worker.runner.runner import HEAD_ROWS
from worker.runner.sampler import VALUES_AT_ONCE

# Estimates of what torch's allocator does not count. The driver could report it, but inside a
# container it cannot tell this process from others.
CONTEXT_BYTES = 3 * GIB // 8  # CUDA's context, and the libraries' code
NCCL_BYTES = GIB // 2
GRAPH_LAYER_BYTES = 80 << 10  # the launches of one layer in one graph; twice that with experts
TOWER_BYTES = GIB  # the vision tower's activations, for an image of a few thousand tokens
HEADROOM_BYTES = GIB // 4  # always left free on the card, for loads and for fragmentation


def on_this_card(rank_plan: RankPlan, group: TPGroup) -> RankPlan:
    """The plan for the group's cards. Raises `ValueError` if its weights cannot fit there."""
    free, total = (_least(group, size) for size in torch.cuda.mem_get_info())
    config = replace(rank_plan.config, gpu_memory=total)
    rank_plan = RankPlan(config, rank_plan.shard.rank, rank_plan.spec)
    check_weights_fit(rank_plan, free, total)
    return rank_plan


def check_weights_fit(rank_plan: RankPlan, free: int, total: int) -> None:
    """Raises `ValueError` with the remedy, so that a hopeless start downloads nothing."""
    config = rank_plan.config
    needed = rank_plan.weight_bytes + (config.cache_memory or 0)
    share = total if config.cache_memory else total * config.gpu_memory_utilization
    if needed > min(free, share):
        what = "weights and --cache-memory" if config.cache_memory else "weights"
        raise ValueError(f"the {what} take {_gib(needed)} on each GPU, but {_limit(free, share)}")


def measured_arena_bytes(rank_plan: RankPlan, group: TPGroup, run_step: Callable[[], None]) -> int:
    """Call `run_step` with the weights loaded, and return what its peak leaves on every rank."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run_step()
    torch.cuda.synchronize()
    peak = torch.cuda.max_memory_reserved()
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return _least(group, arena_bytes(rank_plan, peak, torch.cuda.memory_reserved(), free, total))


def arena_bytes(rank_plan: RankPlan, peak: int, held: int, free: int, total: int) -> int:
    """The arena's size, given torch's `peak` in a full step, and what it has `held` since.

    As in vLLM, `--gpu-memory-utilization` is this process's own share of the card, and other
    processes count only in that the arena must fit in what is `free`.
    """
    share, graphs = int(total * rank_plan.config.gpu_memory_utilization), _graph_bytes(rank_plan)
    peak += _tower_bytes(rank_plan)
    within_share = share - peak - graphs - _library_bytes(rank_plan)
    return min(within_share, free - (peak - held) - graphs - HEADROOM_BYTES)


def shortage(rank_plan: RankPlan, arena: int) -> str:
    """Says why an arena of this measured size is no larger."""
    free, total = torch.cuda.mem_get_info()
    share = total * rank_plan.config.gpu_memory_utilization
    limit = _limit(free + torch.cuda.memory_reserved(), share)
    return f"the weights and a step leave {_gib(max(arena, 0))} for the cache, since {limit}"


def workspace_bytes(rank_plan: RankPlan) -> int:
    """An estimate of the GPU memory that a rank needs besides its weights and its arena."""
    return sum(part(rank_plan) for part in (step_bytes, _graph_bytes, _library_bytes, _tower_bytes))


def step_bytes(rank_plan: RankPlan) -> int:
    """An estimate of a full step's peak in torch's allocator, with the tables that steps read."""
    config, spec = rank_plan.config, rank_plan.spec
    # A row of logits is held in the model's dtype, gathered, widened, and kept for its logprobs.
    copies = 8 + rank_plan.dtype.itemsize * (1 if rank_plan.shard.size == 1 else 2)
    logits = max(config.max_num_seqs, HEAD_ROWS) * spec.vocabulary.width * copies
    sampling = logits + 40 * VALUES_AT_ONCE
    rope = sum(8 * len(own.frequencies) for own in set(spec.parts(RopeSpec)))
    # Tokens and block tables, cosines and sines.
    by_position = (4 + len(rank_plan.kv_layout.groups) / 4) * config.max_num_seqs + rope
    directory = 4 * rank_plan.adapter_slots * rank_plan.layout.row_size
    tables = directory + int(by_position * rank_plan.max_model_len)
    return _activation_bytes(rank_plan, config.token_budget) + sampling + tables


def _activation_bytes(rank_plan: RankPlan, rows: int) -> int:
    spec, shard = rank_plan.spec, rank_plan.shard
    groups = [projection.groups[0] for projection in spec.lora_targets.projections]
    widest = max(sum(module.local_width(shard) for module in group) for group in groups)
    top_k = max((router.top_k for router in spec.parts(RouterSpec)), default=1)
    pairs = [p.groups[0] for p in spec.lora_targets.projections if p.stacked]
    widest = max([widest, *(top_k * sum(m.local_width(shard) for m in own) for own in pairs)])
    values = (
        3 * spec.hidden.width * (1 + top_k)
        + 2 * widest
        + 3 * (spec.input_width - spec.hidden.width)
    )
    for latent in spec.parts(LatentAttentionSpec)[:1]:  # each head has a copy of the latent's width
        queries = spec.heads.local_units(shard) * latent.cache.heads.width
        values += 5 * queries + 4 * latent.kv_up.modules[0].local_width(shard)
    partial_sums = 4 * MAX_RANK * max(16, 2 * top_k)  # of the LoRA shrink
    return rows * (values * rank_plan.dtype.itemsize + partial_sums) + _unpacked_bytes(rank_plan)


def _unpacked_bytes(rank_plan: RankPlan) -> int:
    """The scratch memory into which a product with many rows unpacks a quantized weight."""
    spec, shard = rank_plan.spec, rank_plan.shard
    sizes = [
        len(p.input.take(shard))
        * sum(m.local_width(shard) for m in p.modules if m.name in spec.schemes)
        for p in spec.lora_targets.projections
        if not p.stacked
    ]
    if spec.lora_targets.head in spec.schemes:
        sizes.append(len(spec.vocabulary.take(shard)) * spec.hidden.width)
    return max(sizes) * rank_plan.dtype.itemsize


def _graph_bytes(rank_plan: RankPlan) -> int:
    """Graphs hold the arena's address, so they are captured after it is sized."""
    if rank_plan.config.enforce_eager:
        return 0
    sizes = [size for own in buckets(rank_plan.config).values() for size in own]
    layers, with_experts = rank_plan.spec.layers, len(rank_plan.spec.parts(RouterSpec))
    graphs = len(sizes) * len(kinds(with_experts > 0))
    launches = graphs * (len(layers) + with_experts) * GRAPH_LAYER_BYTES
    return launches + _activation_bytes(rank_plan, max(sizes))


def _tower_bytes(rank_plan: RankPlan) -> int:
    """The tower runs beside the steps, so its peak adds to theirs."""
    return TOWER_BYTES if rank_plan.spec.vision else 0


def _library_bytes(rank_plan: RankPlan) -> int:
    return CONTEXT_BYTES + (NCCL_BYTES if rank_plan.shard.size > 1 else 0)


def _least(group: TPGroup, size: int) -> int:
    return int(group.all_gather(torch.tensor([size], device="cuda")).min())


def _limit(free: float, share: float) -> str:
    if free < share - CONTEXT_BYTES:
        return f"only {_gib(free)} are free; stop what else uses the card, or use more GPUs"
    remedy = "raise that or --tensor-parallel-size"
    return f"the card, or its --gpu-memory-utilization, gives {_gib(share)}; {remedy}"


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
