"""RoPE and paged attention.

A page holds each head's keys transposed, as `[head width, page tokens]`, so that both of
attention's products are the tiled one. A row of values may be read a little past its end, which
stays inside the page because the keys follow.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lora.kernels.microkernel import multiply
from lora.kernels.simd import (
    Array,
    as_array,
    inline,
    next_task,
    serial,
    store_one,
    team,
    threaded,
    view,
)
from worker.kernels import KEYS, VALUES, Rotation, Sequences
from worker.kernels.cpu.rowwise import exp, rms_norm

NO_NORMS = np.empty((0, 0), np.float32)


def rotate_and_store(qkv: Tensor, rotation: Rotation, batch: Sequences, layer: int) -> Tensor:
    kv_heads, _, width = batch.cache.shape[3:]
    heads = qkv.numpy().reshape(qkv.shape[0], -1, width)
    q = torch.empty(len(heads), heads.shape[1] - 2 * kv_heads, width)
    norms = NO_NORMS if rotation.norms is None else rotation.norms.numpy()
    cos_sin = rotation.cos_sin.numpy()
    _rotate_and_store(q.numpy(), heads, cos_sin, norms, rotation.eps, layer, *_tables(batch))
    return q


def attend(q: Tensor, batch: Sequences, layer: int, window: int, scale: float) -> Tensor:
    out = np.zeros(q.shape, np.float32)
    _attend(*team(), out, q.numpy(), window, np.float32(scale), layer, *_tables(batch))
    return torch.from_numpy(out.reshape(len(out), -1))


def _tables(batch: Sequences) -> tuple[Array, Array, Array, Array]:
    return (
        as_array(batch.cache),
        batch.page_table.numpy(),
        batch.seats.numpy(),
        batch.positions.numpy(),
    )


@inline
def _block(cache: Array, page: int, layer: int, half: int, head: int) -> int:
    """The flat offset of one head's keys or values in one page."""
    _, layers, halves, heads, tokens, width = cache.shape
    return int((((page * layers + layer) * halves + half) * heads + head) * tokens * width)


@inline
def _rotate(out: Array, x: Array, cos_sin: Array) -> None:
    half = len(cos_sin) // 2
    for i in range(half):
        first, second, cos, sin = x[i], x[half + i], cos_sin[i], cos_sin[half + i]
        out[i], out[half + i] = first * cos - second * sin, second * cos + first * sin
    for i in range(2 * half, len(x)):
        out[i] = x[i]


@threaded
def _rotate_and_store(
    q: Array, qkv: Array, cos_sin: Array, norms: Array, eps: float, layer: int,
    cache: Array, page_table: Array, seats: Array, positions: Array,
) -> None:  # fmt: skip
    rows, heads, width = q.shape
    kv_heads, page_tokens = cache.shape[3], cache.shape[4]
    for row in prange(rows):
        position = positions[row]
        if position < 0:
            continue
        if len(norms):
            for head in range(heads + kv_heads):
                weights = norms[np.int64(row) * len(norms) // rows][width * (head >= heads) :]
                rms_norm(qkv[row, head], qkv[row, head], weights, eps)
        for head in range(heads):
            _rotate(q[row, head], qkv[row, head], cos_sin[position])
        page, place = page_table[seats[row], position // page_tokens], position % page_tokens
        for head in range(kv_heads):
            k, v = qkv[row, heads + head], qkv[row, heads + kv_heads + head]
            _rotate(k, k, cos_sin[position])
            keys = view(cache, _block(cache, page, layer, KEYS, head), page_tokens)
            values = view(cache, _block(cache, page, layer, VALUES, head), width)
            for i in range(width):
                store_one(keys, i, place, k[i])
                store_one(values, place, i, v[i])


@inline
def _softmax(scores: Array, scale: np.float32) -> None:
    peak, mass = scores[0], np.float32(0)
    for i in range(len(scores)):
        peak = max(peak, scores[i])
    for i in range(len(scores)):
        scores[i] = exp((scores[i] - peak) * scale)
        mass += scores[i]
    for i in range(len(scores)):
        scores[i] /= mass


@threaded
def _attend(threads: int, counter: Array, *arguments: Any) -> None:
    for _ in prange(threads):
        _attend_tasks(counter, *arguments)


@serial
def _attend_tasks(
    counter: Array, out: Array, q: Array, window: int, scale: np.float32, layer: int,
    cache: Array, page_table: Array, seats: Array, positions: Array,
) -> None:  # fmt: skip
    rows, heads, width = q.shape
    kv_heads, page_tokens = cache.shape[3], cache.shape[4]
    group = heads // kv_heads
    scores = np.empty((group, positions.max() + page_tokens), np.float32)
    stride = scores.shape[1]
    while True:
        task = next_task(view(counter, 0, 0))
        if task >= rows * kv_heads:
            return
        head, row = task // rows, task % rows
        end = positions[row] + 1
        if end == 0:
            continue
        start, pages = max(0, end - window), page_table[seats[row]]
        first, last = start // page_tokens, (end - 1) // page_tokens
        queries = view(q, (row * heads + head * group) * width, width)
        for index in range(first, last + 1):
            at = _block(cache, pages[index], layer, KEYS, head)
            ahead = _block(cache, pages[min(index + 1, last)], layer, KEYS, head) - at
            some, keys = view(scores, index * page_tokens, stride), view(cache, at, page_tokens)
            multiply(some, queries, keys, group, width, page_tokens, False, ahead)
        for member in range(group):
            _softmax(scores[member, start:end], scale)
        result = view(out, (row * heads + head * group) * width, width)
        for index in range(first, last + 1):
            low, high = max(start, index * page_tokens), min(end, (index + 1) * page_tokens)
            at = _block(cache, pages[index], layer, VALUES, head)
            ahead = _block(cache, pages[min(index + 1, last)], layer, VALUES, head) - at
            values = view(cache, at + low % page_tokens * width, width)
            multiply(
                result, view(scores, low, stride), values, group, high - low, width, True, ahead
            )
