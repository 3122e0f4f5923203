"""Paged attention in Triton.

Prefill runs FlashAttention on tiles of queries. Decode splits each row's context into parts that
run in parallel and then merges them, as Flash-Decoding does.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kernels import KEYS, PREFILL_ROWS, VALUES, AttentionMetadata

DECODE_PROGRAMS = 512  # Decode splits contexts to reach about this many programs, to fill the GPU
MAX_PARTS = 16  # The most parts that one context is split into
# The initial running maximum of the scores. With -inf, a fully masked block would give NaN.
LOWEST = tl.constexpr(-1e30)


def attend(q: Tensor, batch: AttentionMetadata, layer: int, window: int, scale: float) -> Tensor:
    kv_heads, page_tokens, head_dim = batch.cache.shape[3:]
    heads, block_dim = q.shape[1], max(16, triton.next_power_of_2(head_dim))
    out = torch.empty_like(q)
    context = (
        batch.cache[:, layer, KEYS], batch.cache[:, layer, VALUES], batch.cache.stride(0),
        batch.page_table, batch.page_table.stride(0), batch.req_indices, batch.positions,
        window, scale * math.log2(math.e),
    )  # fmt: skip
    shape = {"heads": heads, "head_dim": head_dim, "block_dim": block_dim}
    # Wide or float32 heads use fewer keys per block, to stay within shared memory.
    block_keys = max(16, min(64, 16384 // (block_dim * q.element_size())))
    paging = {"group": heads // kv_heads, "page_tokens": page_tokens, "block_keys": block_keys}
    if tiles := len(batch.prefill_tiles):
        _prefill[tiles, heads](
            out, q, batch.prefill_tiles, *context, **shape, **paging,
            block_rows=PREFILL_ROWS, num_stages=2,
        )  # fmt: skip
    if rows := len(batch.decode_rows):
        parts = min(
            triton.next_power_of_2(triton.cdiv(DECODE_PROGRAMS, rows * kv_heads)), MAX_PARTS
        )
        partials = q.new_empty((rows, heads, parts, head_dim), dtype=torch.float32)
        lse = q.new_empty((rows, heads, parts), dtype=torch.float32)
        _decode[rows, kv_heads, parts](
            partials, lse, q, batch.decode_rows, *context, **shape, **paging,
            block_group=max(16, triton.next_power_of_2(heads // kv_heads)), num_stages=3,
        )  # fmt: skip
        _merge[rows, heads](out, partials, lse, batch.decode_rows, parts, **shape, num_warps=1)
    return out.flatten(1)


@triton.jit
def _flash(
    q: tl.tensor, q_positions: tl.tensor, start: tl.tensor, end: tl.tensor, keys: tl.tensor,
    values: tl.tensor, page_stride: int, pages: tl.tensor, window: int, scale: float,
    head_dim: tl.constexpr, page_tokens: tl.constexpr, block_keys: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Attend a block of queries to the positions `start:end`, with an online softmax.

    Returns the output and each query's log-sum-exp (LSE) in base 2. `scale` must include the factor
    log2(e), because the exponentials are in base 2.
    """
    d = tl.arange(0, q.shape[1])[None, :]
    row_max = tl.full((q.shape[0],), LOWEST, tl.float32)
    row_sum = tl.zeros((q.shape[0],), tl.float32)
    total = tl.zeros(q.shape, tl.float32)
    for first in range(start, end, block_keys):
        t = first + tl.arange(0, block_keys)
        page = tl.load(pages + t // page_tokens, mask=t < end, other=0).to(tl.int64)
        at = (page * page_stride + t % page_tokens * head_dim)[:, None] + d
        # A reused page may hold NaN past `end`, so mask the loads as well as the scores.
        written = (t[:, None] < end) & (d < head_dim)
        k = tl.load(keys + at, mask=written, other=0)
        v = tl.load(values + at, mask=written, other=0)
        distance = q_positions[:, None] - t[None, :]
        visible = (distance >= 0) & (distance < window) & (t[None, :] < end)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * rescale[:, None], input_precision="ieee")
        row_max = new_max
    # Avoid 0 / 0 for an empty range. Any other sum is at least 1, the weight of the top score.
    row_sum = tl.maximum(row_sum, 1.0)
    return total / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit
def _prefill(
    out: tl.tensor, q: tl.tensor, tiles: tl.tensor, keys: tl.tensor, values: tl.tensor,
    page_stride: int, page_table: tl.tensor, table_stride: int, req_indices: tl.tensor,
    positions: tl.tensor, window: int, scale: float, heads: tl.constexpr, head_dim: tl.constexpr,
    block_dim: tl.constexpr, group: tl.constexpr, page_tokens: tl.constexpr,
    block_keys: tl.constexpr, block_rows: tl.constexpr,
) -> None:  # fmt: skip
    """Each program computes one query head for one tile of rows."""
    tile, head = tiles + 2 * tl.program_id(0), tl.program_id(1)
    first, count = tl.load(tile), tl.load(tile + 1)
    position = tl.load(positions + first)
    pages = page_table + tl.load(req_indices + first) * table_stride
    i, d = tl.arange(0, block_rows), tl.arange(0, block_dim)[None, :]
    at = ((first + i).to(tl.int64) * heads + head)[:, None] * head_dim + d
    inside = (i[:, None] < count) & (d < head_dim)
    start = tl.maximum(position + 1 - window, 0)
    block = head // group * page_tokens * head_dim
    result, _ = _flash(
        tl.load(q + at, mask=inside, other=0), position + i, start, position + count,
        keys + block, values + block, page_stride, pages, window, scale,
        head_dim, page_tokens, block_keys,
    )  # fmt: skip
    tl.store(out + at, result, mask=inside)


@triton.jit
def _decode(
    partials: tl.tensor, lse: tl.tensor, q: tl.tensor, rows: tl.tensor, keys: tl.tensor,
    values: tl.tensor, page_stride: int, page_table: tl.tensor, table_stride: int,
    req_indices: tl.tensor, positions: tl.tensor, window: int, scale: float, heads: tl.constexpr,
    head_dim: tl.constexpr, block_dim: tl.constexpr, group: tl.constexpr, page_tokens: tl.constexpr,
    block_keys: tl.constexpr, block_group: tl.constexpr,
) -> None:  # fmt: skip
    """Each program covers one part of one row's context, for all query heads of one KV head."""
    index, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    parts = tl.num_programs(2)
    row = tl.load(rows + index)
    position = tl.load(positions + row)
    pages = page_table + tl.load(req_indices + row) * table_stride
    oldest = tl.maximum(position + 1 - window, 0)
    span = tl.cdiv(position + 1 - oldest, parts * block_keys) * block_keys
    start = oldest + part * span
    member, d = tl.arange(0, block_group), tl.arange(0, block_dim)[None, :]
    head, inside = kv_head * group + member, (member[:, None] < group) & (d < head_dim)
    queries = tl.load(
        q + (row.to(tl.int64) * heads + head)[:, None] * head_dim + d, mask=inside, other=0
    )
    block = kv_head * page_tokens * head_dim
    result, part_lse = _flash(
        queries, position + 0 * member, start, tl.minimum(start + span, position + 1),
        keys + block, values + block, page_stride, pages, window, scale,
        head_dim, page_tokens, block_keys,
    )  # fmt: skip
    at = (index * heads + head) * parts + part
    tl.store(partials + at[:, None] * head_dim + d, result, mask=inside)
    tl.store(lse + at, part_lse, mask=member < group)


@triton.jit
def _merge(
    out: tl.tensor, partials: tl.tensor, lse: tl.tensor, rows: tl.tensor,
    parts: tl.constexpr, heads: tl.constexpr, head_dim: tl.constexpr, block_dim: tl.constexpr,
) -> None:  # fmt: skip
    """Each program combines the parts of one row and head, weighted by their log-sum-exps."""
    index, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, block_dim)
    at = (index * heads + head) * parts + tl.arange(0, parts)
    part_lse = tl.load(lse + at)
    weights = tl.exp2(part_lse - tl.max(part_lse))
    results = tl.load(
        partials + at[:, None] * head_dim + d[None, :], mask=d[None, :] < head_dim, other=0
    )
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    row = tl.load(rows + index).to(tl.int64)
    tl.store(out + (row * heads + head) * head_dim + d, merged, mask=d < head_dim)
