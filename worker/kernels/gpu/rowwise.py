"""Fused norm, activation and RoPE: each reads and writes its row once."""

import triton
import triton.language as tl
from torch import Tensor

from worker.kernels import KEYS, VALUES, AttentionBatch, Rotation


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[1]
    block = triton.next_power_of_2(width)
    _add_norm[(len(x),)](out, x, residual, weight, eps, width, block, num_warps=8)
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    rows, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(rows, width)
    _silu_mul[rows, triton.cdiv(width, block)](out, gate_up, width, block)
    return out


def rotate_and_store(qkv: Tensor, rotation: Rotation, batch: AttentionBatch, layer: int) -> Tensor:
    kv_heads, page_tokens, width = batch.cache.shape[3:]
    heads = qkv.shape[1] // width - 2 * kv_heads
    q = qkv.new_empty(len(qkv), heads, width)
    _rotate_and_store[len(qkv), kv_heads](
        q, qkv, rotation.cos_sin, rotation.norms, rotation.eps,
        batch.cache[:, layer, KEYS], batch.cache[:, layer, VALUES], batch.cache.stride(0),
        batch.page_table, batch.page_table.stride(0), batch.seats, batch.positions,
        heads=heads, kv_heads=kv_heads, width=width, page_tokens=page_tokens,
        block_group=triton.next_power_of_2(heads // kv_heads),
        block_half=triton.next_power_of_2(width // 2), num_warps=1,
    )  # fmt: skip
    return q


@triton.jit
def _add_norm(
    out: tl.tensor, x: tl.tensor, residual: tl.tensor, weight: tl.tensor, eps: float,
    width: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.arange(0, block)
    at, inside = tl.program_id(0).to(tl.int64) * width + i, i < width
    summed = tl.load(x + at, mask=inside, other=0) + tl.load(residual + at, mask=inside, other=0)
    tl.store(residual + at, summed, mask=inside)
    summed = summed.to(tl.float32)
    gain = tl.rsqrt(tl.sum(summed * summed) / width + eps)
    tl.store(out + at, summed * gain * tl.load(weight + i, mask=inside), mask=inside)


@triton.jit
def _silu_mul(out: tl.tensor, gate_up: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    gate = tl.load(gate_up + row * 2 * width + i, mask=i < width, other=0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * width + i, mask=i < width, other=0)
    tl.store(out + row * width + i, gate * tl.sigmoid(gate) * up, mask=i < width)


@triton.jit
def _rotate(
    out: tl.tensor, x: tl.tensor, count: tl.constexpr, cos_sin: tl.tensor, norms: tl.tensor,
    which: tl.constexpr, eps: float, width: tl.constexpr, block_heads: tl.constexpr,
    block_half: tl.constexpr,
) -> None:  # fmt: skip
    """Norm and rotate `count` consecutive heads."""
    half: tl.constexpr = width // 2
    head, i = tl.arange(0, block_heads)[:, None], tl.arange(0, block_half)[None, :]
    at, inside = head * width + i, (head < count) & (i < half)
    first = tl.load(x + at, mask=inside, other=0).to(tl.float32)
    second = tl.load(x + half + at, mask=inside, other=0).to(tl.float32)
    if norms is not None:
        gain = tl.rsqrt(tl.sum(first * first + second * second, 1) / width + eps)[:, None]
        first *= gain * tl.load(norms + which * width + i, mask=i < half, other=0)
        second *= gain * tl.load(norms + which * width + half + i, mask=i < half, other=0)
    cos = tl.load(cos_sin + i, mask=i < half, other=0)
    sin = tl.load(cos_sin + half + i, mask=i < half, other=0)
    tl.store(out + at, first * cos - second * sin, mask=inside)
    tl.store(out + half + at, second * cos + first * sin, mask=inside)


@triton.jit
def _rotate_and_store(
    q: tl.tensor, qkv: tl.tensor, cos_sin: tl.tensor, norms: tl.tensor, eps: float,
    keys: tl.tensor, values: tl.tensor, page_stride: int, page_table: tl.tensor, seat_stride: int,
    seats: tl.tensor, positions: tl.tensor, heads: tl.constexpr, kv_heads: tl.constexpr,
    width: tl.constexpr, page_tokens: tl.constexpr, block_group: tl.constexpr,
    block_half: tl.constexpr,
) -> None:  # fmt: skip
    group: tl.constexpr = heads // kv_heads
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + row)
    if position < 0:
        return
    source, angles = qkv + row * (heads + 2 * kv_heads) * width, cos_sin + position * width
    first = head * group * width
    queries = q + row * heads * width + first
    _rotate(queries, source + first, group, angles, norms, 0, eps, width, block_group, block_half)

    page = tl.load(page_table + tl.load(seats + row) * seat_stride + position // page_tokens)
    at = page.to(tl.int64) * page_stride + (head * page_tokens + position % page_tokens) * width
    _rotate(
        keys + at, source + (heads + head) * width, 1, angles, norms, 1, eps, width, 1, block_half
    )
    i = tl.arange(0, 2 * block_half)
    value = tl.load(source + (heads + kv_heads + head) * width + i, mask=i < width)
    tl.store(values + at + i, value, mask=i < width)
