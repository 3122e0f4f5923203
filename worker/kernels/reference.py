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
    AttentionParams,
    RecurrentParams,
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


def rope_and_cache(
    qkv: Tensor, rope: RopeParams, batch: AttentionMetadata, layer: int | None
) -> Tensor:
    _, halves, kv_heads, block_tokens, head_dim = batch.cache.shape
    heads, kv_heads = qkv.float().view(len(qkv), -1, head_dim), 0 if layer is None else kv_heads
    q_heads = heads.shape[1] - halves * kv_heads
    q, k, v = heads.tensor_split([q_heads, q_heads + kv_heads], dim=1)
    if rope.norms is not None:
        q = _rms_norm(q, rope.norms[:, None, :head_dim], rope.eps)
        k = _rms_norm(k, rope.norms[:, None, -head_dim:], rope.eps)
    cos_sin = rope.cos_sin[batch.rope_positions, None]
    if layer is not None:
        real, cache = batch.positions >= 0, batch.cache
        req_indices, positions = batch.req_indices[real], batch.positions[real]
        blocks = batch.block_table[req_indices, positions // block_tokens] + layer
        cache[blocks, KEYS, :, positions % block_tokens] = _stored(_rotate(k, cos_sin)[real], cache)
        if halves == 2:
            cache[blocks, VALUES, :, positions % block_tokens] = _stored(v[real], cache)
    return _rotate(q, cos_sin).to(qkv.dtype)


def attend(q: Tensor, batch: AttentionMetadata, params: AttentionParams) -> Tensor:
    (kv_heads, block_tokens, head_dim), window = batch.cache.shape[2:], params.window
    out = q.new_zeros(*q.shape[:2], head_dim - params.value_start)
    for req_index in batch.req_indices[batch.positions >= 0].unique().tolist():
        is_own = (batch.req_indices == req_index) & (batch.positions >= 0)
        for rows in is_own.nonzero()[:, 0].split(ATTENTION_ROWS):
            positions = batch.positions[rows, None]
            lasts = positions + batch.lookahead[rows, None] * params.looks_ahead
            first, last = max(0, int(positions.min()) + 1 - window), int(lasts.max())
            seen = torch.arange(first, last + 1, device=q.device)
            blocks = batch.block_table[req_index, seen // block_tokens] + params.layer
            kv = _loaded(batch.cache[blocks, :, :, seen % block_tokens])
            queries = q[rows].float().view(len(rows), kv_heads, -1, head_dim)
            scores = torch.einsum("rhgd,thd->hgrt", queries, kv[:, KEYS]) * params.scale
            if params.soft_cap:
                scores = params.soft_cap * torch.tanh(scores / params.soft_cap)
            scores.masked_fill_((seen > lasts) | (positions - seen >= window), -torch.inf)
            if params.sinks is not None:
                sinks = params.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, len(rows), 1)
                scores = torch.cat([scores, sinks], dim=-1)
            weights, v = (
                scores.softmax(-1)[..., : len(seen)],
                kv[:, VALUES, :, params.value_start :],
            )
            out[rows] = torch.einsum("hgrt,thd->rhgd", weights, v).flatten(1, 2).to(q.dtype)
    return out.flatten(1)


def convolve(
    projected: Tensor, bias: Tensor | None, layer: RecurrentParams, batch: AttentionMetadata
) -> Tensor:
    taps, channels = layer.taps.shape
    out = projected.new_zeros(len(projected), channels)
    for rows, recent in _states(layer, batch, layer.conv_state_row, (taps - 1, channels)):
        inputs = torch.cat(
            [recent, projected[rows].narrow(1, layer.first_channel, channels).float()]
        )
        total = (inputs.unfold(0, taps, 1) * layer.taps.T).sum(2)
        out[rows] = functional.silu(total if bias is None else total + bias.expand(out.shape)[rows])
        recent.copy_(inputs[len(inputs) - len(recent) :])
    return out


def delta_rule(
    qkv: Tensor, projected: Tensor, layer: RecurrentParams, batch: AttentionMetadata
) -> Tensor:
    heads, (q_start, k_start, v_start) = layer.heads, layer.starts
    q, k = (
        qkv.float()
        .narrow(1, start, layer.key_heads * layer.key_width)
        .unflatten(1, (layer.key_heads, -1))
        .repeat_interleave(heads // layer.key_heads, 1)
        for start in (q_start, k_start)
    )
    v = qkv.float().narrow(1, v_start, heads * layer.value_width).unflatten(1, (heads, -1))
    strength = functional.softplus(projected[:, -heads:].float() + layer.decay_bias)
    decay = (-layer.decay_rate * strength).exp()
    if layer.is_delta:
        q, k = (x * (x.square().sum(2, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
        q, strength = q * layer.key_width**-0.5, projected[:, -2 * heads : -heads].float().sigmoid()
    out, shape = v.new_zeros(v.shape), (heads, layer.key_width, layer.value_width)
    for rows, s in _states(layer, batch, layer.first_row, shape):
        for t in range(rows.start, rows.stop):
            s *= decay[t, :, None, None]
            write = v[t] - torch.einsum("hkv,hk->hv", s, k[t]) if layer.is_delta else v[t]
            s += k[t, :, :, None] * (strength[t, :, None] * write)[:, None]
            out[t] = torch.einsum("hkv,hk->hv", s, q[t])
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
    layer: RecurrentParams, batch: AttentionMetadata, first_row: int, shape: tuple[int, ...]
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
