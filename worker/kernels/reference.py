"""The decoder's kernels in plain torch: slow, and plainly right."""

import torch
from torch import Tensor
from torch.nn import functional

from worker.kernels import KEYS, VALUES, AttentionBatch, Rotation


def pack(weight: Tensor) -> Tensor:
    return weight


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight.to(x.dtype))


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    residual += x
    return _rms_norm(residual, weight, eps).to(x.dtype)


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return (functional.silu(gate) * up).to(gate_up.dtype)


def rotate_and_store(qkv: Tensor, rotation: Rotation, batch: AttentionBatch, layer: int) -> Tensor:
    kv_heads, page_tokens, width = batch.cache.shape[3:]
    heads = qkv.float().view(len(qkv), -1, width)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if rotation.norms is not None:
        q = _rms_norm(q, rotation.norms[0], rotation.eps)
        k = _rms_norm(k, rotation.norms[1], rotation.eps)
    cos_sin = rotation.cos_sin[batch.positions, None]
    real = batch.positions >= 0
    seats, positions = batch.seats[real], batch.positions[real]
    pages, places = batch.page_table[seats, positions // page_tokens], positions % page_tokens
    batch.cache[pages, layer, KEYS, :, places] = _rotate(k, cos_sin)[real].to(batch.cache.dtype)
    batch.cache[pages, layer, VALUES, :, places] = v[real].to(batch.cache.dtype)
    return _rotate(q, cos_sin).to(qkv.dtype)


def attend(q: Tensor, batch: AttentionBatch, layer: int, window: int) -> Tensor:
    kv_heads, page_tokens, width = batch.cache.shape[3:]
    out = torch.zeros_like(q)
    for row, (seat, position) in enumerate(torch.stack([batch.seats, batch.positions], 1).tolist()):
        seen = torch.arange(max(0, position + 1 - window), position + 1, device=q.device)
        pages, places = batch.page_table[seat, seen // page_tokens], seen % page_tokens
        k = batch.cache[pages, layer, KEYS, :, places].float()
        v = batch.cache[pages, layer, VALUES, :, places].float()
        scores = torch.einsum("hgd,thd->hgt", q[row].float().view(kv_heads, -1, width), k)
        weights = (scores * width**-0.5).softmax(-1)
        out[row] = torch.einsum("hgt,thd->hgd", weights, v).flatten(0, 1)
    return out.flatten(1)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight.float(), eps)


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), cos_sin.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
