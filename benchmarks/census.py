"""Counts the GPU path's launches and bytes, with no GPU: `python -m benchmarks.census`.

The engine runs at a real model's widths on torch's meta device, where reading any value is an
error. Triton's launches are recorded, and not run.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing import Pipe
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig
from triton.runtime.jit import JITFunction

from benchmarks.real_models import FULL, LINEAR, MODELS, SLIDING
from benchmarks.workload_g import LLAMA_8B
from lora.directory import NO_ADAPTER
from lora.group import TPGroup
from lora.memory.page_plan import Table
from lora.memory.vocabulary import PagedTable, TableUpdate, VocabularyUpdate
from worker.backend import Backend
from worker.config import GIB, Dtype, EngineConfig
from worker.messages import SamplingParams
from worker.models.families import spec_of
from worker.rank_plan import RankPlan
from worker.runner.worker import Worker
from worker.scheduler.step import Chunk, NewSequence, SchedulerOutput
from worker.weights.synthetic import RandomWeights

LAYERS = 2
# Where transformers' defaults for a family are not a real model's widths.
WIDTHS: dict[str, dict[str, Any]] = {
    "llama": LLAMA_8B,
    "ministral": {"head_dim": 128},
    "qwen3": {"intermediate_size": 12288, "num_key_value_heads": 8},  # 8B
    "qwen3_vl_text": {"intermediate_size": 12288, "num_key_value_heads": 8},  # 8B
    "qwen3_moe": {"head_dim": 128},  # 30B-A3B
    "qwen3_5_text": {"layer_types": [LINEAR, FULL]},  # 9B
}
# For the published models: changes that give their first layers every kind of block.
WINDOWED, HYBRID = {"layer_types": [SLIDING, FULL]}, {"layer_types": [LINEAR, FULL]}
FIRST_LAYERS: dict[str, dict[str, Any]] = {
    "DeepSeek-V3": {"first_k_dense_replace": 1},
    "Gemma-4-E2B": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": [SLIDING, FULL] * 2,
    },
    "Gemma-4-26B-A4B": WINDOWED,
    "Gemma-4-31B": WINDOWED,
    "Granite-4.0-H-Tiny": HYBRID,
    "Nemotron-3-Nano-30B-A3B": {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*-"},
    "Qwen3-Next-80B-A3B": HYBRID,
    "Qwen3.5-35B-A3B": HYBRID,
}
# By name: a family, and its `quantization_config`. Together they have every form in memory.
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
QUANTIZED: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-fp8": ("llama", {"quant_method": "fp8"}),  # with the KV cache in FP8 too
    "llama-nf4": ("llama", {"quant_method": "bitsandbytes", "load_in_4bit": True}),
    "llama-nvfp4": ("llama", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "llama-act-order": ("llama", GPTQ | {"bits": 8, "desc_act": True}),
    "qwen3_moe-gptq": ("qwen3_moe", GPTQ),
}
# By name: a multimodal family, its text model, and its other fields.
VISION: dict[str, tuple[str, str, dict[str, Any]]] = {
    "Gemma-3-27B-vision": ("gemma3", "Gemma-3-27B", {}),
    "Gemma-4-31B-vision": ("gemma4", "Gemma-4-31B", {"vision_config": {}}),
    "Qwen3-VL-8B": ("qwen3_vl", "qwen3_vl_text", {}),
}
GREEDY, TOP_K = SamplingParams(), SamplingParams(temperature=0.7, top_k=20, top_p=0.9)
EVERY_OPTION = SamplingParams(
    min_tokens=900, stop_tokens=frozenset([1]), temperature=0.7, top_p=0.9, min_p=0.1,
    presence_penalty=1, repetition_penalty=1.1, logit_bias={5: 1}, logprobs=5, prompt_logprobs=5,
)  # fmt: skip
# Slots 0 to 31 hold rank-16 adapters on every projection. These hold others:
NO_EXPERTS, RANK_256, EVERY_UPDATE = 32, 33, 34
# By name: each sequence's slot and rows, and how all of them sample.
Steps = dict[str, tuple[list[tuple[int, int]], SamplingParams]]
STEPS: Steps = {
    "Decode, base": ([(NO_ADAPTER, 1)] * 32, GREEDY),
    "Decode, 1 adapter": ([(3, 1)] * 30, GREEDY),
    "Decode, 32 adapters": ([(slot, 1) for slot in range(32)], GREEDY),
    "Decode, none on experts": ([(NO_EXPERTS, 1)] * 32, GREEDY),
    "Decode 256, top-k": ([(NO_ADAPTER, 1)] * 256, TOP_K),
    "Decode 256, top-p": ([(NO_ADAPTER, 1)] * 256, replace(TOP_K, top_k=0)),
    "Mixed, 32 adapters": ([(slot, 1) for slot in range(31)] + [(31, 225)], GREEDY),
    "Prefill, 4 adapters": ([(slot, 512) for slot in range(4)], GREEDY),
    "One row, rank 256": ([(RANK_256, 1)], TOP_K),
    "Every update and option": ([(0, 1)] * 252 + [(EVERY_UPDATE, 449)] * 4, EVERY_OPTION),
}
CONTEXT = 512
GATHERS = {"index", "gather", "index_put_"}  # which touch only a part of their first argument


class Launch(NamedTuple):
    name: str
    in_graph: bool
    nbytes: int  # of its tensors, each counted once, but for the weights and the arena
    kernel: Any = None  # the remaining fields are Triton's
    grid: Any = None
    arguments: Any = None
    options: Any = None


class Census(TorchDispatchMode):
    """Records launches, and the most bytes that are allocated at once. Views launch nothing."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: list[Launch] = []
        self.in_graph, self.allocated, self.peak = False, 0, 0
        self.live: weakref.WeakSet[Any] = weakref.WeakSet()
        self.lasting: set[Any] = set()  # the storages that outlive a step

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        results, name = operation(*arguments, **options or {}), operation.overloadpacket.__name__
        for storage in (t.untyped_storage() for t in _on_device(results)):
            if storage not in self.live:
                self.live.add(storage)
                self._allocate(storage.nbytes())
                weakref.finalize(storage, self._allocate, -storage.nbytes())
        if _on_device(results) and not (operation.is_view or "empty" in name or "view" in name):
            touched = arguments[1:] if name in GATHERS else arguments
            nbytes = self._bytes((touched, None if name == "index_put_" else results))
            self.launches.append(Launch(name, self.in_graph, nbytes))
        return results

    def triton(self, kernel: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        # Holding the tensors themselves would count as memory in use.
        stand_ins = [_stand_in(own) if isinstance(own, Tensor) else own for own in arguments]
        launch = kernel.__name__, self.in_graph, self._bytes(arguments), kernel, grid, stand_ins
        self.launches.append(Launch(*launch, options))

    @contextmanager
    def capturing(self, _: Backend) -> Iterator[Callable[..., Any]]:
        def capture(work: Callable[[], None]) -> Callable[[], None]:
            def replay() -> None:
                with patch.object(self, "in_graph", True):
                    work()

            return replay

        yield capture

    def _bytes(self, values: Any) -> int:
        tensors = {id(tensor): tensor for tensor in _on_device(values)}.values()
        return sum(t.nbytes for t in tensors if t.untyped_storage() not in self.lasting)

    def _allocate(self, nbytes: int) -> None:
        self.allocated += nbytes
        self.peak = max(self.peak, self.allocated)


def _stand_in(tensor: Tensor) -> SimpleNamespace:
    """All that Triton asks of a tensor to choose a compiled kernel."""
    offset = tensor.storage_offset() * tensor.itemsize
    return SimpleNamespace(dtype=tensor.dtype, data_ptr=lambda: offset)


class Rehearsal(NamedTuple):
    rank_plan: RankPlan
    start_up: list[Launch]
    steps: dict[str, list[Launch]]
    step_bytes: int  # the peak beside the weights and the arena


def rehearse(model: str, dtype: Dtype = "bfloat16", steps: Steps = STEPS) -> Rehearsal:
    """Start an engine with `LAYERS` layers as on a 24 GB card, and run `steps`.

    `model` is a family, or a name in `QUANTIZED`, `VISION` or `MODELS`. No tower is loaded.
    """
    config = EngineConfig(
        "", "cuda", dtype, max_model_len=2048, cache_memory=4 * GIB, host_cache_memory=0,
        gpu_memory=22 * GIB, self_test=False, kv_cache_dtype="fp8" if "fp8" in model else "auto",
    )  # fmt: skip
    rank_plan = RankPlan(config, spec=spec_of(_config_of(model)))
    backend = Backend.choose(replace(config, device="cpu", kernels="gpu"), rank_plan.dtype)
    with (
        Census() as census,
        patch.object(JITFunction, "run", lambda *a, **k: census.triton(*a, **k)),
        patch.object(Backend, "choose", return_value=replace(backend, device=torch.device("meta"))),
        patch.object(Worker, "_load_tower", return_value=""),
        patch("worker.runner.graphs.capturing", census.capturing),
        patch("worker.runner.readback.to_host", torch.clone),
        patch("worker.runner.runner.to_host", torch.clone),
    ):
        weights = RandomWeights("meta", rank_plan.spec.schemes)
        with patch("torch.equal", return_value=True):  # of the levels and groups of fused modules
            worker = Worker(rank_plan, weights, TPGroup(), Pipe()[1])
        _pretend_adapters(worker)
        start_up, launches = census.launches, {}
        census.lasting, census.peak = set(census.live), census.allocated
        for name, (sequences, sampling) in steps.items():
            step, census.launches = _step(sequences, sampling), []
            worker.runner.input_batch.apply(step)
            census.launches.clear()
            worker.runner.compute(step)
            launches[name] = census.launches
    fixed = rank_plan.weight_bytes - rank_plan.tower_bytes + worker.runner.arena.nbytes
    return Rehearsal(rank_plan, start_up, launches, census.peak - fixed)


def _config_of(model: str) -> Any:
    outer, model, outer_fields = VISION.get(model, ("", model, {}))
    family, quantization = QUANTIZED.get(model, (model, {}))
    family, fields = MODELS.get(model, (family, WIDTHS.get(family, {})))
    fields = fields | {"num_hidden_layers": LAYERS, "tie_word_embeddings": False}
    fields |= FIRST_LAYERS.get(model, {}) | {"quantization_config": quantization}
    if not outer:
        return AutoConfig.for_model(family, **fields)
    if outer == "gemma4":
        fields["use_bidirectional_attention"] = "vision"
    return AutoConfig.for_model(
        outer, text_config=fields, tie_word_embeddings=False, **outer_fields
    )


def _pretend_adapters(worker: Worker) -> None:
    pool, width = worker.runner.pool, worker.runner.pool.layout.lora_targets.hidden.width
    pool._needs[:NO_EXPERTS] = [pool.all_needs(True, False, 16)] * NO_EXPERTS
    pool._needs[NO_EXPERTS] = pool.all_needs(True, False, 16, experts=False)
    pool._needs[RANK_256] = pool.all_needs(True, False, 256)
    pool._needs[EVERY_UPDATE] = pool.all_needs(True, True)
    size = pool.layout.lora_targets.vocabulary.width + 3

    def table(rows: int, cols: int) -> PagedTable:
        place = Table(rows, cols, range(rows), math.ceil(cols / 16) * 16, 8, range(1))
        return PagedTable(place, 1.0, [0], pool.arena, pool.kernels, TPGroup())

    embedding = TableUpdate(a=table(size, 1), b=table(width, 1), affine=table(width, 2))
    added = worker.runner.backend.upload(range(size - 3, size))
    head = TableUpdate(added, table(3, width), table(3, width), table(size, 3))
    pool._vocabularies[EVERY_UPDATE] = VocabularyUpdate(size, embedding, head)


def _step(sequences: list[tuple[int, int]], sampling: SamplingParams) -> SchedulerOutput:
    step = SchedulerOutput()
    for index, (slot, rows) in enumerate(sequences):
        step.new_sequences.append(NewSequence(index, slot, [7], CONTEXT, sampling))
        scored = rows - 1 if sampling.prompt_logprobs else 0
        step.chunks.append(Chunk(index, CONTEXT - rows, rows, True, scored))
    return step


def _on_device(values: Any) -> list[Tensor]:
    return [own for own in tree_leaves(values) if isinstance(own, Tensor) and own.is_meta]


if __name__ == "__main__":
    print(f"{f'With {LAYERS} layers':<28}{'in a graph':>12}{'eager':>8}{'MB':>10}")
    for family in "llama", "qwen3_moe", "qwen3_5_text", "llama-nf4":
        print(family)
        for name, launches in rehearse(family).steps.items():
            in_graph, moved = sum(own.in_graph for own in launches), sum(o.nbytes for o in launches)
            print(f"  {name:<26}{in_graph:>12}{len(launches) - in_graph:>8}{moved / 1e6:>10.1f}")
