"""Fused RMS norm, gated activation and RoPE kernels in Triton, each one pass over a row."""

import triton
import triton.language as tl
from torch import Tensor

from worker.kernels import KEYS, VALUES, Activation, AttentionMetadata, RopeParams
from worker.kernels.gpu.small_floats import store

ROPE_VALUES = 1024  # The most query features for one program, whose one warp holds them all
GELU, SIGMOID = tl.constexpr(int(Activation.GELU)), tl.constexpr(int(Activation.SIGMOID))


def norm(x: Tensor, residual: Tensor | None, weights: Tensor, eps: float) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[1]
    block = triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 8)
    _norm[(len(x),)](
        out, x, residual, weights, len(x) // len(weights), eps, width, block, num_warps=warps
    )
    return out


def gate(gates_and_values: Tensor, activation: Activation) -> Tensor:
    rows, width, block = len(gates_and_values), gates_and_values.shape[1] // 2, 1024
    out = gates_and_values.new_empty(rows, width)
    _gate[rows, triton.cdiv(width, block)](out, gates_and_values, int(activation), width, block)
    return out


def rope_and_cache(
    qkv: Tensor, rope: RopeParams, batch: AttentionMetadata, layer: int | None
) -> Tensor:
    _, halves, kv_heads, block_tokens, head_dim = batch.cache.shape
    halves, cache = (0, batch.cache) if layer is None else (halves, batch.cache[layer:])
    heads, block_dim = (
        qkv.shape[1] // head_dim - halves * kv_heads,
        triton.next_power_of_2(head_dim),
    )
    block_group = min(triton.next_power_of_2(heads // kv_heads), max(1, ROPE_VALUES // block_dim))
    q, norms = qkv.new_empty(len(qkv), heads, head_dim), rope.norms
    _rope_and_cache[len(qkv), kv_heads, triton.cdiv(heads // kv_heads, block_group)](
        q, qkv, rope.cos_sin, norms, norms.shape[1] if norms is not None and len(norms) > 1 else 0,
        rope.eps, cache[:, KEYS], cache[:, VALUES], cache.stride(0), batch.block_table,
        batch.block_table.stride(0), batch.req_indices, batch.positions, batch.rope_positions,
        heads=heads, kv_heads=kv_heads, halves=halves, head_dim=head_dim,
        rotary_dim=rope.cos_sin.shape[1], block_tokens=block_tokens, block_group=block_group,
        block_dim=block_dim, num_warps=1,
    )  # fmt: skip
    return q


@triton.jit(do_not_specialize=["run"])
def _norm(
    out: tl.tensor, x: tl.tensor, residual: tl.tensor, weights: tl.tensor, run: int, eps: float,
    width: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    at, inside = row * width + i, i < width
    values = tl.load(x + at, mask=inside, other=0)
    if residual is not None:
        values += tl.load(residual + at, mask=inside, other=0)
        tl.store(residual + at, values, mask=inside)
    values = values.to(tl.float32)
    gain = tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(
        out + at,
        values * gain * tl.load(weights + row // run * width + i, mask=inside),
        mask=inside,
    )


@triton.jit
def _gate(
    out: tl.tensor, x: tl.tensor, activation: tl.constexpr, width: tl.constexpr, block: tl.constexpr
) -> None:  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    g = tl.load(x + row * 2 * width + i, mask=i < width, other=0).to(tl.float32)
    if activation == SIGMOID:
        activated = tl.sigmoid(g)
    elif activation == GELU:
        # GELU's tanh approximation, written with a sigmoid.
        activated = g * tl.sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))
    else:
        activated = g * tl.sigmoid(g)
    values = tl.load(x + (row * 2 + 1) * width + i, mask=i < width, other=0)
    tl.store(out + row * width + i, activated * values, mask=i < width)


@triton.jit
def _rotate(
    out: tl.tensor, x: tl.tensor, count: tl.tensor, cos_sin: tl.tensor, norms: tl.tensor,
    norm_start: tl.tensor, eps: float, head_dim: tl.constexpr, rotary_dim: tl.constexpr,
    block_heads: tl.constexpr, block_dim: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the optional RMS norm, and then RoPE, to `count` consecutive heads."""
    half: tl.constexpr = rotary_dim // 2
    head, i = tl.arange(0, block_heads)[:, None], tl.arange(0, block_dim)[None, :]
    partner, inside = (i + half) % rotary_dim, (head < count) & (i < head_dim)
    values = tl.load(x + head * head_dim + i, mask=inside, other=0).to(tl.float32)
    partners = tl.load(x + head * head_dim + partner, mask=inside, other=0).to(tl.float32)
    if norms is not None:
        gain = tl.rsqrt(tl.sum(values * values, 1) / head_dim + eps)[:, None]
        values *= gain * tl.load(norms + norm_start + i, mask=i < head_dim, other=0)
        partners *= gain * tl.load(norms + norm_start + partner)
    cos = tl.load(cos_sin + i % half, mask=i < rotary_dim, other=1)
    sin = tl.load(cos_sin + half + i % half, mask=i < rotary_dim, other=0)
    store(
        out + head * head_dim + i, values * cos + partners * tl.where(i < half, -sin, sin), inside
    )


@triton.jit(do_not_specialize=["norm_stride", "table_stride"])
def _rope_and_cache(
    q: tl.tensor, qkv: tl.tensor, cos_sin: tl.tensor, norms: tl.tensor, norm_stride: int,
    eps: float, keys: tl.tensor, values: tl.tensor, cache_stride: int, block_table: tl.tensor,
    table_stride: int, req_indices: tl.tensor, positions: tl.tensor, rope_positions: tl.tensor,
    heads: tl.constexpr, kv_heads: tl.constexpr, halves: tl.constexpr, head_dim: tl.constexpr,
    rotary_dim: tl.constexpr, block_tokens: tl.constexpr, block_group: tl.constexpr,
    block_dim: tl.constexpr,
) -> None:  # fmt: skip
    """Each program handles `block_group` of one row's query heads that share a KV head.

    The first of them also stores the KV head. `halves` is 2 with keys and values, 1 with keys only,
    and 0 with neither.
    """
    group: tl.constexpr = heads // kv_heads
    row, head, skipped = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1),
        tl.program_id(2) * block_group,
    )
    position = tl.load(positions + row)
    if position < 0:
        return
    source = qkv + row * (heads + halves * kv_heads) * head_dim
    angles = cos_sin + tl.load(rope_positions + row) * rotary_dim
    first, weights = (head * group + skipped) * head_dim, row * norm_stride
    _rotate(
        q + row * heads * head_dim + first, source + first, group - skipped, angles, norms, weights,
        eps, head_dim, rotary_dim, block_group, block_dim,
    )  # fmt: skip
    if (halves == 0) | (skipped > 0):
        return
    blocks = block_table + tl.load(req_indices + row) * table_stride
    at = tl.load(blocks + position // block_tokens).to(tl.int64) * cache_stride
    at += (head * block_tokens + position % block_tokens) * head_dim
    _rotate(
        keys + at, source + (heads + head) * head_dim, 1, angles, norms, weights + head_dim, eps,
        head_dim, rotary_dim, 1, block_dim,
    )  # fmt: skip
    if halves == 2:
        i = tl.arange(0, block_dim)
        value = tl.load(source + (heads + kv_heads + head) * head_dim + i, mask=i < head_dim)
        store(values + at + i, value, i < head_dim)
