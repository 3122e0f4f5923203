"""`Kernels` in plain torch: slow but simple, as the reference for testing the others."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from worker.kernels import (
    KEYS,
    L2_EPS,
    VALUES,
    Activation,
    AttentionMetadata,
    DeltaNetParams,
    RopeParams,
)
from worker.kernels.quantized import FP8_MAX, Weight

ATTENTION_ROWS = 32  # that `attend` takes at a time, to bound the memory of their scores


def pack(weight: Weight) -> Weight:
    return weight


def linear(x: Tensor, weight: Weight) -> Tensor:
    dense = weight if isinstance(weight, Tensor) else weight.dense()
    return functional.linear(x, dense.to(x.dtype))


def grouped_linear(x: Tensor, weight: Weight, tiles: Tensor, height: int) -> Tensor:
    y = x.new_zeros(len(x), weight.shape[1])
    for expert, first, count in tiles.tolist():
        if count:
            y[first : first + count] = linear(x[first : first + count], weight[expert])
    return y


def norm(x: Tensor, residual: Tensor | None, weights: Tensor, eps: float) -> Tensor:
    x = x if residual is None else residual.add_(x)
    return _rms_norm(x, weights.repeat_interleave(len(x) // len(weights), 0), eps).to(x.dtype)


def gate(gates_and_values: Tensor, activation: Activation) -> Tensor:
    gates, values = gates_and_values.float().chunk(2, dim=1)
    activated = {
        Activation.SILU: functional.silu(gates),
        Activation.GELU: functional.gelu(gates, approximate="tanh"),
        Activation.SIGMOID: gates.sigmoid(),
    }
    return (activated[activation] * values).to(gates_and_values.dtype)


def rope_and_cache(qkv: Tensor, rope: RopeParams, batch: AttentionMetadata, layer: int) -> Tensor:
    kv_heads, page_tokens, head_dim = batch.cache.shape[3:]
    heads = qkv.float().view(len(qkv), -1, head_dim)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if rope.norms is not None:
        q = _rms_norm(q, rope.norms[:, None, :head_dim], rope.eps)
        k = _rms_norm(k, rope.norms[:, None, head_dim:], rope.eps)
    cos_sin = rope.cos_sin[batch.positions, None]
    real = batch.positions >= 0
    req_indices, positions = batch.req_indices[real], batch.positions[real]
    pages = batch.page_table[req_indices, positions // page_tokens]
    offsets = positions % page_tokens
    batch.cache[pages, layer, KEYS, :, offsets] = _stored(_rotate(k, cos_sin)[real], batch.cache)
    batch.cache[pages, layer, VALUES, :, offsets] = _stored(v[real], batch.cache)
    return _rotate(q, cos_sin).to(qkv.dtype)


def attend(q: Tensor, batch: AttentionMetadata, layer: int, window: int, scale: float) -> Tensor:
    kv_heads, page_tokens, head_dim = batch.cache.shape[3:]
    out = torch.zeros_like(q)
    for req_index in batch.req_indices[batch.positions >= 0].unique().tolist():
        is_own = (batch.req_indices == req_index) & (batch.positions >= 0)
        for rows in is_own.nonzero()[:, 0].split(ATTENTION_ROWS):
            positions = batch.positions[rows, None]
            first, last = max(0, int(positions.min()) + 1 - window), int(positions.max())
            seen = torch.arange(first, last + 1, device=q.device)
            pages, offsets = batch.page_table[req_index, seen // page_tokens], seen % page_tokens
            k = _loaded(batch.cache[pages, layer, KEYS, :, offsets])
            v = _loaded(batch.cache[pages, layer, VALUES, :, offsets])
            queries = q[rows].float().view(len(rows), kv_heads, -1, head_dim)
            scores = torch.einsum("rhgd,thd->hgrt", queries, k) * scale
            scores.masked_fill_((seen > positions) | (positions - seen >= window), -torch.inf)
            attended = torch.einsum("hgrt,thd->rhgd", scores.softmax(-1), v)
            out[rows] = attended.flatten(1, 2).to(q.dtype)
    return out.flatten(1)


def convolve(projected: Tensor, layer: DeltaNetParams, batch: AttentionMetadata) -> Tensor:
    taps, channels = layer.taps.shape
    out = projected.new_zeros(len(projected), channels)
    for rows, recent in _states(layer, batch, layer.conv_state_row, (taps - 1, channels)):
        inputs = torch.cat([recent, projected[rows, :channels].float()])
        out[rows] = functional.silu((inputs.unfold(0, taps, 1) * layer.taps.T).sum(2))
        recent.copy_(inputs[len(inputs) - len(recent) :])
    return out


def delta_rule(
    qkv: Tensor, projected: Tensor, layer: DeltaNetParams, batch: AttentionMetadata
) -> Tensor:
    heads, keys = layer.heads, layer.key_heads * layer.key_width
    q, k, v = qkv.float().tensor_split([keys, 2 * keys], dim=1)
    q, k = (
        x.view(len(x), layer.key_heads, -1).repeat_interleave(heads // layer.key_heads, 1)
        for x in (q, k)
    )
    q, k = (x * (x.square().sum(2, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
    v = v.view(len(v), heads, -1)
    b, a = projected[:, -2 * heads :].float().chunk(2, dim=1)
    decay = (-layer.decay_rate * functional.softplus(a + layer.decay_bias)).exp()
    out = torch.zeros_like(v)
    for rows, s in _states(
        layer, batch, layer.first_row, (heads, layer.key_width, layer.value_width)
    ):
        for t in range(rows.start, rows.stop):
            s *= decay[t, :, None, None]
            write = b[t, :, None].sigmoid() * (v[t] - torch.einsum("hkv,hk->hv", s, k[t]))
            s += k[t, :, :, None] * write[:, None]
            out[t] = torch.einsum("hkv,hk->hv", s, q[t]) * layer.key_width**-0.5
    return out.flatten(1).to(qkv.dtype)


def sample(probabilities: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor) -> Tensor:
    kept = probabilities.clone()
    if (rows := top_p < 1).any():
        kept[rows] *= _within_top_p(kept[rows], top_p[rows, None])
    if min_p.any():
        kept *= kept >= min_p[:, None] * kept.amax(1, keepdim=True)
    # Sum in float64, or rounding would lose the long tail of a large vocabulary.
    cumulative = kept.cumsum(1, dtype=torch.float64)
    picks = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return picks[:, 0].clamp(max=kept.shape[1] - 1)


def _within_top_p(x: Tensor, top_p: Tensor) -> Tensor:
    # On a CPU, NumPy's sort uses SIMD and torch's does not.
    ranked = torch.from_numpy(-np.sort(-x.numpy())) if x.is_cpu else x.sort(descending=True).values
    cumulative = ranked.cumsum(1)
    last = (cumulative[:, :-1] < top_p * cumulative[:, -1:]).sum(1, keepdim=True)
    floor = ranked.gather(1, last)
    is_above, is_tied = x > floor, x == floor
    return is_above | (is_tied & (is_tied.cumsum(1) + is_above.sum(1, keepdim=True) <= last + 1))


def _states(
    layer: DeltaNetParams, batch: AttentionMetadata, first_row: int, shape: tuple[int, ...]
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk's rows, with a copy of its sequence's state from `first_row` as `shape`.

    The caller updates the copy in place, and it is written back before the next chunk is yielded.
    Padding chunks are skipped.
    """
    used = batch.state.shape[1] // layer.value_width * layer.value_width
    flat = first_row * layer.value_width + torch.arange(torch.Size(shape).numel()).view(shape)
    flat = flat.to(batch.state.device)
    for first, count in batch.chunks.tolist():
        if count and (position := int(batch.positions[first])) >= 0:
            where = batch.state_table[batch.req_indices[first]][flat // used], flat % used
            state = batch.state[where] if position else batch.state.new_zeros(shape)
            yield slice(first, first + count), state
            batch.state[where] = state


def _stored(x: Tensor, cache: Tensor) -> Tensor:
    if cache.dtype == torch.uint8:
        return (
            x.nan_to_num(FP8_MAX).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
        )
    return x.to(cache.dtype)


def _loaded(x: Tensor) -> Tensor:
    return (x.view(torch.float8_e4m3fn) if x.dtype == torch.uint8 else x).float()


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], eps=eps) * weight


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.chunk(2, -1)
    first, second, rest = x.tensor_split([cos.shape[-1], cos_sin.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
