"""The paged LoRA kernels against their plain-torch twins, and the twins against `B @ A @ x`."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from lora.batch import LoraBatch
from lora.checkpoint.config import MAX_RANK
from lora.checkpoint.files import open_tensors, read_plan
from lora.checkpoint.folder import CONFIG, WEIGHTS
from lora.checkpoint.plan import LoadPlan, ModuleUpdate
from lora.checkpoint.update_values import UpdateValues
from lora.directory import NO_ADAPTER, DirectoryLayout
from lora.group import TPGroup
from lora.kernels import Tiles, reference
from lora.layout import Axis, LoraTargets, Module, Projection, Shard
from lora.memory.packing import pack
from lora.memory.page_plan import PagePlan
from lora.memory.pool import AdapterPool
from lora.memory.tiling import tile_rows

# By slot, each module's rank.
RANKS = [{"a": 1, "b": 3}, {"b": 24}, {"a": 67, "b": 8}]


def write_adapter(folder, projection, ranks):
    """Returns the dense update."""
    tensors, updates = {}, []
    for module in projection.modules:
        rank = ranks.get(module.name, 0)
        a, b = (
            torch.randn(shape).bfloat16()
            for shape in [(rank, projection.input.width), (module.width, rank)]
        )
        if rank:
            tensors |= {f"{module.name}.lora_A.weight": a, f"{module.name}.lora_B.weight": b}
        updates.append(b.float() @ a.float() * 0.25 / max(rank, 1))
    folder.mkdir()
    config = {
        "peft_type": "LORA",
        "lora_alpha": 0.25,
        "rank_pattern": ranks,
        "target_modules": list(ranks),
    }
    (folder / CONFIG).write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS)
    return torch.cat(updates)


def check(
    backend, randn, assert_close, tmp_path, widths, page_elements, ranks, slots, fixed_tables=False
):
    inputs, *outputs = (Axis("", width) for width in widths)
    projection = Projection(
        inputs, tuple(Module(n, (axis,)) for n, axis in zip("ab", outputs, strict=True))
    )
    lora_targets = LoraTargets((projection,), (), inputs, inputs)
    layout = DirectoryLayout(lora_targets, Shard(), False, page_elements)
    updates = [write_adapter(tmp_path / str(i), projection, own) for i, own in enumerate(ranks)]
    folders = [tmp_path / str(slot) for slot in range(len(ranks))]
    images = [
        pack(
            PagePlan(read_plan(f, lora_targets), layout),
            UpdateValues(open_tensors(f), None, "cpu"),
            backend.storage_dtype,
        )
        for f in folders
    ]
    free = torch.randperm(sum(len(image.pages) for image in images) + 3).tolist()
    arena = randn(len(free), page_elements, dtype=backend.storage_dtype).fill_(torch.nan)
    pool = AdapterPool(arena, layout, len(ranks), backend.lora_kernels, TPGroup())
    for slot, image in enumerate(images):
        pool.install(slot, image, [free.pop() for _ in image.pages])

    batch = LoraBatch.of(pool, np.array(slots, np.int32), backend.upload)
    if fixed_tables:
        table = functional.pad(batch.tiles.table, (0, 0, 0, len(slots) - len(batch.tiles.table)))
        tiles = Tiles(table, batch.tiles.height, MAX_RANK)
        batch = replace(batch, tiles=tiles, needs=pool.all_needs(True, True))
    x, before = randn(len(slots), widths[0]), randn(len(slots), sum(widths[1:]))
    found, twin, dense = before.clone(), before.clone(), before.float().cpu().clone()
    batch.adapt(found, x, 0)
    pool.kernels = reference
    batch.adapt(twin, x, 0)
    for row, slot in enumerate(slots):
        if slot != NO_ADAPTER:
            dense[row] += updates[slot] @ x[row].float().cpu()
    assert_close(twin.cpu(), dense)
    if backend.lora_linear:
        weight = backend.kernels.pack(randn(before.shape[1], widths[0], dtype=arena.dtype))
        apart = backend.kernels.linear(x, weight)
        backend.lora_kernels.add_low_rank(apart, x, pool.tables[0], batch.tiles)
        assert torch.equal(backend.lora_linear(x, weight, pool.tables[0], batch.tiles), apart)
    assert_close(found, twin)
    base_rows = [slot == NO_ADAPTER for slot in slots]
    assert torch.equal(found[base_rows], before[base_rows])


@pytest.mark.parametrize(
    ("widths", "page_elements"),
    [((192, 320, 64), 1 << 14), ((75, 9, 131), 512), ((700, 48, 300), 2880)],
    ids=["aligned", "ragged-and-tiled", "wider-than-a-page-allows"],
)
@pytest.mark.parametrize("fixed_tables", [False, True], ids=["eager", "fixed-tables"])
def test_mixed_ranks(backend, randn, assert_close, tmp_path, widths, page_elements, fixed_tables):
    slots = [2, NO_ADAPTER, *[0] * 19, 1, NO_ADAPTER, 1]
    check(backend, randn, assert_close, tmp_path, widths, page_elements, RANKS, slots, fixed_tables)


@pytest.mark.parametrize("slots", [[2], [0, 2], [2, 1, 0] * 14], ids=len)
def test_decodes(backend, randn, assert_close, tmp_path, slots):
    check(backend, randn, assert_close, tmp_path, (300, 200, 117), 1 << 14, RANKS, slots)


def test_a_long_prefill(backend, randn, assert_close, tmp_path):
    slots = [1] * 129 + [NO_ADAPTER] * 300 + [0] * 127
    check(backend, randn, assert_close, tmp_path, (80, 32, 144), 1 << 14, RANKS, slots)


def test_ranks_1_and_512_together(backend, randn, assert_close, tmp_path):
    ranks = [{"a": 1}, {"a": 512, "b": 511}]
    check(backend, randn, assert_close, tmp_path, (48, 32, 24), 1024, ranks, [0, 1, 1])


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_exactly_the_adapted_rows(seed):
    draw = np.random.default_rng(seed)
    slots = np.repeat(draw.integers(-1, 3, 12), draw.integers(1, 40, 12)).astype(np.int32)
    covered = np.full_like(slots, NO_ADAPTER)
    for slot, first, count in tile_rows(slots, 16):
        assert 0 < count <= 16
        assert slot != NO_ADAPTER
        assert (covered[first : first + count] == NO_ADAPTER).all()
        covered[first : first + count] = slot
    assert (covered == slots).all()


@pytest.mark.parametrize("seed", range(8))
def test_tiles_made_on_the_device_are_those_made_on_the_host(backend, seed):
    draw = np.random.default_rng(seed)
    keys = np.sort(draw.integers(0, 6, draw.integers(1, 600))).astype(np.int32)
    tile_sorted, on_device = backend.lora_kernels.tile_sorted, backend.upload(keys, torch.int64)
    found = tile_sorted(on_device, 16, 6).cpu().numpy()
    assert np.array_equal(found[found[:, 2] > 0], tile_rows(keys, 16))
    assert not found[found[:, 2] == 0].any()
    values = np.array([[70, NO_ADAPTER], [0, 9], [NO_ADAPTER, 5]], np.int32)
    found = tile_sorted(on_device, 16, 6, backend.upload(values).T).cpu().numpy()
    assert np.array_equal(found[found[:, 2] > 0], tile_rows(values.T.ravel()[keys], 16))


def test_affine(backend, randn, assert_close):
    """Two modules, of which the first has no term and the second is three strips wide."""
    modules = Module("a", (Axis("", 9),)), Module("b", (Axis("", 150),))
    layout = DirectoryLayout(
        LoraTargets((), (modules,), Axis("", 1), Axis("", 1)), Shard(), False, 512
    )
    terms = randn(2, 150, dtype=backend.storage_dtype)
    values = SimpleNamespace(norm_affine=lambda *_: terms.float().cpu())
    image = pack(
        PagePlan(LoadPlan({"b": ModuleUpdate(vector="key")}, 1), layout),
        values,
        backend.storage_dtype,
    )
    pool = AdapterPool(
        randn(3, 512, dtype=backend.storage_dtype), layout, 2, backend.lora_kernels, TPGroup()
    )
    pool.install(1, image, [2])
    batch = LoraBatch.of(pool, np.array([NO_ADAPTER, *[1] * 17], np.int32), backend.upload)
    y = randn(18, 159)
    twin, expected = y.clone(), y.float().clone()
    expected[1:, 9:] = expected[1:, 9:] * (1 + terms[0].float()) + terms[1]
    backend.lora_kernels.affine(y, pool.tables[0], batch.tiles)
    reference.affine(twin, pool.tables[0], batch.tiles)
    assert_close(twin, expected)
    assert_close(y, twin)


@pytest.mark.parametrize(("width", "stride", "height"), [(2, 16, 70), (75, 80, 17)])
def test_project(backend, randn, assert_close, width, stride, height):
    arena = randn(5, 512, dtype=backend.storage_dtype).fill_(torch.nan)
    pages = backend.upload([3, 0, 4])
    matrix, x = randn(height, width, dtype=backend.storage_dtype), randn(19, width)
    for page, rows in zip(
        pages, functional.pad(matrix, (0, stride - width)).split(512 // stride), strict=True
    ):
        arena[page, : rows.numel()] = rows.flatten()
    twin = reference.project(x, arena, pages, stride, height)
    assert_close(twin, x.float() @ matrix.float().T)
    assert_close(backend.lora_kernels.project(x, arena, pages, stride, height), twin)


@pytest.mark.parametrize(("keys", "values", "page_elements"), [(64, 64, 1 << 14), (27, 70, 512)])
def test_an_absorbed_projection(
    backend, randn, assert_close, tmp_path, keys, values, page_elements
):
    latent, heads = Axis("", 75), Axis("", 3, keys + values)
    projection = Projection(latent, (Module("a", (heads,)),), absorbed=True)
    lora_targets = LoraTargets((projection,), (), latent, latent)
    layout = DirectoryLayout(lora_targets, Shard(), False, page_elements)
    update = write_adapter(folder := tmp_path / "a", projection, {"a": 19}).view(3, -1, 75)
    plan = PagePlan(read_plan(folder, lora_targets), layout)
    packed = pack(plan, UpdateValues(open_tensors(folder), None, "cpu"), backend.storage_dtype)
    arena = randn(2 * plan.pages, page_elements, dtype=backend.storage_dtype).fill_(torch.nan)
    pool = AdapterPool(arena, layout, 1, backend.lora_kernels, TPGroup())
    pool.install(0, packed, list(range(0, len(arena), 2)))
    batch = LoraBatch.of(pool, np.array([NO_ADAPTER, *[0] * 18], np.int32), backend.upload)
    for matrices, first, transposed in (
        (update[:, :keys], 0, True),
        (update[:, keys:].mT, keys, False),
    ):
        x, before = (randn(3, 19, width) for width in matrices.shape[1:])
        expected = before.float().cpu().clone()
        expected[:, 1:] += x[:, 1:].float().cpu() @ matrices
        for pool.kernels in backend.lora_kernels, reference:
            batch.adapt_heads(found := before.clone(), x, 0, first, transposed)
            assert_close(found.cpu(), expected)
