"""Each decoder kernel against its plain-torch twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from worker.kernels import Rotation, reference
from worker.step import Chunk
from worker.tables import Rows, SeatTables


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 55])
def test_linear(backend, randn, assert_close, rows):
    x, weight = randn(rows, 43), randn(150, 43, dtype=backend.stored)
    assert_close(
        backend.kernels.linear(x, backend.kernels.pack(weight)), x.float() @ weight.float().T
    )


@pytest.mark.parametrize("width", [37, 4096])
def test_add_norm(backend, randn, assert_close, width):
    x, residual, weight = randn(5, width), randn(5, width), randn(width)
    twin = residual.clone()
    expected = reference.add_norm(x, twin, weight, 0.1)
    assert_close(backend.kernels.add_norm(x, residual, weight, 0.1), expected)
    assert_close(residual, twin)


@pytest.mark.parametrize(("width", "spread"), [(25, 1), (1536, 1), (64, 40)])
def test_silu_mul(backend, randn, assert_close, width, spread):
    gate_up = randn(5, 2 * width) * spread
    assert_close(backend.kernels.silu_mul(gate_up), reference.silu_mul(gate_up))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "window", "normed"),
    [(3, 1, 64, 999, False), (2, 2, 10, 21, True), (7, 1, 128, 70, True)],
)
def test_rope_and_paged_attention(
    backend, randn, assert_close, heads, kv_heads, width, window, normed
):
    """Three steps of chunks, decodes and padding, over scattered pages that start as NaN."""
    angles = randn(160, width // 2, dtype=torch.float32)
    norms = randn(2, width) / 4 + 1 if normed else None
    rotation = Rotation(torch.cat([angles.cos(), angles.sin()], 1), norms, 1e-5)
    cache = randn(30, 2, 2, kv_heads, 16, width, dtype=backend.stored).fill_(torch.nan)
    twin, tables = cache.clone(), SeatTables(backend, cache, seats=3, context=160)
    tables.pages.copy_(torch.randperm(30).view(3, 10))
    for spans in [
        [(0, 0, 129), (2, 0, 1), (1, 0, 15)],
        [(1, 15, 1), (0, 129, 1), (2, 1, 40)],
        [(0, 130, 1), (1, 16, 1), (2, 41, 1), (0, -1, 1)],
    ]:
        rows = Rows([Chunk(*span, True, 0) for span in spans], np.zeros(3, np.int32))
        batch, qkv = tables.attention(rows), randn(len(rows), (heads + 2 * kv_heads) * width)
        twin_batch, real = replace(batch, cache=twin), batch.positions >= 0
        expected_q = reference.rotate_and_store(qkv.clone(), rotation, twin_batch, 1)
        q = backend.kernels.rotate_and_store(qkv, rotation, batch, 1)
        assert_close(q[real], expected_q[real])
        expected = reference.attend(expected_q, twin_batch, 1, window)
        assert_close(backend.kernels.attend(q, batch, 1, window), expected, backend.stored)
    assert cache.isnan().sum() == twin.isnan().sum()  # nothing else was written
