"""Paged attention in Triton.

Prefill runs FlashAttention on tiles of queries. Decode splits a long context into parts that run in
parallel and then merges them, as Flash-Decoding does.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kernels import KEYS, PREFILL_ROWS, VALUES, AttentionMetadata
from worker.kernels.gpu import card
from worker.kernels.gpu.small_floats import load_kv

# The initial running maximum of the scores. With -inf, a fully masked block would give NaN.
LOWEST = tl.constexpr(-1e30)
BLOCK_PARTS = tl.constexpr(16)  # The parts that the merge reads at once


def attend(q: Tensor, batch: AttentionMetadata, layer: int, window: int, scale: float) -> Tensor:
    kv_heads, page_tokens, head_dim = batch.cache.shape[3:]
    heads, block_dim = q.shape[1], max(16, triton.next_power_of_2(head_dim))
    out, head_bytes = torch.empty_like(q), block_dim * q.element_size()
    context = (
        batch.cache[:, layer, KEYS], batch.cache[:, layer, VALUES], batch.cache.stride(0),
        batch.page_table, batch.page_table.stride(0), batch.req_indices, batch.positions,
        window, scale * math.log2(math.e),
    )  # fmt: skip
    shape = {"heads": heads, "head_dim": head_dim, "block_dim": block_dim}
    # Wide or float32 heads use fewer keys and rows per block, to stay within shared memory.
    block_keys = max(16, min(64, 16384 // head_bytes))
    paging = {"group": heads // kv_heads, "page_tokens": page_tokens, "block_keys": block_keys}
    if tiles := len(batch.prefill_tiles):
        is_large = card.generation() in (card.HOPPER, card.BLACKWELL) and head_bytes <= 256
        block_rows = 128 if is_large else 64 if head_bytes <= 512 else 32
        _prefill[heads, PREFILL_ROWS // block_rows, tiles](
            out, q, batch.prefill_tiles, *context, **shape, **paging,
            block_rows=block_rows, num_warps=8 if is_large else 4, num_stages=2,
        )  # fmt: skip
    if spans := len(batch.decode_spans):
        partials = q.new_empty((spans, heads, head_dim), dtype=torch.float32)
        lse = q.new_empty((spans, heads), dtype=torch.float32)
        _decode[spans, kv_heads](
            out, partials, lse, q, batch.decode_spans, *context, **shape, **paging,
            block_group=max(16, triton.next_power_of_2(heads // kv_heads)), num_stages=3,
        )  # fmt: skip
        _merge[spans, heads](out, partials, lse, batch.decode_spans, **shape, num_warps=1)
    return out.flatten(1)


@triton.jit
def _initial_state(q: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return an online softmax's state: each query's top score, weight sum and weighted values."""
    row_max = tl.full((q.shape[0],), LOWEST, tl.float32)
    return row_max, tl.zeros((q.shape[0],), tl.float32), tl.zeros(q.shape, tl.float32)


@triton.jit
def _flash(
    state: tl.tuple, q: tl.tensor, q_positions: tl.tensor, start: tl.tensor, end: tl.tensor,
    keys: tl.tensor, values: tl.tensor, page_stride: int, pages: tl.tensor, window: int,
    scale: float, head_dim: tl.constexpr, page_tokens: tl.constexpr, block_keys: tl.constexpr,
    masked: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Add the positions `start:end` to the softmax `state` of a block of queries.

    Unless `masked`, they must be whole blocks that every query sees. `scale` must include the
    factor log2(e), because the exponentials are in base 2.
    """
    row_max, row_sum, total = state
    d = tl.arange(0, q.shape[1])[None, :]
    for first in range(start, end, block_keys):
        t = first + tl.arange(0, block_keys)
        # A reused page may hold NaN past `end`, so mask the loads as well as the scores.
        is_written = t < end if masked else tl.full((block_keys,), True, tl.int1)
        page = tl.load(pages + t // page_tokens, mask=is_written, other=0).to(tl.int64)
        at = (page * page_stride + t % page_tokens * head_dim)[:, None] + d
        k = load_kv(keys + at, is_written[:, None] & (d < head_dim), q.dtype)
        v = load_kv(values + at, is_written[:, None] & (d < head_dim), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if masked:
            distance = q_positions[:, None] - t[None, :]
            visible = (distance >= 0) & (distance < window) & is_written[None, :]
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * rescale[:, None], input_precision="ieee")
        row_max = new_max
    return row_max, row_sum, total


@triton.jit
def _result(state: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return the attention output, and each query's log-sum-exp (LSE) in base 2."""
    row_max, row_sum, total = state
    # Avoid 0 / 0 for an empty range. Any other sum is at least 1, the weight of the top score.
    row_sum = tl.maximum(row_sum, 1.0)
    return total / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit(do_not_specialize=["table_stride", "window"])
def _prefill(
    out: tl.tensor, q: tl.tensor, tiles: tl.tensor, keys: tl.tensor, values: tl.tensor,
    page_stride: int, page_table: tl.tensor, table_stride: int, req_indices: tl.tensor,
    positions: tl.tensor, window: int, scale: float, heads: tl.constexpr, head_dim: tl.constexpr,
    block_dim: tl.constexpr, group: tl.constexpr, page_tokens: tl.constexpr,
    block_keys: tl.constexpr, block_rows: tl.constexpr,
) -> None:  # fmt: skip
    """Each program computes one query head for `block_rows` rows of a tile.

    Tiles are the grid's last dimension, so they start in the order of their table.
    """
    head, skipped = tl.program_id(0), tl.program_id(1) * block_rows
    tile = tiles + 2 * tl.program_id(2)
    first, count = tl.load(tile) + skipped, tl.minimum(tl.load(tile + 1) - skipped, block_rows)
    if count <= 0:
        return
    position = tl.load(positions + first)
    pages = page_table + tl.load(req_indices + first) * table_stride
    i, d = tl.arange(0, block_rows), tl.arange(0, block_dim)[None, :]
    at = ((first + i).to(tl.int64) * heads + head)[:, None] * head_dim + d
    inside = (i[:, None] < count) & (d < head_dim)
    queries = tl.load(q + at, mask=inside, other=0)
    # Only two edges need masks: that of the sliding window, and the causal diagonal.
    start, end = tl.maximum(position + 1 - window, 0), position + count
    inner_start = start + tl.cdiv(tl.maximum(end - window - start, 0), block_keys) * block_keys
    inner_end = inner_start + tl.maximum(position + 1 - inner_start, 0) // block_keys * block_keys
    bounds = start, tl.minimum(inner_start, end), tl.minimum(inner_end, end), end
    block, state = head // group * page_tokens * head_dim, _initial_state(queries)
    for edge in tl.static_range(3):
        state = _flash(
            state, queries, position + i, bounds[edge], bounds[edge + 1], keys + block,
            values + block, page_stride, pages, window, scale, head_dim, page_tokens, block_keys,
            masked=edge != 1,
        )  # fmt: skip
    result, _ = _result(state)
    tl.store(out + at, result, mask=inside)


@triton.jit(do_not_specialize=["table_stride", "window"])
def _decode(
    out: tl.tensor, partials: tl.tensor, lse: tl.tensor, q: tl.tensor, spans: tl.tensor,
    keys: tl.tensor, values: tl.tensor, page_stride: int, page_table: tl.tensor, table_stride: int,
    req_indices: tl.tensor, positions: tl.tensor, window: int, scale: float, heads: tl.constexpr,
    head_dim: tl.constexpr, block_dim: tl.constexpr, group: tl.constexpr, page_tokens: tl.constexpr,
    block_keys: tl.constexpr, block_group: tl.constexpr,
) -> None:  # fmt: skip
    """Each program covers one part of one row's context, for all query heads of one KV head.

    A context of one part goes straight to `out`, and the merge skips it.
    """
    index, kv_head = tl.program_id(0), tl.program_id(1)
    span = spans + 3 * index
    row, part, parts = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    if parts == 0:
        return
    position = tl.load(positions + row)
    pages = page_table + tl.load(req_indices + row) * table_stride
    oldest = tl.maximum(position + 1 - window, 0)
    length = tl.cdiv(position + 1 - oldest, parts * block_keys) * block_keys
    start = oldest + part * length
    member, d = tl.arange(0, block_group), tl.arange(0, block_dim)[None, :]
    head, inside = kv_head * group + member, (member[:, None] < group) & (d < head_dim)
    at = (row.to(tl.int64) * heads + head)[:, None] * head_dim + d
    queries, block = tl.load(q + at, mask=inside, other=0), kv_head * page_tokens * head_dim
    state = _flash(
        _initial_state(queries), queries, position + 0 * member, start,
        tl.minimum(start + length, position + 1), keys + block, values + block, page_stride, pages,
        window, scale, head_dim, page_tokens, block_keys, masked=True,
    )  # fmt: skip
    result, part_lse = _result(state)
    if parts == 1:
        tl.store(out + at, result, mask=inside)
    else:
        tl.store(partials + (index * heads + head)[:, None] * head_dim + d, result, mask=inside)
        tl.store(lse + index * heads + head, part_lse, mask=member < group)


@triton.jit
def _merge(
    out: tl.tensor, partials: tl.tensor, lse: tl.tensor, spans: tl.tensor, heads: tl.constexpr,
    head_dim: tl.constexpr, block_dim: tl.constexpr,
) -> None:  # fmt: skip
    """The program of a row's first part combines one head's parts, weighted by their LSEs."""
    index, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, block_dim)
    span = spans + 3 * index
    parts = tl.load(span + 2)
    if (parts < 2) | (tl.load(span + 1) > 0):
        return
    top, weight_sum = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    total = tl.zeros((block_dim,), tl.float32)
    for first in range(0, parts, BLOCK_PARTS):
        part = first + tl.arange(0, BLOCK_PARTS)
        at, inside = (index + part) * heads + head, (part[:, None] < parts) & (d < head_dim)
        part_lse = tl.load(lse + at, mask=part < parts, other=LOWEST)
        results = tl.load(partials + at[:, None] * head_dim + d, mask=inside, other=0)
        new_top = tl.maximum(top, tl.max(part_lse))
        weights, rescale = tl.exp2(part_lse - new_top), tl.exp2(top - new_top)
        total = total * rescale + tl.sum(results * weights[:, None], 0)
        top, weight_sum = new_top, weight_sum * rescale + tl.sum(weights)
    row = tl.load(span).to(tl.int64)
    tl.store(out + (row * heads + head) * head_dim + d, total / weight_sum, mask=d < head_dim)
