"""Paged attention in Triton.

Prefill runs FlashAttention on tiles of queries. Decode splits a long context into parts that run in
parallel and then merges them, as Flash-Decoding does.

In a latent cache, a key is `value_start` rotary features and then the value. Those two parts are
multiplied separately, since a block's width must be a power of two, and 64 + 512 is not.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker.kernels import KEYS, PREFILL_ROWS, VALUES, AttentionMetadata, AttentionParams
from worker.kernels.gpu import card
from worker.kernels.gpu.small_floats import load_kv

# The initial running maximum of the scores. With -inf, a fully masked block would give NaN.
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
BLOCK_PARTS = tl.constexpr(16)  # The parts that the merge reads at once


def attend(q: Tensor, batch: AttentionMetadata, params: AttentionParams) -> Tensor:
    (kv_heads, block_tokens, head_dim), cache = batch.cache.shape[2:], batch.cache[params.layer :]
    heads, value_dim = q.shape[1], head_dim - params.value_start
    block_dim, group = _block_size(value_dim), heads // kv_heads
    out, head_bytes = q.new_empty(len(q), heads, value_dim), block_dim * q.element_size()
    context = (
        cache[:, KEYS], cache[:, VALUES], cache.stride(0), batch.block_table,
        batch.block_table.stride(0), batch.req_indices, batch.positions, params.sinks,
        params.window, params.scale,
    )  # fmt: skip
    shape = {"heads": heads, "value_dim": value_dim, "block_dim": block_dim}
    # Wide or float32 heads use fewer keys, rows and stages, to stay within shared memory.
    tiling = {
        "group": group, "value_start": params.value_start, "soft_cap": params.soft_cap,
        "block_rotary": params.value_start and _block_size(params.value_start),
        "block_tokens": block_tokens, "block_keys": max(16, min(64, 16384 // head_bytes)),
    }  # fmt: skip
    is_wide, most_stages = (
        block_dim > 256,
        3 if head_bytes <= 512 else 2 if head_bytes <= 1024 else 1,
    )
    if tiles := len(batch.prefill_tiles):
        is_large = card.generation() in (card.HOPPER, card.BLACKWELL) and head_bytes <= 256
        block_rows = 128 if is_large else 64 if head_bytes <= 512 else 16 if is_wide else 32
        _prefill[heads, PREFILL_ROWS // block_rows, tiles](
            out, q, batch.prefill_tiles, batch.lookahead if params.looks_ahead else None, *context,
            **shape, **tiling, block_rows=block_rows,
            num_warps=8 if is_large or is_wide else 4, num_stages=min(2, most_stages),
        )  # fmt: skip
    if spans := len(batch.decode_spans):
        partials = q.new_empty((spans, heads, value_dim), dtype=torch.float32)
        lse = q.new_empty((spans, heads), dtype=torch.float32)
        block_group = 16 if is_wide else _block_size(group)
        _decode[spans, kv_heads, triton.cdiv(group, block_group)](
            out, partials, lse, q, batch.decode_spans, *context, **shape, **tiling,
            block_group=block_group, num_warps=8 if is_wide else 4, num_stages=most_stages,
        )  # fmt: skip
        _merge[spans, heads](out, partials, lse, batch.decode_spans, **shape, num_warps=1 + is_wide)
    return out.flatten(1)


def _block_size(size: int) -> int:
    return int(max(16, triton.next_power_of_2(size)))


@triton.jit
def _load_queries(
    q: tl.tensor, index: tl.tensor, real: tl.tensor, value_start: tl.constexpr,
    value_dim: tl.constexpr, block_rotary: tl.constexpr, block_dim: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the features from `value_start` on, and any before it, of the heads at `index`."""
    starts, d = q + index[:, None] * (value_start + value_dim), tl.arange(0, block_dim)[None, :]
    main = tl.load(starts + value_start + d, mask=real[:, None] & (d < value_dim), other=0)
    rotary = main
    if value_start > 0:
        r = tl.arange(0, block_rotary)[None, :]
        rotary = tl.load(starts + r, mask=real[:, None] & (r < value_start), other=0)
    return main, rotary


@triton.jit
def _initial_state(
    q: tl.tensor, sinks: tl.tensor, head: tl.tensor, has_sink: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return an online softmax's state: each query's top score, weight sum and weighted values."""
    row_max, row_sum = tl.full(head.shape, LOWEST, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        row_max = tl.load(sinks + head, mask=has_sink, other=LOWEST) * LOG2_E
        row_sum += has_sink.to(tl.float32)
    return row_max, row_sum, tl.zeros(q.shape, tl.float32)


@triton.jit
def _flash(
    state: tl.tuple, q: tl.tensor, q_rotary: tl.tensor, q_positions: tl.tensor, ahead: tl.tensor,
    start: tl.tensor, end: tl.tensor, keys: tl.tensor, values: tl.tensor, cache_stride: int,
    blocks: tl.tensor, window: int, scale: float, soft_cap: tl.constexpr, value_start: tl.constexpr,
    value_dim: tl.constexpr, block_tokens: tl.constexpr, block_keys: tl.constexpr,
    masked: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Add the positions `start:end` to the softmax `state` of a block of queries.

    Unless `masked`, they must be whole blocks that every query sees. Otherwise a query also sees
    its `ahead` later positions. Exponentials are in base 2.
    """
    row_max, row_sum, total = state
    d = tl.arange(0, q.shape[1])[None, :]
    for first in range(start, end, block_keys):
        t = first + tl.arange(0, block_keys)
        # A reused block may hold NaN past `end`, so mask the loads as well as the scores.
        is_written = t < end if masked else tl.full((block_keys,), True, tl.int1)
        block = tl.load(blocks + t // block_tokens, mask=is_written, other=0).to(tl.int64)
        at = (block * cache_stride + t % block_tokens * (value_start + value_dim))[:, None]
        k = load_kv(keys + at + value_start + d, is_written[:, None] & (d < value_dim), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if value_start > 0:
            r = tl.arange(0, q_rotary.shape[1])[None, :]
            k_rotary = load_kv(keys + at + r, is_written[:, None] & (r < value_start), q.dtype)
            scores, v = tl.dot(q_rotary, tl.trans(k_rotary), scores, input_precision="ieee"), k
        else:
            v = load_kv(values + at + d, is_written[:, None] & (d < value_dim), q.dtype)
        if soft_cap > 0:  # tanh(x) is 2 * sigmoid(2 * x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if masked:
            distance = q_positions[:, None] - t[None, :]
            visible = (distance >= -ahead) & (distance < window) & is_written[None, :]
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
    out: tl.tensor, q: tl.tensor, tiles: tl.tensor, lookahead: tl.tensor, keys: tl.tensor,
    values: tl.tensor,
    cache_stride: int, block_table: tl.tensor, table_stride: int, req_indices: tl.tensor,
    positions: tl.tensor, sinks: tl.tensor, window: int, scale: float, heads: tl.constexpr,
    value_dim: tl.constexpr, block_dim: tl.constexpr, group: tl.constexpr,
    value_start: tl.constexpr, soft_cap: tl.constexpr, block_rotary: tl.constexpr,
    block_tokens: tl.constexpr, block_keys: tl.constexpr, block_rows: tl.constexpr,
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
    blocks = block_table + tl.load(req_indices + first) * table_stride
    i, d = tl.arange(0, block_rows), tl.arange(0, block_dim)[None, :]
    own = first.to(tl.int64) * heads + head  # the first row's head; later rows' are `heads` apart
    queries, rotary = _load_queries(
        q + own * (value_start + value_dim), i * heads, i < count, value_start, value_dim,
        block_rotary, block_dim,
    )  # fmt: skip
    # Only two edges need masks: that of the sliding window, and the causal diagonal.
    start, end = tl.maximum(position + 1 - window, 0), position + count
    inner_start = start + tl.cdiv(tl.maximum(end - window - start, 0), block_keys) * block_keys
    inner_end = inner_start + tl.maximum(position + 1 - inner_start, 0) // block_keys * block_keys
    ahead, last = 0, end
    if lookahead is not None:
        ahead = tl.load(lookahead + first + i, mask=i < count, other=0)[:, None]
        last += tl.load(lookahead + first + count - 1)
    bounds = start, tl.minimum(inner_start, end), tl.minimum(inner_end, end), last
    offset = head // group * block_tokens * (value_start + value_dim)
    state = _initial_state(queries, sinks, head + 0 * i, i < count)
    for edge in tl.static_range(3):
        state = _flash(
            state, queries, rotary, position + i, ahead, bounds[edge], bounds[edge + 1],
            keys + offset, values + offset, cache_stride, blocks, window, scale, soft_cap,
            value_start, value_dim, block_tokens, block_keys, masked=edge != 1,
        )  # fmt: skip
    result, _ = _result(state)
    inside = (i[:, None] < count) & (d < value_dim)
    tl.store(out + own * value_dim + (i[:, None] * heads * value_dim + d), result, mask=inside)


@triton.jit(do_not_specialize=["table_stride", "window"])
def _decode(
    out: tl.tensor, partials: tl.tensor, lse: tl.tensor, q: tl.tensor, spans: tl.tensor,
    keys: tl.tensor, values: tl.tensor, cache_stride: int, block_table: tl.tensor,
    table_stride: int, req_indices: tl.tensor, positions: tl.tensor, sinks: tl.tensor, window: int,
    scale: float, heads: tl.constexpr, value_dim: tl.constexpr, block_dim: tl.constexpr,
    group: tl.constexpr, value_start: tl.constexpr, soft_cap: tl.constexpr,
    block_rotary: tl.constexpr, block_tokens: tl.constexpr, block_keys: tl.constexpr,
    block_group: tl.constexpr,
) -> None:  # fmt: skip
    """Each program covers one part of one row's context, for `block_group` heads of one KV head.

    A context of one part goes straight to `out`, and the merge skips it.
    """
    index, kv_head = tl.program_id(0), tl.program_id(1)
    span = spans + 3 * index
    row, part, parts = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    if parts == 0:
        return
    position = tl.load(positions + row)
    blocks = block_table + tl.load(req_indices + row) * table_stride
    oldest = tl.maximum(position + 1 - window, 0)
    length = tl.cdiv(position + 1 - oldest, parts * block_keys) * block_keys
    start = oldest + part * length
    member = tl.program_id(2) * block_group + tl.arange(0, block_group)
    head, real, d = kv_head * group + member, member < group, tl.arange(0, block_dim)[None, :]
    own, inside = row.to(tl.int64) * heads + head, real[:, None] & (d < value_dim)
    queries, rotary = _load_queries(q, own, real, value_start, value_dim, block_rotary, block_dim)
    offset = kv_head * block_tokens * (value_start + value_dim)
    # Only the first part has the sink, or the merge would count it several times.
    state = _flash(
        _initial_state(queries, sinks, head, real & (part == 0)), queries, rotary,
        position + 0 * member, 0, start, tl.minimum(start + length, position + 1), keys + offset,
        values + offset, cache_stride, blocks, window, scale, soft_cap, value_start, value_dim,
        block_tokens, block_keys, masked=True,
    )  # fmt: skip
    result, part_lse = _result(state)
    if parts == 1:
        tl.store(out + own[:, None] * value_dim + d, result, mask=inside)
    else:
        tl.store(partials + (index * heads + head)[:, None] * value_dim + d, result, mask=inside)
        tl.store(lse + index * heads + head, part_lse, mask=real)


@triton.jit
def _merge(
    out: tl.tensor, partials: tl.tensor, lse: tl.tensor, spans: tl.tensor, heads: tl.constexpr,
    value_dim: tl.constexpr, block_dim: tl.constexpr,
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
        at, inside = (index + part) * heads + head, (part[:, None] < parts) & (d < value_dim)
        part_lse = tl.load(lse + at, mask=part < parts, other=LOWEST)
        results = tl.load(partials + at[:, None] * value_dim + d, mask=inside, other=0)
        new_top = tl.maximum(top, tl.max(part_lse))
        weights, rescale = tl.exp2(part_lse - new_top), tl.exp2(top - new_top)
        total = total * rescale + tl.sum(results * weights[:, None], 0)
        top, weight_sum = new_top, weight_sum * rescale + tl.sum(weights)
    row = tl.load(span).to(tl.int64)
    tl.store(out + (row * heads + head) * value_dim + d, total / weight_sum, mask=d < value_dim)
