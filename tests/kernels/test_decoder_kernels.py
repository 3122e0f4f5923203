"""Each decoder kernel against its plain-torch twin."""

import random
from dataclasses import replace

import pytest
import torch

from lora.kernels.reference import tile_sorted
from tests.kernels.batches import input_batch, metadata
from worker.backend import Backend
from worker.config import EngineConfig
from worker.kernels import Activation, AttentionParams, RecurrentParams, RopeParams, reference
from worker.kernels.gpu import card
from worker.scheduler.step import Chunk


@pytest.mark.parametrize("rows", [*range(1, 9), 75])
def test_linear(backend, randn, assert_close, rows):
    x, weight = randn(rows, 43), randn(150, 43, dtype=backend.storage_dtype)
    assert_close(
        backend.kernels.linear(x, backend.kernels.pack(weight)), x.float() @ weight.float().T
    )


def test_grouped_linear(backend, randn, assert_close):
    experts = backend.upload([0] * 19 + [2] + [3] * 5, torch.int64)
    x = randn(25, 43)
    weight = randn(4, 214, 43, dtype=backend.storage_dtype)
    tiles = tile_sorted(experts, 16, 4)
    expected = torch.einsum("ri,roi->ro", x.float(), weight[experts].float())
    assert_close(reference.grouped_linear(x, weight, tiles, 16), expected)
    assert_close(
        backend.kernels.grouped_linear(x, backend.kernels.pack(weight), tiles, 16), expected
    )


@pytest.mark.parametrize(
    ("rows", "width", "weight_rows", "adds"),
    [(6, 37, 1, True), (6, 4096, 6, True), (6, 8, 2, False), (1, 37, 1, True)],
)
def test_norm(backend, randn, assert_close, rows, width, weight_rows, adds):
    x, weights = randn(rows, width), randn(weight_rows, width, dtype=torch.float32)
    residual = randn(rows, width) if adds else None
    twin = residual.clone() if adds else None
    assert_close(
        backend.kernels.norm(x, residual, weights, 0.1), reference.norm(x, twin, weights, 0.1)
    )
    if adds:
        assert_close(residual, twin)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(("rows", "width", "spread"), [(1, 25, 1), (5, 25, 1), (5, 1536, 40)])
def test_gate(backend, randn, assert_close, activation, rows, width, spread):
    x = randn(rows, 2 * width) * spread
    assert_close(backend.kernels.gate(x, activation), reference.gate(x, activation))


def steps(backend, cache, state_pages=0):
    """Batches of chunks, decodes and padding over scattered pages, each with a twin on its own.

    The cache starts as NaN, so a stray write shows as a word that only one of the two has changed.
    """
    twin, inputs = cache.clone(), input_batch(backend, cache, 3, 160, state_pages)
    for spans in [
        [(0, 0, 67), (2, 0, 1), (1, 0, 15)],
        [(1, 15, 1), (0, 67, 2), (2, 1, 40)],
        [(0, 69, 1), (1, 16, 1), (2, 41, 1), (0, -1, 1)],
        [(1, 17, 1)],
    ]:
        batch, state = metadata(inputs, *spans), twin.flatten(1).view(torch.float32)
        yield batch, replace(batch, cache=twin.flatten(0, 1), state=state)
    if state_pages:
        untouched = torch.full_like(cache, torch.nan).view(torch.int32)
        changed = [own.view(torch.int32) != untouched for own in (cache, twin)]
    else:  # each backend orders a head's keys in its own way
        floats = torch.float8_e4m3fn if cache.dtype == torch.uint8 else cache.dtype
        changed = [(~own.view(floats).isnan()).sum((-2, -1)) for own in (cache, twin)]
    assert torch.equal(*changed)


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_width", "value_width"), [(1, 2, 10, 6), (1, 1, 128, 64)]
)
@pytest.mark.parametrize("case", ["random-keys", "nearly-equal-keys", "mamba2"])
def test_convolution_and_delta_rule(
    backend, randn, assert_close, key_heads, heads, key_width, value_width, case
):
    channels, exact = 2 * key_heads * key_width + heads * value_width, {"dtype": torch.float32}
    decay = randn(heads, **exact).exp() / 20, randn(heads, **exact)
    taps, bias = randn(4, channels, **exact), None
    layer = RecurrentParams(taps, *decay, key_heads, key_width, value_width, first_row=3)
    if case == "mamba2":
        layer = replace(layer, first_channel=4, is_delta=False)
    cache = randn(60, 1, 2, 1, 16, 50, dtype=backend.storage_dtype).fill_(torch.nan)
    for batch, twin in steps(backend, cache, state_pages=20):
        projected = randn(len(batch.req_indices), channels + 5 + 2 * heads)
        real = batch.positions >= 0
        if case == "mamba2":
            bias = randn(len(real) if heads == 2 else 1, channels, **exact)
        qkv = reference.convolve(projected, bias, layer, twin)
        assert_close(backend.kernels.convolve(projected, bias, layer, batch)[real], qkv[real])
        qkv += 20 * (case == "nearly-equal-keys")
        expected = reference.delta_rule(qkv, projected, layer, twin)
        assert_close(backend.kernels.delta_rule(qkv, projected, layer, batch)[real], expected[real])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rotary_dim", "window", "norm_rows", "trait"),
    [
        (3, 1, 64, 64, 999, None, "latent"),
        (2, 2, 10, 6, 21, "each", "cap and sinks"),
        (7, 1, 128, 32, 50, "one", ""),
        (2, 1, 16, 16, 21, None, "images"),
    ],
)
def test_rope_and_paged_attention(
    backend, randn, assert_close, heads, kv_heads, width, rotary_dim, window, norm_rows, trait
):
    angles, halves = randn(170, rotary_dim // 2, dtype=torch.float32), 1 if trait == "latent" else 2
    cache = randn(30, 2, halves, kv_heads, 16, width, dtype=backend.storage_dtype).fill_(torch.nan)
    params = AttentionParams(1, window, 0.1, value_start=10 * (trait == "latent"))
    if trait == "cap and sinks":
        params = replace(params, soft_cap=0.3, sinks=randn(heads, dtype=torch.float32))
    params = replace(params, looks_ahead=trait == "images")
    for batches in steps(backend, cache):
        batch, twin = (replace(own, rope_positions=own.positions + 10) for own in batches)
        for start, end in [(0, 2), (2, 5), (9, 40)] if len(batch.positions) > 70 else []:
            batch.lookahead[start:end] = torch.arange(end - start).flip(0)
        qkv = randn(len(batch.req_indices), (heads + halves * kv_heads) * width)
        real = batch.positions >= 0
        norms = (
            norm_rows
            and randn(1 if norm_rows == "one" else len(qkv), 2 * width, dtype=torch.float32) / 4 + 1
        )
        rotation = RopeParams(torch.cat([angles.cos(), angles.sin()], 1), norms, 1e-5)
        expected_q = reference.rope_and_cache(qkv.clone(), rotation, twin, 1)
        alone = backend.kernels.rope_and_cache(
            qkv[:, : heads * width].clone(), rotation, batch, None
        )
        q = backend.kernels.rope_and_cache(qkv, rotation, batch, 1)
        assert_close(q[real], expected_q[real])
        assert torch.equal(alone[real], q[real])
        expected = reference.attend(expected_q, twin, params)
        found = backend.kernels.attend(q, batch, params)
        assert_close(found[real], expected[real], backend.storage_dtype)


def test_latent_attention_at_its_real_width_with_heads_in_several_programs(
    backend, randn, assert_close
):
    cache = randn(2, 1, 1, 1, 16, 576, dtype=backend.storage_dtype)
    inputs, params = (
        input_batch(backend, cache, 1, 32),
        AttentionParams(0, 99, 0.05, value_start=64),
    )
    batch, q = metadata(inputs, (0, 20, 1)), randn(1, 20, 576)
    rope, qk = RopeParams(randn(32, 64, dtype=torch.float32), None, 0), randn(1, 21 * 576)
    rotated = reference.rope_and_cache(qk.clone(), rope, batch, 0)
    expected = reference.attend(q, batch, params)
    assert_close(backend.kernels.rope_and_cache(qk, rope, batch, 0), rotated)
    assert_close(backend.kernels.attend(q, batch, params), expected, backend.storage_dtype)


@pytest.mark.parametrize("generation", [card.AMPERE, card.HOPPER])
@pytest.mark.parametrize("window", [9999, 200])
def test_attention_on_long_contexts(backend, randn, assert_close, monkeypatch, generation, window):
    """A chunk with blocks that need no mask, beside decodes in 19 parts, in 2 and in 1."""
    if not backend.on_gpu:
        monkeypatch.setattr(card, "generation", lambda: generation)
    cache = randn(4 * 150, 1, 2, 1, 16, 16, dtype=backend.storage_dtype)
    inputs, twin_cache = input_batch(backend, cache, 4, 2400), cache[:, 0].clone()
    rope = RopeParams(randn(2400, 16, dtype=torch.float32), None, 0)

    def write(*spans):
        batch = metadata(inputs, *spans)
        return batch, replace(batch, cache=twin_cache), randn(len(batch.positions), 4 * 16)

    batch, twin, qkv = write((0, 0, 2400), (1, 0, 420), (2, 0, 140), (3, 0, 4))
    reference.rope_and_cache(qkv.clone(), rope, twin, 0)
    if backend.kernels.__name__.endswith("cpu"):  # whose cache has a layout of its own
        backend.kernels.rope_and_cache(qkv, rope, batch, 0)
    else:
        cache[:, 0] = twin_cache
    batch, twin, _ = write((0, 2399, 1), (1, 270, 150), (2, 139, 1), (3, 3, 1))
    assert batch.decode_spans[:, 2].unique().tolist() == [1, 2, 19]
    q = randn(153, 2, 16)
    sinks = backend.upload([7, 2], torch.float32)  # heavy, so that counting one twice shows
    params = AttentionParams(0, window, 0.2, sinks=sinks if generation == card.HOPPER else None)
    expected = reference.attend(q, twin, params)
    assert_close(backend.kernels.attend(q, batch, params), expected, backend.storage_dtype)


@pytest.mark.parametrize("seed", range(30))
def test_a_graphs_tables_hold_any_step_and_no_decode_part_is_long(seed):
    draw, backend = random.Random(seed), Backend.choose(EngineConfig(""), torch.float32)
    kv_heads = draw.choice([1, 8, 32])
    inputs = input_batch(backend, torch.zeros(64, 1, 2, kv_heads, 16, 2), 64, 16)
    counts = draw.choices([1, 1, 1, 2, 129, 300], k=draw.randint(1, 64))
    starts = draw.choices([0, 500, 32_000, 130_000], [4, 4, 1, 1], k=len(counts))
    spans = enumerate(zip(starts, counts, strict=True))
    rows = inputs.rows([Chunk(index, *span, True, 0) for index, span in spans])
    tables, padding = inputs.tables(rows), inputs.padding(len(rows), prefill=max(counts) > 1)
    assert all(len(own) <= len(room) for own, room in zip(tables, padding, strict=True))
    total = sum(start + 1 for start, count in zip(starts, counts, strict=True) if count == 1)
    for row, _, parts in tables[3]:
        assert (rows.positions[row] + 1) / parts <= max(128, total * kv_heads / 512 + 1)


@pytest.mark.parametrize("size", [5, 5000])
def test_sample(backend, size):
    if backend.storage_dtype != torch.float32:
        pytest.skip("probabilities are always float32")
    logits = (3 * torch.randn(12, size)).bfloat16().float()  # so that many tie
    logits[:4] = logits[:4].round()
    logits[:, 1] = -torch.inf
    top_p, min_p = [0.9, 0.5, 0, 1] * 3, [0] * 8 + [0.1, 0.5, 0.9, 1]
    options = backend.upload([top_p, min_p], torch.float32)
    probabilities = logits.softmax(1).to(backend.device)
    for uniform in torch.zeros(12), torch.rand(12), torch.full([12], 0.999):
        arguments = probabilities, *options, uniform.to(backend.device, torch.float64)
        assert torch.equal(backend.kernels.sample(*arguments), reference.sample(*arguments))
