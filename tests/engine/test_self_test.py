"""The self-test at start-up, on Triton's kernels in its interpreter, with planted faults."""

import itertools
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from lora.kernels import gpu as lora_gpu
from lora.kernels import reference as lora_reference
from tests.harness import Local, engine_config
from tests.model_configs import MORE_FAMILIES
from tests.tiny import random_prompt
from worker.backend import KERNEL_NAMES, Backend
from worker.kernels import gpu, reference
from worker.kernels.gpu import quantized_matmul, small_floats
from worker.rank_plan import RankPlan
from worker.runner import self_test

SHORT_STEPS = [(0, 0, 18), (1, 0, 1), (2, 0, 2)], [(0, 18, 1), (1, 1, 1), (2, 2, 1)]


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr(self_test, "STEPS", SHORT_STEPS)


def check(zoo, model, replacements, dtype="bfloat16", **settings):
    """Test some kernels. The others are their own twins, which need no test."""
    rank_plan = RankPlan(engine_config(zoo.model(model), dtype=dtype, kernels="gpu", **settings))
    tuned = Backend.choose(rank_plan.config, rank_plan.dtype)
    twins = Backend.choose(engine_config("", kernels="reference"), rank_plan.dtype)
    kernels = {name: twins.kernel(name) for name in KERNEL_NAMES} | replacements
    schemes = rank_plan.spec.schemes
    return self_test.check_kernels(rank_plan, schemes, tuned.with_kernels(kernels), twins)


@pytest.mark.interpreted
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "dtype"),
    [("qwen3-moe", "bfloat16"), ("qwen3.5", "float16"), ("deepseek-v3", "bfloat16")],
)
def test_sound_kernels_pass(zoo, short_steps, model, dtype):
    tuned = Backend.choose(engine_config("", kernels="gpu"), torch.float32)
    assert check(zoo, model, {name: tuned.kernel(name) for name in KERNEL_NAMES}, dtype) == {}


@pytest.mark.interpreted
def test_quantized_weights_and_kv_are_tested_as_they_are_stored(zoo, short_steps, monkeypatch):
    names, settings = ("linear", "attend", "rope_and_cache"), {"quantization": "nf4"}
    kernels, settings["kv_cache_dtype"] = {name: getattr(gpu, name) for name in names}, "fp8"
    assert check(zoo, "qwen3", kernels, **settings) == {}
    monkeypatch.setattr(quantized_matmul, "linear", spoilt(quantized_matmul.linear))
    monkeypatch.setattr(small_floats, "FP8_MAX", small_floats.FP8_MAX / 448)
    assert check(zoo, "qwen3", kernels, **settings).keys() == {"linear", "rope_and_cache"}


@pytest.mark.parametrize("model", MORE_FAMILIES)
def test_attention_and_graphs_are_tested_in_every_family(zoo, short_steps, model):
    def attend(*arguments):
        out = reference.attend(*arguments)
        assert out.isfinite().all()  # so any shared KV was written first
        return out

    assert check(zoo, model, {"attend": attend}) == {}
    assert check(zoo, model, {"attend": spoilt(reference.attend)}).keys() == {"attend"}
    worker = Local(zoo.model(model), pipelined=True, max_num_batched_tokens=20).engine.worker
    assert self_test.check_graph(worker.runner, worker.capacity) == ""


def spoilt(kernel):
    """The kernel, with a quarter of the first row of its output wrong."""

    def run(*arguments):
        result = kernel(*arguments)
        out = arguments[0] if result is None else result
        row = out.flatten(0, -2)[0] if out.dim() > 1 else out
        row[-max(1, len(row) // 4) :] = 9
        return result

    return run


@pytest.mark.parametrize("name", sorted({*KERNEL_NAMES} - {"pack", "shrink", "expand"}))
def test_a_wrong_result_of_any_kernel_is_blamed_on_it_alone(zoo, short_steps, name):
    twin = Backend.choose(engine_config("", kernels="reference"), torch.float32).kernel(name)
    users = {"convolve": "qwen3.5", "delta_rule": "qwen3.5", "add_per_head": "deepseek-v3"}
    model = users.get(name, "qwen3-moe")
    parts = {"shrink", "expand"} if name == "add_low_rank" else set()
    assert check(zoo, model, {name: spoilt(twin)}).keys() == {name} | parts


def test_the_full_steps_find_a_fault_in_tall_tiles_and_one_in_split_contexts(zoo):
    def attend(q, batch, *others):
        return reference.attend(q, batch, *others) * (1 + (batch.decode_spans[:, 2] > 1).any())

    def affine(y, site, tiles):
        if tiles.height == 16:
            lora_reference.affine(y, site, tiles)

    assert check(zoo, "llama", {"attend": attend, "affine": affine}).keys() == {"attend", "affine"}


def test_a_lost_recurrent_state_and_an_ignored_window_show_in_bfloat16(zoo):
    def delta_rule(qkv, projected, layer, batch):
        before, out = batch.state.clone(), reference.delta_rule(qkv, projected, layer, batch)
        batch.state[(batch.state != before) & batch.state.isfinite()] = 0
        return out

    def attend(q, batch, params):
        return reference.attend(q, batch, replace(params, window=1 << 20))

    assert check(zoo, "qwen3.5", {"delta_rule": delta_rule}).keys() == {"delta_rule"}
    assert check(zoo, "mistral", {"attend": attend}).keys() == {"attend"}


def test_a_race_a_stray_write_a_wrong_state_and_an_exception_are_each_named(zoo, short_steps):
    calls = itertools.count()

    def norm(*arguments):
        (out := reference.norm(*arguments)).view(-1)[0] *= 1 + 1e-6 * (next(calls) % 2)
        return out

    def rope_and_cache(qkv, rope, batch, layer):
        batch.cache[batch.block_table[0, -1]] = 0
        return reference.rope_and_cache(qkv, rope, batch, layer)

    def delta_rule(qkv, projected, layer, batch):
        before, out = batch.state.clone(), reference.delta_rule(qkv, projected, layer, batch)
        batch.state[batch.state != before] *= 1.1
        return out

    def gate(*_):
        raise RuntimeError("out of resource: shared memory\nReducing block sizes may help")

    planted = {own.__name__: own for own in (norm, rope_and_cache, delta_rule, gate)}
    failures = check(zoo, "qwen3.5", planted, "float32")
    assert failures.pop("delta_rule").startswith("its result is off by 0.1 ")
    assert failures == {
        "norm": "two runs on the same input differ",
        "rope_and_cache": "its result has NaN in other places than its twin's",
        "gate": "RuntimeError: out of resource: shared memory",
    }


def start(zoo, **options):
    options = {"pipelined": True, "self_test": True, "max_num_seqs": 2} | options
    driver = Local(zoo.model("llama"), max_num_batched_tokens=20, **options)
    driver.verify(driver.ask(zoo.adapter("llama", "all-r3"), random_prompt(5), 2))
    return driver.engine.worker


@pytest.mark.interpreted
def test_no_request_is_answered_by_a_kernel_that_failed(zoo, short_steps, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "attend", spoilt(gpu.attend))
    monkeypatch.setattr(lora_gpu, "expand", lambda *_: None)
    worker = start(zoo, kernels="gpu")
    assert worker.capacity.fallbacks == ("attend", "add_low_rank", "shrink", "expand")
    assert (worker.runner.graphs, worker.runner.backend.kernels.norm) == (None, gpu.norm)
    assert "The kernel attend failed its self-test" in caplog.text


def test_a_kernel_outside_the_graphs_does_not_cost_them(zoo, monkeypatch):
    monkeypatch.setattr(self_test, "check_kernels", lambda *_: {"sample": "wrong"})
    worker = start(zoo)
    assert (worker.capacity.fallbacks, worker.runner.graphs is None) == (("sample",), False)


def cannot_replay():
    raise torch.OutOfMemoryError("out of memory")


def cannot_capture(_):
    raise RuntimeError("operation failed due to a previous error during capture")


@pytest.mark.parametrize(
    ("capture", "cause"),
    [
        (cannot_capture, "during capture"),
        (lambda _: cannot_replay, "out of memory"),
        (lambda work: work() or (lambda: None), "eager step's"),
    ],
)
def test_a_graph_that_fails_gives_way_to_eager_steps(zoo, monkeypatch, caplog, capture, cause):
    monkeypatch.setattr(self_test, "check_kernels", lambda *_: {})
    worker = start(zoo)
    assert (worker.capacity.fallbacks, worker.runner.graphs is None) == ((), False)
    monkeypatch.setattr("worker.runner.graphs.capturing", lambda _: nullcontext(capture))
    worker = start(zoo)
    assert (worker.capacity.fallbacks, worker.runner.graphs) == (("cuda_graphs",), None)
    assert cause in caplog.text


def test_enforce_eager_captures_nothing_and_still_overlaps_steps(zoo, monkeypatch):
    monkeypatch.setattr("worker.runner.graphs.capturing", lambda _: pytest.fail("it captured"))
    worker = start(zoo, enforce_eager=True, self_test=False)
    assert (worker.capacity.fallbacks, worker.runner.graphs, worker.pipelined) == ((), None, True)
