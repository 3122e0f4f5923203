"""Products with quantized weights, and the KV cache in FP8, against their plain-torch twins."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from lora.kernels.reference import tile_sorted
from tests.kernels.batches import input_batch, metadata
from tests.kernels.test_decoder_kernels import steps
from worker.backend import Backend
from worker.config import EngineConfig
from worker.kernels import VALUES, AttentionParams, RopeParams, reference
from worker.kernels.quantized import WHOLE_ROW, Encoding, QuantizedWeight
from worker.models.scheme import Scheme
from worker.weights.synthetic import RandomWeights

SCHEMES = {
    "int4": Scheme(Encoding.INT4, 32),
    "int4-zeros": Scheme(Encoding.INT4, 128, torch.float16, has_zeros=True),
    "int4-act-order": Scheme(Encoding.INT4, 32, torch.float16, has_zeros=True, act_order=True),
    "int8": Scheme(Encoding.INT8, 48, has_zeros=True),
    "fp4": Scheme(Encoding.FP4, 16),
    "fp8": Scheme(Encoding.FP8, WHOLE_ROW, torch.float32),
    "nf4": Scheme(Encoding.TABLE4, 64, torch.float32),
}


def random_weight(backend, scheme, outputs, cols, inputs=None):
    shape = outputs, inputs or cols.stop
    reader = RandomWeights("", {"w": scheme}).reader("w", shape, backend.device)
    return replace(reader.load(range(outputs), cols), exact=backend.storage_dtype == torch.float32)


@pytest.fixture
def assert_close(assert_close, backend):
    """With 16-bit storage, a kernel may compute in 16 bits."""
    return partial(assert_close, rounded_to=backend.storage_dtype)


@pytest.mark.parametrize("scheme", ["int4-zeros", "nf4"])
@pytest.mark.parametrize("size", [0, 1e-35, 1e-9, 1, 1e30, torch.inf, torch.nan])
def test_fixed_point_loses_less_than_float16_weights_and_hides_no_overflow(scheme, size):
    backend = Backend.choose(EngineConfig(""), torch.float16)
    weight, x = random_weight(backend, SCHEMES[scheme], 200, range(512)), torch.randn(2, 512)
    x[:, 7] = 300  # as in the outlier features of real models
    x[0] *= size
    found, dense = backend.kernels.linear(x, backend.kernels.pack(weight)), weight.dense().double()
    exact, in_float16 = x.double() @ dense.T, x.double() @ dense.half().double().T
    errors, bounds = ((own - exact).norm(dim=1) for own in (found, in_float16))
    assert errors[1] < bounds[1]
    assert errors[0] <= bounds[0] + 1e-33 if size < torch.inf else not found[0].isfinite().any()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_linear(backend, randn, assert_close, scheme):
    weight = random_weight(backend, SCHEMES[scheme], 70, range(160))
    packed, dense = backend.kernels.pack(weight), weight.dense()
    for rows in 1, 3, 19, 75:
        x = randn(rows, 160)
        assert_close(backend.kernels.linear(x, packed), x.float() @ dense.T)


@pytest.mark.parametrize("seed", range(6))
def test_linear_on_random_shapes_and_cuts(backend, randn, assert_close, seed):
    draw = random.Random(f"{seed} {backend.storage_dtype}")
    start, inputs = draw.choice([0, 16, 50, 192]), draw.choice([1, 7, 100, 192, 401])
    scheme, cols = draw.choice(list(SCHEMES.values())), range(start, start + inputs)
    weight = random_weight(backend, scheme, draw.randint(1, 110), cols, cols.stop + 40)
    for rows in 1, draw.randint(2, 70):
        x = randn(rows, inputs)
        found = backend.kernels.linear(x, backend.kernels.pack(weight))
        assert_close(found, x.float() @ weight.dense().T)


@pytest.mark.parametrize("scheme", ["int4-act-order", "fp8", "nf4"])
def test_grouped_linear(backend, randn, assert_close, scheme):
    def expert():
        weight = random_weight(backend, SCHEMES[scheme], 70, range(48, 150), 200)
        if weight.group_index is not None:
            return replace(weight, group_index=weight.group_index[torch.randperm(102)])
        return replace(weight, levels=weight.levels.roll(1)) if scheme == "nf4" else weight

    experts, stack = (
        backend.upload([0] * 19 + [2] + [3] * 5, torch.int64),
        [expert() for _ in "1234"],
    )
    x, tiles = randn(25, 102), tile_sorted(experts, 16, 4)
    dense = torch.stack([weight.dense() for weight in stack])
    packed = backend.kernels.pack(QuantizedWeight.stack(stack))
    expected = torch.einsum("ri,roi->ro", x.float(), dense[experts])
    assert_close(backend.kernels.grouped_linear(x, packed, tiles, 16), expected)


def test_every_fp8_code_is_read_as_torch_reads_it(backend):
    codes = backend.upload([code for code in range(256) if code % 128 < 127], torch.uint8)[:, None]
    ones = torch.ones(1, len(codes), device=backend.device)
    weight = QuantizedWeight(Encoding.FP8, 1, WHOLE_ROW, codes, ones, ones[0])
    x = ones[:, :1].to(backend.compute_dtype)
    found = backend.kernels.linear(x, backend.kernels.pack(weight))
    assert torch.equal(found.float(), codes.view(torch.float8_e4m3fn).float().T)


def test_kv_is_rounded_to_fp8_as_torch_rounds_it(backend):
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact + exact.roll(1)) / 2
    values = torch.cat([exact, ties, ties * 1.01, ties * 0.99, exact * 100, exact / 100])
    values = torch.cat([values, -values]).to(backend.device, backend.compute_dtype)
    cache = values.new_zeros((1, 1, 2, 1, 16, len(values)), dtype=torch.uint8)
    batch = metadata(input_batch(backend, cache, 1, 16), (0, 0, 1))
    rope = RopeParams(torch.ones(1, 2, device=backend.device), None, 0.1)
    backend.kernels.rope_and_cache(values.repeat(1, 3), rope, batch, 0)
    expected = values.float().clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(cache[0, 0, VALUES, 0, 0], expected.view(torch.uint8))


def test_attention_on_kv_in_fp8(backend, randn, assert_close):
    nan = randn(30, 2, 2, 2, 16, 24).fill_(torch.nan).to(torch.float8_e4m3fn)
    # With no rotation, the kernel and its twin round the same keys.
    rope = RopeParams(backend.upload([[1, 0]] * 160, torch.float32), None, 0)
    params = AttentionParams(1, 50, 0.2)
    for batch, twin in steps(backend, nan.view(torch.uint8)):
        qkv, real = randn(len(batch.positions), 8 * 24), batch.positions >= 0
        q = reference.rope_and_cache(qkv.clone(), rope, twin, 1)
        backend.kernels.rope_and_cache(qkv, rope, batch, 1)
        found = backend.kernels.attend(q, batch, params)
        assert_close(
            found[real],
            reference.attend(q, twin, params)[real],
            rounded_to=backend.compute_dtype,
        )
