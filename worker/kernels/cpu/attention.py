"""RoPE and paged attention on the CPU.

A block holds each head's keys transposed, as `[head_dim, tokens]`, so that both of attention's
matrix products can use `microkernel.multiply`. That function may read a little past the end of a
row of values. The read stays inside the block, because the keys are stored after the values.

A latent cache has only one matrix for both, so it is stored as values are.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from lora.kernels.simd.float16 import INFINITY
from lora.kernels.simd.jit import (
    ABSENT,
    THREADS,
    Array,
    as_array,
    as_tensor,
    inline,
    next_task,
    serial,
    task_counter,
    threaded,
)
from lora.kernels.simd.microkernel import add_dots, multiply
from lora.kernels.simd.vectors import from_bits, store_one, view
from worker.kernels import KEYS, VALUES, AttentionMetadata, AttentionParams, RopeParams
from worker.kernels.cpu.rowwise import exp, rms_norm, sigmoid

RUN_ROWS = 8  # The most rows in a run: consecutive rows of a sequence that one task computes
NO_SINKS, NO_LOOKAHEAD = np.empty(0, np.float32), np.empty(0, np.int32)
NO_SINK = np.float32(-1e30)  # A score that gets no weight. With fastmath, -inf is undefined


def rope_and_cache(
    qkv: Tensor, rope: RopeParams, batch: AttentionMetadata, layer: int | None
) -> Tensor:
    _, halves, kv_heads, _, head_dim = as_array(batch.cache).shape
    heads = as_array(qkv).reshape(len(as_array(qkv)), -1, head_dim)
    q_heads = heads.shape[1] - (0 if layer is None else halves * kv_heads)
    q = np.empty((len(heads), q_heads, head_dim), np.float32)
    norms = ABSENT if rope.norms is None else as_array(rope.norms)
    angles = as_array(rope.cos_sin), as_array(batch.rope_positions)
    _rope_and_cache(len(q), q, heads, *angles, norms, rope.eps, layer or 0, *_tables(batch))
    return as_tensor(q)


def attend(q: Tensor, batch: AttentionMetadata, params: AttentionParams) -> Tensor:
    out = np.zeros(as_array(q).shape, np.float32)
    sinks = NO_SINKS if params.sinks is None else as_array(params.sinks)
    lookahead = as_array(batch.lookahead) if params.looks_ahead else NO_LOOKAHEAD
    softmax = params.window, lookahead, params.scale, params.soft_cap, sinks
    _attend(THREADS, out, as_array(q), *softmax, params.layer, *_tables(batch))
    values = np.ascontiguousarray(out[:, :, params.value_start :]) if params.value_start else out
    return as_tensor(values.reshape(len(out), -1))


def _tables(batch: AttentionMetadata) -> Iterator[Array]:
    return map(as_array, (batch.cache, batch.block_table, batch.req_indices, batch.positions))


@inline
def _offset(cache: Array, block: int, half: int, head: int) -> int:
    """Return the flat offset in `cache` of one head's keys or values in one block."""
    _, halves, heads, tokens, head_dim = cache.shape
    return int(((block * halves + half % halves) * heads + head) * tokens * head_dim)


@inline
def _rotate(out: Array, x: Array, cos_sin: Array) -> None:
    half = len(cos_sin) // 2
    for i in range(half):
        first, second, cos, sin = x[i], x[half + i], cos_sin[i], cos_sin[half + i]
        out[i], out[half + i] = first * cos - second * sin, second * cos + first * sin
    for i in range(2 * half, len(x)):
        out[i] = x[i]


@threaded
def _rope_and_cache(rows: int, *arguments: Any) -> None:
    if rows == 1:
        _store_row(0, *arguments)
    else:
        for row in prange(rows):
            _store_row(np.int64(row), *arguments)


@serial
def _store_row(
    row: int, q: Array, qkv: Array, cos_sin: Array, rope_positions: Array, norms: Array, eps: float,
    layer: int, cache: Array, block_table: Array, req_indices: Array, positions: Array,
) -> None:  # fmt: skip
    rows, heads, head_dim = q.shape
    halves, block_tokens = cache.shape[1], cache.shape[3]
    position, kv_heads = positions[row], (qkv.shape[1] - heads) // halves
    if position < 0:
        return
    if len(norms):
        for head in range(heads + kv_heads):
            weights = norms[row * len(norms) // rows][head_dim * (head >= heads) :]
            rms_norm(qkv[row, head], qkv[row, head], weights, eps)
    angles = cos_sin[rope_positions[row]]
    for head in range(heads):
        _rotate(q[row, head], qkv[row, head], angles)
    block = block_table[req_indices[row], position // block_tokens] + layer
    place = position % block_tokens
    for head in range(kv_heads):
        k, v = qkv[row, heads + head], qkv[row, heads + (halves - 1) * kv_heads + head]
        _rotate(k, k, angles)
        values = view(cache, _offset(cache, block, VALUES, head), head_dim)
        for i in range(head_dim):
            store_one(values, place, i, v[i])
        keys = view(cache, _offset(cache, block, KEYS, head), block_tokens)
        for i in range(head_dim if halves == 2 else 0):
            store_one(keys, i, place, k[i])


@inline
def _sort_key(bits: np.int32) -> np.int32:
    """Map a float's bits to an integer that sorts as the float does. The map is its own inverse."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@inline
def _capped(score: np.float32, cap: np.float32) -> np.float32:
    """`cap * tanh(score / cap)`, in a form that can be vectorised."""
    return np.float32(cap * (np.float32(2) * sigmoid(np.float32(2) * score / cap) - np.float32(1)))


@inline
def _softmax_numerators(
    scores: Array, scale: np.float32, cap: np.float32, sink: np.float32
) -> np.float32:
    """Scale and cap `scores`, replace them with `exp(score - max)`, and return the denominator."""
    bits, top, largest = scores.view(np.int32), np.int32(-(2**31)), np.int32(0)
    for i in range(len(scores)):  # Compare as integers, because a float maximum is not vectorised
        top, largest = max(top, _sort_key(bits[i])), max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    peak = from_bits(_sort_key(top))
    if cap:
        for i in range(len(scores)):
            scores[i] = _capped(scores[i] * scale, cap)
        peak, scale = _capped(peak * scale, cap), np.float32(1)
    peak = max(peak, sink / scale)
    total = exp(sink - peak * scale)
    for i in range(len(scores)):
        scores[i] = exp((scores[i] - peak) * scale)
        total += scores[i]
    # With fastmath, an infinite or NaN score from an overflowed key would get a finite weight. So
    # the first weight becomes a NaN, with no low bits that rounding to bfloat16 could carry over.
    bits[0] = np.int32(INFINITY | 1 << 22) if largest >= INFINITY else bits[0]
    return total


@inline
def _continues_run(row: int, req_indices: Array, positions: Array) -> bool:
    """Return whether a row belongs to the same run as the previous row."""
    if not 0 < row < len(positions) or positions[row] % RUN_ROWS == 0:
        return False
    return bool(
        req_indices[row] == req_indices[row - 1] and positions[row] == positions[row - 1] + 1
    )


@threaded
def _attend(threads: int, *arguments: Any) -> None:
    counter = task_counter()
    for _ in prange(threads):
        _attend_tasks(counter, *arguments)


@serial
def _attend_tasks(
    counter: Array, out: Array, q: Array, window: int, lookahead: Array, scale: float,
    soft_cap: float, sinks: Array, layer: int, cache: Array, block_table: Array, req_indices: Array,
    positions: Array,
) -> None:  # fmt: skip
    """Run tasks until none is left. A task is one KV head for one run of rows.

    The rows of a run share each read of a key or value. There is a task number for every row, and
    those of rows that do not start a run are skipped.
    """
    rows, heads, head_dim = q.shape
    kv_heads, block_tokens = cache.shape[2], cache.shape[3]
    if counter[0] >= rows * kv_heads:  # No task is left, so skip allocating the scratch arrays
        return
    group = heads // kv_heads
    queries = np.empty((RUN_ROWS * group, head_dim), np.float32)
    weighted = np.empty_like(queries)
    # An odd block count keeps the rows of `scores` from mapping to the same CPU cache sets.
    blocks_across = (positions.max() // block_tokens + 1) | 1
    scores = np.empty((len(queries), blocks_across * block_tokens), np.float32)
    totals = np.empty(len(queries), np.float32)
    while True:
        task = next_task(counter)
        if task >= rows * kv_heads:
            return
        head, row, run = task // rows, task % rows, 1
        position, blocks = positions[row], block_table[req_indices[row]]
        if position < 0 or _continues_run(row, req_indices, positions):
            continue
        while _continues_run(row + run, req_indices, positions):
            run += 1
        count, start, end = run * group, max(0, position + 1 - window), position + run
        end += lookahead[row + run - 1] if len(lookahead) else 0
        for i in range(count):
            for k in range(head_dim):
                queries[i, k], weighted[i, k] = q[row + i // group, head * group + i % group, k], 0
        if cache.shape[1] == 1:
            _score_latents(scores, queries, count, start, end, cache, blocks, layer)
        else:
            _score(scores, queries, count, start, end, cache, blocks, layer, head)
        for i in range(count):
            query_end = position + i // group + 1
            query_start = max(0, query_end - window)
            query_end += lookahead[row + i // group] if len(lookahead) else 0
            sink = sinks[head * group + i % group] if len(sinks) else NO_SINK
            totals[i] = _softmax_numerators(
                scores[i, query_start:query_end], np.float32(scale), np.float32(soft_cap), sink
            )
            scores[i, start:query_start] = scores[i, query_end:end] = 0
        _sum_values(weighted, scores, count, start, end, cache, blocks, layer, head)
        for i in range(count):
            for k in range(head_dim):
                out[row + i // group, head * group + i % group, k] = weighted[i, k] / totals[i]


@inline
def _score(
    scores: Array, queries: Array, count: int, start: int, end: int, cache: Array, blocks: Array,
    layer: int, head: int,
) -> None:  # fmt: skip
    """Write the scores of `count` queries for each block that overlaps positions `start:end`."""
    tokens, head_dim = cache.shape[3:]
    last = (end - 1) // tokens
    for index in range(start // tokens, last + 1):
        at = _offset(cache, blocks[index] + layer, KEYS, head)
        ahead = _offset(cache, blocks[min(index + 1, last)] + layer, KEYS, head) - at
        out, keys = view(scores, index * tokens, scores.shape[1]), view(cache, at, tokens)
        multiply(out, view(queries, 0, head_dim), keys, count, head_dim, tokens, False, ahead)


@inline
def _score_latents(
    scores: Array, queries: Array, count: int, start: int, end: int, cache: Array, blocks: Array,
    layer: int,
) -> None:  # fmt: skip
    """Like `_score`, for a latent cache."""
    tokens, head_dim = cache.shape[3:]
    scores[:count, start:end] = 0
    for index in range(start // tokens, (end - 1) // tokens + 1):
        low, high = max(start, index * tokens), min(end, (index + 1) * tokens)
        at = _offset(cache, blocks[index] + layer, KEYS, 0) + low % tokens * head_dim
        out, keys = view(scores, low, scores.shape[1]), view(cache, at, head_dim)
        add_dots(out, view(queries, 0, head_dim), keys, count, head_dim, high - low)


@inline
def _sum_values(
    out: Array, scores: Array, count: int, start: int, end: int, cache: Array, blocks: Array,
    layer: int, head: int,
) -> None:  # fmt: skip
    """Add the values at positions `start:end`, weighted by `scores`, to `count` rows of `out`."""
    tokens, head_dim = cache.shape[3:]
    last = (end - 1) // tokens
    for index in range(start // tokens, last + 1):
        low, high = max(start, index * tokens), min(end, (index + 1) * tokens)
        at = _offset(cache, blocks[index] + layer, VALUES, head)
        ahead = _offset(cache, blocks[min(index + 1, last)] + layer, VALUES, head) - at
        weights = view(scores, low, scores.shape[1])
        values = view(cache, at + low % tokens * head_dim, head_dim)
        multiply(view(out, 0, head_dim), weights, values, count, high - low, head_dim, True, ahead)
