"""RoPE and paged attention on the CPU.

A page holds each head's keys transposed, as `[head_dim, page tokens]`, so that both of attention's
matrix products can use `microkernel.multiply`. That function may read a little past the end of a
row of values. The read stays inside the page, because the keys are stored after the values.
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
from lora.kernels.simd.microkernel import multiply
from lora.kernels.simd.vectors import from_bits, store_one, view
from worker.kernels import KEYS, VALUES, AttentionMetadata, RopeParams
from worker.kernels.cpu.rowwise import exp, rms_norm

RUN_ROWS = 8  # The most rows in a run: consecutive rows of a sequence that one task computes


def rope_and_cache(qkv: Tensor, rope: RopeParams, batch: AttentionMetadata, layer: int) -> Tensor:
    kv_heads, _, head_dim = as_array(batch.cache).shape[3:]
    heads = as_array(qkv).reshape(len(as_array(qkv)), -1, head_dim)
    q = np.empty((len(heads), heads.shape[1] - 2 * kv_heads, head_dim), np.float32)
    norms = ABSENT if rope.norms is None else as_array(rope.norms)
    cos_sin = as_array(rope.cos_sin)
    _rope_and_cache(len(q), q, heads, cos_sin, norms, rope.eps, layer, *_tables(batch))
    return as_tensor(q)


def attend(q: Tensor, batch: AttentionMetadata, layer: int, window: int, scale: float) -> Tensor:
    out = np.zeros(as_array(q).shape, np.float32)
    _attend(THREADS, out, as_array(q), window, scale, layer, *_tables(batch))
    return as_tensor(out.reshape(len(out), -1))


def _tables(batch: AttentionMetadata) -> Iterator[Array]:
    return map(as_array, (batch.cache, batch.page_table, batch.req_indices, batch.positions))


@inline
def _block(cache: Array, page: int, layer: int, half: int, head: int) -> int:
    """Return the flat offset in `cache` of one head's keys or values in one page."""
    _, layers, halves, heads, tokens, head_dim = cache.shape
    return int((((page * layers + layer) * halves + half) * heads + head) * tokens * head_dim)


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
    row: int, q: Array, qkv: Array, cos_sin: Array, norms: Array, eps: float, layer: int,
    cache: Array, page_table: Array, req_indices: Array, positions: Array,
) -> None:  # fmt: skip
    rows, heads, head_dim = q.shape
    kv_heads, page_tokens = cache.shape[3], cache.shape[4]
    position = positions[row]
    if position < 0:
        return
    if len(norms):
        for head in range(heads + kv_heads):
            weights = norms[row * len(norms) // rows][head_dim * (head >= heads) :]
            rms_norm(qkv[row, head], qkv[row, head], weights, eps)
    for head in range(heads):
        _rotate(q[row, head], qkv[row, head], cos_sin[position])
    page, place = page_table[req_indices[row], position // page_tokens], position % page_tokens
    for head in range(kv_heads):
        k, v = qkv[row, heads + head], qkv[row, heads + kv_heads + head]
        _rotate(k, k, cos_sin[position])
        keys = view(cache, _block(cache, page, layer, KEYS, head), page_tokens)
        values = view(cache, _block(cache, page, layer, VALUES, head), head_dim)
        for i in range(head_dim):
            store_one(keys, i, place, k[i])
            store_one(values, place, i, v[i])


@inline
def _sort_key(bits: np.int32) -> np.int32:
    """Map a float's bits to an integer that sorts as the float does. The map is its own inverse."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@inline
def _softmax_numerators(scores: Array, scale: np.float32) -> np.float32:
    """Replace `scores` with `exp((scores - max) * scale)`, and return their sum."""
    bits, top, largest = scores.view(np.int32), np.int32(-(2**31)), np.int32(0)
    for i in range(len(scores)):  # Compare as integers, because a float maximum is not vectorised
        top, largest = max(top, _sort_key(bits[i])), max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    peak, total = from_bits(_sort_key(top)), np.float32(0)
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
    counter: Array, out: Array, q: Array, window: int, scale: float, layer: int,
    cache: Array, page_table: Array, req_indices: Array, positions: Array,
) -> None:  # fmt: skip
    """Run tasks until none is left. A task is one KV head for one run of rows.

    The rows of a run share each read of a key or value. There is a task number for every row, and
    those of rows that do not start a run are skipped.
    """
    rows, heads, head_dim = q.shape
    kv_heads, page_tokens = cache.shape[3], cache.shape[4]
    if counter[0] >= rows * kv_heads:  # No task is left, so skip allocating the scratch arrays
        return
    group = heads // kv_heads
    queries = np.empty((RUN_ROWS * group, head_dim), np.float32)
    weighted = np.empty_like(queries)
    # An odd page count keeps the rows of `scores` from mapping to the same CPU cache sets.
    pages_across = (positions.max() // page_tokens + 1) | 1
    scores = np.empty((len(queries), pages_across * page_tokens), np.float32)
    totals = np.empty(len(queries), np.float32)
    while True:
        task = next_task(counter)
        if task >= rows * kv_heads:
            return
        head, row, run = task // rows, task % rows, 1
        position, pages = positions[row], page_table[req_indices[row]]
        if position < 0 or _continues_run(row, req_indices, positions):
            continue
        while _continues_run(row + run, req_indices, positions):
            run += 1
        count, start, end = run * group, max(0, position + 1 - window), position + run
        for i in range(count):
            for k in range(head_dim):
                queries[i, k], weighted[i, k] = q[row + i // group, head * group + i % group, k], 0
        _score(scores, queries, count, start, end, cache, pages, layer, head)
        for i in range(count):
            query_end = position + i // group + 1
            query_start = max(0, query_end - window)
            totals[i] = _softmax_numerators(scores[i, query_start:query_end], np.float32(scale))
            scores[i, start:query_start] = scores[i, query_end:end] = 0
        _sum_values(weighted, scores, count, start, end, cache, pages, layer, head)
        for i in range(count):
            for k in range(head_dim):
                out[row + i // group, head * group + i % group, k] = weighted[i, k] / totals[i]


@inline
def _score(
    scores: Array, queries: Array, count: int, start: int, end: int, cache: Array, pages: Array,
    layer: int, head: int,
) -> None:  # fmt: skip
    """Write the scores of `count` queries for each page that overlaps positions `start:end`."""
    page_tokens, head_dim = cache.shape[4:]
    last = (end - 1) // page_tokens
    for index in range(start // page_tokens, last + 1):
        at = _block(cache, pages[index], layer, KEYS, head)
        ahead = _block(cache, pages[min(index + 1, last)], layer, KEYS, head) - at
        out = view(scores, index * page_tokens, scores.shape[1])
        keys = view(cache, at, page_tokens)
        multiply(out, view(queries, 0, head_dim), keys, count, head_dim, page_tokens, False, ahead)


@inline
def _sum_values(
    out: Array, scores: Array, count: int, start: int, end: int, cache: Array, pages: Array,
    layer: int, head: int,
) -> None:  # fmt: skip
    """Add the values at positions `start:end`, weighted by `scores`, to `count` rows of `out`."""
    page_tokens, head_dim = cache.shape[4:]
    last = (end - 1) // page_tokens
    for index in range(start // page_tokens, last + 1):
        low, high = max(start, index * page_tokens), min(end, (index + 1) * page_tokens)
        at = _block(cache, pages[index], layer, VALUES, head)
        ahead = _block(cache, pages[min(index + 1, last)], layer, VALUES, head) - at
        weights = view(scores, low, scores.shape[1])
        values = view(cache, at + low % page_tokens * head_dim, head_dim)
        multiply(view(out, 0, head_dim), weights, values, count, high - low, head_dim, True, ahead)
