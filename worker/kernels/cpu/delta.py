"""GatedDeltaNet and Mamba2 on the CPU.

One head's state fits in the CPU cache, so prefill uses the same token-by-token recurrence as
decode, and there is no chunkwise form.
"""

import numpy as np
from numba import prange
from torch import Tensor

from lora.kernels.simd.jit import ABSENT, Array, as_array, as_tensor, inline, serial, threaded
from worker.kernels import L2_EPS, AttentionMetadata, RecurrentParams
from worker.kernels.cpu.rowwise import sigmoid

f32 = np.float32


def convolve(
    projected: Tensor, bias: Tensor | None, layer: RecurrentParams, batch: AttentionMetadata
) -> Tensor:
    out = np.zeros((projected.shape[0], layer.taps.shape[1]), f32)
    weights = as_array(layer.taps), ABSENT if bias is None else as_array(bias)
    place = layer.conv_state_row, layer.value_width
    _convolve(out, as_array(projected), layer.first_channel, *weights, *place, *_tables(batch))
    return as_tensor(out)


def delta_rule(
    qkv: Tensor, projected: Tensor, layer: RecurrentParams, batch: AttentionMetadata
) -> Tensor:
    out = np.zeros((qkv.shape[0], layer.heads, layer.value_width), f32)
    decay = as_array(layer.decay_rate), as_array(layer.decay_bias)
    shape = layer.key_heads, layer.key_width, layer.starts, layer.is_delta, layer.first_row
    _delta_rule(out, as_array(qkv), as_array(projected), *decay, *shape, *_tables(batch))
    return as_tensor(out).flatten(1)


def _tables(batch: AttentionMetadata) -> list[Array]:
    return [
        as_array(t)
        for t in (batch.chunks, batch.req_indices, batch.positions, batch.state, batch.state_table)
    ]


@inline
def _copy_rows(local: Array, state: Array, pages: Array, first_row: int, to_state: bool) -> None:
    """Fill `local` from a sequence's paged state at `first_row`, or with `to_state`, write back."""
    count, width = local.shape
    page_rows = state.shape[1] // width
    for row in range(count):
        at = (first_row + row) % page_rows * width
        stored = state[pages[(first_row + row) // page_rows], at : at + width]
        source, target = (local[row], stored) if to_state else (stored, local[row])
        for i in range(width):
            target[i] = source[i]


@threaded
def _convolve(
    out: Array, x: Array, first_channel: int, taps: Array, bias: Array, first_row: int, width: int,
    chunks: Array, req_indices: Array, positions: Array, state: Array, table: Array,
) -> None:  # fmt: skip
    for chunk in prange(len(chunks)):
        first, end = chunks[chunk, 0], chunks[chunk, 0] + chunks[chunk, 1]
        if end > first and positions[first] >= 0:
            pages, resumes = table[req_indices[first]], positions[first] > 0
            biases = bias[first:end] if len(bias) > 1 else bias
            _convolve_chunk(
                out[first:end], x[first:end], first_channel, taps, biases, state, pages, first_row,
                width, resumes,
            )  # fmt: skip


@serial
def _convolve_chunk(
    out: Array, x: Array, first_channel: int, taps: Array, bias: Array, state: Array, pages: Array,
    first_row: int, width: int, resumes: bool,
) -> None:  # fmt: skip
    """Convolve one chunk and update its state. `resumes` is false at the start of a sequence."""
    past, channels = len(taps) - 1, taps.shape[1]
    stored = np.zeros(((past * channels + width - 1) // width, width), f32)
    if resumes:
        _copy_rows(stored, state, pages, first_row, False)
    recent = stored.reshape(-1)[: past * channels].reshape(past, channels)
    for t in range(len(x)):
        total = out[t]
        for c in range(channels if len(bias) else 0):
            total[c] = bias[min(t, len(bias) - 1), c]
        for tap in range(past + 1):
            source = x[t + tap - past][first_channel:] if t + tap >= past else recent[t + tap]
            weights = taps[tap]
            for c in range(channels):
                total[c] += source[c] * weights[c]
        for c in range(channels):
            total[c] *= sigmoid(total[c])
    for j in range(past):
        source = x[len(x) + j - past][first_channel:] if len(x) + j >= past else recent[len(x) + j]
        for c in range(channels):
            recent[j, c] = source[c]
    _copy_rows(stored, state, pages, first_row, True)


@threaded
def _delta_rule(
    out: Array, qkv: Array, projected: Array, rates: Array, biases: Array, key_heads: int,
    key_width: int, starts: tuple[int, int, int], is_delta: bool, first_row: int, chunks: Array,
    req_indices: Array, positions: Array, state: Array, table: Array,
) -> None:  # fmt: skip
    # Tasks are ordered by head, so that a long chunk is spread over all the threads.
    for task in prange(len(rates) * len(chunks)):
        head, chunk = np.int64(task) // len(chunks), np.int64(task) % len(chunks)
        first, end = chunks[chunk, 0], chunks[chunk, 0] + chunks[chunk, 1]
        if end > first and positions[first] >= 0:
            _run_head(
                out[first:end], qkv[first:end], projected[first:end], head, rates[head],
                biases[head], key_heads, key_width, starts, is_delta, state,
                table[req_indices[first]], first_row + head * key_width, positions[first] > 0,
            )  # fmt: skip


@inline
def _inverse_l2_norm(x: Array) -> np.float32:
    squares = f32(L2_EPS)
    for i in range(len(x)):
        squares += x[i] * x[i]
    return f32(1 / np.sqrt(squares))


@serial
def _run_head(
    out: Array, qkv: Array, projected: Array, head: int, rate: float, bias: float, key_heads: int,
    key_width: int, starts: tuple[int, int, int], is_delta: bool, state: Array, pages: Array,
    first_row: int, resumes: bool,
) -> None:  # fmt: skip
    """Run one head's recurrence over one chunk. `resumes` is false at the start of a sequence."""
    _, heads, width = out.shape
    key_start = head // (heads // key_heads) * key_width
    s, write = np.zeros((key_width, width), f32), np.empty(width, f32)
    if resumes:
        _copy_rows(s, state, pages, first_row, False)
    for t in range(len(out)):
        q = qkv[t, starts[0] + key_start :][:key_width]
        k = qkv[t, starts[1] + key_start :][:key_width]
        v, read = qkv[t, starts[2] + head * width :], out[t, head]
        a = projected[t, head - heads] + bias
        step = f32(max(a, 0) + np.log1p(np.exp(-abs(a))))
        decay, strength, q_gain, k_gain = f32(np.exp(-rate * step)), step, f32(1), f32(1)
        write[:] = 0
        if is_delta:
            q_gain, k_gain = f32(_inverse_l2_norm(q) / np.sqrt(key_width)), _inverse_l2_norm(k)
            strength = sigmoid(projected[t, head - 2 * heads])
            for d in range(key_width):
                row, key = s[d], k[d] * k_gain
                for e in range(width):
                    write[e] += row[e] * key
        for e in range(width):
            write[e] = strength * (v[e] - decay * write[e])
        for d in range(key_width):
            row, key, query = s[d], k[d] * k_gain, q[d] * q_gain
            for e in range(width):
                row[e] = decay * row[e] + key * write[e]
                read[e] += query * row[e]
    _copy_rows(s, state, pages, first_row, True)
