"""The checks that Triton's kernels run under here, each with the fault that it must find."""

import mmap

import pytest
import torch
import triton
import triton.language as tl
from transformers import AutoConfig

from lora.batch import LoraBatch
from lora.directory import NO_ADAPTER
from lora.group import TPGroup
from lora.memory.pool import AdapterPool
from tests.harness import Local, engine_config
from tests.kernels import recording
from tests.tiny import random_prompt
from worker.backend import Backend
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.decoder import Decoder
from worker.messages import SamplingParams
from worker.models.families import spec_of
from worker.rank_plan import RankPlan
from worker.runner.input_batch import InputBatch
from worker.scheduler.step import Chunk, NewSequence, SchedulerOutput
from worker.weights.synthetic import RandomWeights, random_adapter

pytestmark = pytest.mark.interpreted


@triton.jit
def _copy(out, x, source_step, target_step, shift):
    i, program = tl.arange(0, 4), tl.program_id(0)
    values = tl.load(x + program * source_step + shift + i)
    tl.store(out + program * target_step + i, values)


@pytest.mark.parametrize(
    ("steps", "source", "cause"),
    [
        ((4, 4, 1), "written", "outside its tensors"),
        ((4, 5, 0), "written", "outside its tensors"),
        ((4, 3, 0), "written", "share a cell"),
        ((-4, 4, 4), "out", "share a cell"),
        ((4, 4, 0), "new", "nothing wrote"),
    ],
)
def test_the_sanitizer_finds_a_planted_fault(steps, source, cause):
    out, written = torch.zeros(100)[:8], torch.arange(100.0)[:8]
    _copy[(2,)](out, written, 4, 4, 0)
    assert torch.equal(out, written)
    with pytest.raises(Exception, match=cause):
        _copy[(2,)](out, {"written": written, "out": out, "new": out.new_empty(8)}[source], *steps)


@triton.jit
def _arithmetic(product, total, a, b):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(product + at, tl.dot(tl.load(a + at), tl.load(b + at)))
    tl.store(total + at, tl.load(a + at) + tl.load(b + at))


def test_bfloat16_is_computed_as_torch_computes_it(monkeypatch):
    def is_right():
        a, b = torch.randint(-200, 200, (2, 16, 16)).bfloat16()
        product, total = torch.zeros(2, 16, 16).bfloat16()
        _arithmetic[(1,)](product, total, a, b)
        exact = (a.float() @ b.float()).bfloat16()
        return torch.equal(product, exact), torch.equal(total, a + b)

    assert is_right() == (True, True)
    monkeypatch.undo()  # Triton's own interpreter
    assert is_right() == (False, False)


def sparse_arena(rank_plan, pages):
    """Only the pages that are touched take memory."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    memory = mmap.mmap(-1, pages * rank_plan.page_bytes, flags)
    return torch.frombuffer(memory, dtype=rank_plan.dtype).view(pages, -1)


@pytest.mark.parametrize("model", ["qwen3-moe", "qwen3.5", "deepseek-v3"])
def test_pages_past_2_to_the_31_elements_give_the_same_bits(zoo, model):
    """Even a state's float32 and an expert record's int32 offsets pass 2**31 there."""
    config = engine_config("", dtype="bfloat16", kernels="gpu")
    rank_plan = RankPlan(config, spec=spec_of(AutoConfig.from_pretrained(zoo.model(model))))
    backend, layout = Backend.choose(config, rank_plan.dtype), rank_plan.layout
    decoder = Decoder(LayerBuilder(rank_plan, RandomWeights("cpu"), backend, TPGroup()))
    modules = [m for p in layout.lora_targets.projections[:5] for m in p.modules]
    adapter = random_adapter(layout, modules, 3, rank_plan.dtype, affine=False)
    x, far = torch.randn(6, rank_plan.spec.hidden.width).bfloat16(), 2**32 // layout.page_elements
    arena = sparse_arena(rank_plan, far + 999)

    def run(first):
        pool = AdapterPool(arena, layout, 1, backend.lora_kernels, TPGroup())
        pool.install(0, adapter, list(range(first + 500, first + 500 + len(adapter.pages))))
        inputs = InputBatch(
            backend, arena, rank_plan.kv_layout.groups, 1, 16, rank_plan.state_pages
        )
        state = tuple(range(first + 1, first + 1 + rank_plan.state_pages))
        sequence = NewSequence(0, 0, [0], 1, SamplingParams(), state_pages=state)
        inputs.apply(SchedulerOutput(new_sequences=[sequence], page_edits=[(0, 0, 0, first)]))
        for start, count in (0, 5), (5, 1):
            rows = inputs.rows([Chunk(0, start, count, False, 0)])
            lora = LoraBatch.of(pool, rows.slots, backend.upload)
            batch = ForwardBatch(inputs.metadata(inputs.tables(rows)), lora)
            hidden = decoder(x[start : start + count], batch)
        return hidden

    assert torch.equal(run(far + 1), run(0))


def test_an_offset_that_overflows_32_bits_is_found(zoo):
    arena = sparse_arena(RankPlan(engine_config(zoo.model("llama"))), 2**21 + 9).flatten()
    with pytest.raises(Exception, match="outside its tensors"):
        _copy[(3,)](torch.zeros(12), arena, 2**30, 4, 0)


def replay_mixes(zoo, model, mixes):
    """A prompt goes on while another decodes, with adapters that the capture did not have."""
    driver = Local(
        zoo.model(model), kernels="gpu", pipelined=True, max_num_seqs=2, max_num_batched_tokens=20
    )
    for names in mixes:
        adapters = [zoo.adapter(model, name) for name in names]
        driver.preload(*filter(None, adapters))
        prompts = random_prompt(3), random_prompt(20)
        driver.verify(*(driver.ask(a, p, 2) for a, p in zip(adapters, prompts, strict=False)))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gemma3", "qwen3-moe", "qwen3.5"])
def test_recorded_launches_are_right_for_another_mix_of_adapters(zoo, monkeypatch, model):
    monkeypatch.setattr("worker.runner.graphs.capturing", recording.capturing)
    replay_mixes(zoo, model, [("all-r3", None), ("saved", "o")])


@pytest.mark.slow
def test_a_value_that_is_frozen_at_the_capture_is_found(zoo, monkeypatch):
    def add_unless_no_row_has_an_adapter(batch, *arguments):
        if (batch.slots.numpy() != NO_ADAPTER).any():
            add_low_rank(batch, *arguments)

    add_low_rank = LoraBatch.add_low_rank
    monkeypatch.setattr(LoraBatch, "add_low_rank", add_unless_no_row_has_an_adapter)
    replay_mixes(zoo, "llama", [["o"]])  # a plain call in place of a replay hides the fault
    monkeypatch.setattr("worker.runner.graphs.capturing", recording.capturing)
    with pytest.raises(AssertionError, match="Adapter"):
        replay_mixes(zoo, "llama", [["o"]])
