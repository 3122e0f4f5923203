"""GatedDeltaNet and Mamba2 in Triton: the convolution, and the recurrence in two forms.

Decode uses the recurrent form. Prefill uses the chunkwise one, in two launches: the first solves
all blocks of tokens in parallel, and the second carries the state through them in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker import kernels
from worker.kernels import PREFILL_ROWS, AttentionMetadata, RecurrentParams
from worker.kernels.gpu import card

L2_EPS = tl.constexpr(kernels.L2_EPS)
LOG2_BLOCK = tl.constexpr(4)
BLOCK = tl.constexpr(1 << LOG2_BLOCK.value)  # Tokens that the chunkwise form processes at once


def convolve(
    projected: Tensor, bias: Tensor | None, layer: RecurrentParams, batch: AttentionMetadata
) -> Tensor:
    (taps, channels), block_channels = layer.taps.shape, 128
    out = projected.new_empty(len(projected), channels)
    # A tile of 32 rows with a bias would spill registers on 4 warps.
    block_rows, warps = (32, 8) if len(batch.prefill_tiles) else (1, 4)
    _convolve[len(batch.chunks), triton.cdiv(channels, block_channels)](
        out, projected[:, layer.first_channel :], projected.stride(0), layer.taps, bias,
        channels if bias is not None and len(bias) > 1 else 0, batch.chunks,
        *_paging(layer, batch, layer.conv_state_row), channels=channels, taps=taps,
        block_channels=block_channels, block_rows=block_rows,
        block_taps=triton.next_power_of_2(taps), num_warps=warps,
    )  # fmt: skip
    return out


def delta_rule(
    qkv: Tensor, projected: Tensor, layer: RecurrentParams, batch: AttentionMetadata
) -> Tensor:
    # The norm that follows reads padding rows too, so they must be defined.
    out, block_values = qkv.new_zeros(len(qkv), layer.heads * layer.value_width), 32
    solved = qkv.new_empty((len(qkv), layer.heads, 2, BLOCK.value), dtype=torch.float32)
    gates = projected[:, -layer.heads * (1 + layer.is_delta) :]
    inputs = qkv, gates, gates.stride(0), layer.decay_rate, layer.decay_bias
    shape = {
        "heads": layer.heads, "key_heads": layer.key_heads, "key_width": layer.key_width,
        "is_delta": layer.is_delta,
        "block_keys": max(16, triton.next_power_of_2(layer.key_width)),
        "precision": "ieee" if qkv.element_size() == 4 else "tf32",
    }  # fmt: skip
    # With 4 warps, Triton gives wrong results on data-centre Blackwell for a state that is carried
    # through a loop of products (its issues 9871 and 10590). With 2, it uses other instructions.
    warps = 2 if card.generation() == card.BLACKWELL else 4
    if tiles := len(batch.prefill_tiles):
        _solve[tiles, PREFILL_ROWS // BLOCK.value, layer.heads](
            solved, *inputs, batch.prefill_tiles, width=layer.value_width, **shape, num_warps=warps
        )
    grid = len(batch.chunks), layer.heads, triton.cdiv(layer.value_width, block_values)
    for prefill, table in (False, batch.decode_spans), (True, batch.prefill_tiles):
        if len(table):
            _delta_rule[grid](
                out, solved, *inputs, batch.chunks, *_paging(layer, batch, layer.first_row),
                **shape, block_values=block_values, prefill=prefill, num_warps=warps, num_stages=2,
            )  # fmt: skip
    return out


def _paging(layer: RecurrentParams, batch: AttentionMetadata, first_row: int) -> tuple[object, ...]:
    table = batch.state_table
    return (
        batch.req_indices, batch.positions, batch.state, table, table.stride(0), first_row,
        batch.state.shape[1], layer.value_width,
    )  # fmt: skip


@triton.jit
def _row_offsets(
    pages: tl.tensor, rows: tl.tensor, mask: tl.tensor, page_elements: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the arena offsets of `rows` of a sequence's state, whose page table is `pages`."""
    page_rows: tl.constexpr = page_elements // width
    page = tl.load(pages + rows // page_rows, mask=mask, other=0).to(tl.int64)
    return page * page_elements + rows % page_rows * width


@triton.jit
def _conv_state_pointers(
    state: tl.tensor, pages: tl.tensor, first_row: int, index: tl.tensor, mask: tl.tensor,
    page_elements: tl.constexpr, width: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return pointers to the elements `index` of a sequence's flattened convolution state."""
    return (
        state
        + _row_offsets(pages, first_row + index // width, mask, page_elements, width)
        + index % width
    )


@triton.jit(do_not_specialize=["bias_stride", "table_stride", "first_row"])
def _convolve(
    out: tl.tensor, x: tl.tensor, x_stride: int, weights: tl.tensor, bias: tl.tensor,
    bias_stride: int, chunks: tl.tensor, req_indices: tl.tensor, positions: tl.tensor,
    state: tl.tensor, table: tl.tensor, table_stride: int, first_row: int,
    page_elements: tl.constexpr, width: tl.constexpr, channels: tl.constexpr, taps: tl.constexpr,
    block_channels: tl.constexpr, block_rows: tl.constexpr, block_taps: tl.constexpr,
) -> None:  # fmt: skip
    """Each program convolves `block_channels` channels of one chunk, and updates their state."""
    chunk = chunks + 2 * tl.program_id(0)
    first, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 1)
    position = tl.load(positions + first)
    if (count == 0) | (position < 0):
        return
    pages = table + tl.load(req_indices + first) * table_stride
    c = tl.program_id(1) * block_channels + tl.arange(0, block_channels)[None, :]
    inputs, past = x + first * x_stride + c, taps - 1
    for start in range(0, count, block_rows):
        t = start + tl.arange(0, block_rows)[:, None].to(tl.int64)
        inside = (t < count) & (c < channels)
        total = tl.zeros((block_rows, block_channels), tl.float32)
        for tap in tl.static_range(taps):
            source = t + tap - past
            values = tl.load(inputs + source * x_stride, mask=inside & (source >= 0), other=0).to(
                tl.float32
            )
            if start < past:
                stored = inside & (source < 0) & (position > 0)
                old = _conv_state_pointers(
                    state, pages, first_row, (t + tap) * channels + c, stored, page_elements, width
                )
                values += tl.load(old, mask=stored, other=0)
            total += values * tl.load(weights + tap * channels + c, mask=c < channels, other=0)
        if bias is not None:
            total += tl.load(bias + (first + t) * bias_stride + c, mask=inside, other=0)
        tl.store(out + (first + t) * channels + c, total * tl.sigmoid(total), mask=inside)

    # Save the last `past` inputs as the new state. A shorter chunk keeps some of the old state.
    j = tl.arange(0, block_taps)[:, None].to(tl.int64)
    kept, newest = (j < past) & (c < channels), count + j - past
    shifted = kept & (newest < 0) & (position > 0)
    earlier = _conv_state_pointers(
        state, pages, first_row, (count + j) * channels + c, shifted, page_elements, width
    )
    latest = tl.load(inputs + newest * x_stride, mask=kept & (newest >= 0), other=0).to(tl.float32)
    latest += tl.load(earlier, mask=shifted, other=0)
    tl.debug_barrier()  # All reads of the old state must finish before it is overwritten
    tl.store(
        _conv_state_pointers(state, pages, first_row, j * channels + c, kept, page_elements, width),
        latest,
        mask=kept,
    )


@triton.jit
def _l2_normalise(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) + L2_EPS)[:, None]


@triton.jit
def _step(
    s: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor,
    log_decay: tl.tensor, is_delta: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Apply the recurrence to the state `s` for one token. Return the new state and the output."""
    s *= tl.exp(log_decay)[:, None]
    if is_delta:
        v -= tl.sum(s * tl.trans(k), 0)[None, :]
    s += tl.trans(k) * (beta[:, None] * v)
    return s, tl.sum(s * tl.trans(q), 0)[None, :]


@triton.jit
def _load_tokens(
    rows: tl.tensor, real: tl.tensor, head: tl.tensor, qkv: tl.tensor, gates: tl.tensor,
    gates_stride: int, rates: tl.tensor, biases: tl.tensor, width: tl.constexpr,
    heads: tl.constexpr, key_heads: tl.constexpr, key_width: tl.constexpr, block_keys: tl.constexpr,
    is_delta: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return one head's queries, keys, betas and log-decays.

    Rows that are not `real` have no key and no decay, so they leave the state as it is.
    """
    keys: tl.constexpr = key_heads * key_width
    d = tl.arange(0, block_keys)[None, :]
    at = rows[:, None] * (2 * keys + heads * width) + head // (heads // key_heads) * key_width + d
    has_key = real[:, None] & (d < key_width)
    head_gates = gates + rows * gates_stride + head
    a = tl.load(head_gates + is_delta * heads, mask=real, other=0).to(tl.float32)
    a += tl.load(biases + head)
    step = tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a)))
    if is_delta:
        q = _l2_normalise(tl.load(qkv + at, mask=has_key, other=0)) * key_width**-0.5
        k = _l2_normalise(tl.load(qkv + keys + at, mask=has_key, other=0))
        beta = tl.sigmoid(tl.load(head_gates, mask=real, other=0).to(tl.float32))
    else:
        q = tl.load(qkv + heads * width + keys + at, mask=has_key, other=0).to(tl.float32)
        k, beta = tl.load(qkv + heads * width + at, mask=has_key, other=0).to(tl.float32), step
    return q, k, beta, tl.where(real, -tl.load(rates + head) * step, 0)


@triton.jit
def _solve(
    solved: tl.tensor, qkv: tl.tensor, gates: tl.tensor, gates_stride: int, rates: tl.tensor,
    biases: tl.tensor, tiles: tl.tensor, width: tl.constexpr, heads: tl.constexpr,
    key_heads: tl.constexpr, key_width: tl.constexpr, block_keys: tl.constexpr,
    precision: tl.constexpr, is_delta: tl.constexpr,
) -> None:  # fmt: skip
    """Each program computes, for one head and `BLOCK` tokens, all that needs no state.

    The value that each token writes to the state depends on the earlier tokens' writes. So the
    written values `u` solve `(I + L) u = rhs`, where `L` is the strictly lower triangle of
    `overlaps`. This stores the inverse of `I + L`, and the scores of queries for keys. In Mamba2,
    `L` is zero.
    """
    tile, start, head = tiles + 2 * tl.program_id(0), tl.program_id(1) * BLOCK, tl.program_id(2)
    count = tl.load(tile + 1)
    if start >= count:
        return
    t = start + tl.arange(0, BLOCK)
    rows, real = (tl.load(tile) + t).to(tl.int64), t < count
    q, k, beta, log_decay = _load_tokens(
        rows, real, head, qkv, gates, gates_stride, rates, biases, width, heads, key_heads,
        key_width, block_keys, is_delta,
    )  # fmt: skip
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    since_start = tl.cumsum(log_decay, 0)
    between = tl.exp(tl.where(i >= j, since_start[:, None] - since_start[None, :], float("-inf")))
    overlaps = tl.dot(k, tl.trans(k), input_precision=precision) * between * beta[:, None]
    # Invert I + L by merging diagonal blocks that double in size, log2(BLOCK) times. A power series
    # would lose precision, because its large terms must cancel.
    inverse = (i == j).to(tl.float32)
    for level in tl.static_range(LOG2_BLOCK * is_delta):
        joining = tl.where((i > j) & ((i ^ j) >> level == 1), overlaps, 0)
        inverse -= tl.dot(
            tl.dot(inverse, joining, input_precision=precision), inverse, input_precision=precision
        )
    scores = tl.dot(q, tl.trans(k), input_precision=precision) * between
    cells = solved + (rows[:, None] * heads + head) * 2 * BLOCK + j
    tl.store(cells, inverse, mask=real[:, None])
    tl.store(cells + BLOCK, scores, mask=real[:, None])


@triton.jit
def _block(
    s: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor, log_decay: tl.tensor,
    inverse: tl.tensor, scores: tl.tensor, precision: tl.constexpr, is_delta: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Apply `BLOCK` tokens to the state `s` as matrix products. Return the new state and output."""
    since_start, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay)
    decayed = tl.exp(since_start)[:, None]
    read = decayed * tl.dot(q, s, input_precision=precision)
    if is_delta:
        rhs = beta[:, None] * (v - decayed * tl.dot(k, s, input_precision=precision))
        u = tl.dot(inverse, rhs, input_precision=precision)
    else:
        u = beta[:, None] * v
    out = tl.dot(scores, u, read, input_precision=precision)
    u *= tl.exp(whole - since_start)[:, None]
    return tl.dot(tl.trans(k), u, s * tl.exp(whole), input_precision=precision), out


@triton.jit(do_not_specialize=["table_stride", "first_row"])
def _delta_rule(
    out: tl.tensor, solved: tl.tensor, qkv: tl.tensor, gates: tl.tensor, gates_stride: int,
    rates: tl.tensor, biases: tl.tensor, chunks: tl.tensor, req_indices: tl.tensor,
    positions: tl.tensor, state: tl.tensor, table: tl.tensor, table_stride: int, first_row: int,
    page_elements: tl.constexpr, width: tl.constexpr, heads: tl.constexpr, key_heads: tl.constexpr,
    key_width: tl.constexpr, block_keys: tl.constexpr, precision: tl.constexpr,
    is_delta: tl.constexpr, block_values: tl.constexpr, prefill: tl.constexpr,
) -> None:  # fmt: skip
    """Each program advances `block_values` columns of one head's state through one chunk.

    With `prefill` the kernel skips chunks of one row, and without it the kernel skips all others.
    """
    chunk, head = chunks + 2 * tl.program_id(0), tl.program_id(1)
    first, count = tl.load(chunk), tl.load(chunk + 1)
    position = tl.load(positions + first)
    if (count == 0) | (position < 0) | ((count > 1) != prefill):
        return
    d = tl.arange(0, block_keys)
    e = tl.program_id(2) * block_values + tl.arange(0, block_values)[None, :]
    pages = table + tl.load(req_indices + first) * table_stride
    offsets = _row_offsets(
        pages, first_row + head * key_width + d, d < key_width, page_elements, width
    )
    cells, in_state = state + offsets[:, None] + e, (d[:, None] < key_width) & (e < width)
    s = tl.load(cells, mask=in_state & (position > 0), other=0)

    keys: tl.constexpr = key_heads * key_width
    tokens: tl.constexpr = BLOCK if prefill else 1
    for start in range(0, count, tokens):
        t = start + tl.arange(0, tokens)
        rows, real = (first + t).to(tl.int64), t < count
        q, k, beta, log_decay = _load_tokens(
            rows, real, head, qkv, gates, gates_stride, rates, biases, width, heads, key_heads,
            key_width, block_keys, is_delta,
        )  # fmt: skip
        values = qkv + rows[:, None] * (2 * keys + heads * width) + is_delta * 2 * keys
        has_value = real[:, None] & (e < width)
        v = tl.load(values + head * width + e, mask=has_value, other=0).to(tl.float32)
        if prefill:
            own = solved + (rows[:, None] * heads + head) * 2 * BLOCK + tl.arange(0, BLOCK)[None, :]
            inverse = tl.load(own, mask=real[:, None], other=0)
            scores = tl.load(own + BLOCK, mask=real[:, None], other=0)
            s, read = _block(s, q, k, v, beta, log_decay, inverse, scores, precision, is_delta)
        else:
            s, read = _step(s, q, k, v, beta, log_decay, is_delta)
        tl.store(out + (rows[:, None] * heads + head) * width + e, read, mask=has_value)
    tl.store(cells, s, mask=in_state)
