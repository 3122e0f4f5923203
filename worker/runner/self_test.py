"""The self-test at start-up: each kernel against its plain-torch twin, and a graph against eager.

Kernels are tested before the weights load, on random layers with the model's shapes. Every call
that those layers make is checked, so a new kernel needs no code here. The comparison relies on
Triton's kernels having the same memory layouts as their twins, which Numba's do not.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora.batch import LoraBatch
from lora.directory import NO_ADAPTER, ROW_ALIGN
from lora.group import TPGroup
from lora.layout import Module, Projection
from lora.memory.pool import AdapterPool
from worker.backend import KERNEL_NAMES, Backend
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.decoder import Layer
from worker.messages import Capacity, SamplingParams
from worker.models.blocks import AttentionSpec, BlockSpec, CacheSpec, LayerSpec, VectorSpec
from worker.models.scheme import Scheme
from worker.models.spec import ModelSpec, parts_of
from worker.rank_plan import RankPlan
from worker.runner.input_batch import InputBatch
from worker.runner.runner import ModelRunner
from worker.scheduler.step import Chunk, NewSequence, SchedulerOutput
from worker.weights.synthetic import RandomWeights, random_adapter

# Each step's chunks, as (sequence, first position, rows). The first step is the size of a batch of
# decodes. The second is long enough for tall tiles, even when 160 experts share its rows. The third
# has contexts that are split.
STEPS = (
    [(0, 0, 40), (1, 0, 1), (2, 0, 17)],
    [(0, 40, 340), (1, 1, 370), (2, 17, 1)],
    [(0, 380, 1), (1, 371, 1), (2, 18, 1)],
)
WINDOW = 100  # in place of a model's longer sliding window, whose edge these steps would not reach
MAX_POSITIONS = 384
SLOTS = 0, 1, NO_ADAPTER  # by sequence
# `shrink` and `expand` are checked together, as `add_low_rank`, since each implementation has its
# own layout for what passes between them.
PARTS = {"add_low_rank": ("shrink", "expand")}


def check_kernels(
    rank_plan: RankPlan, schemes: Mapping[str, Scheme], backend: Backend, twins: Backend
) -> dict[str, str]:
    """The kernels that failed, each with the cause. `schemes` are those of the base weights.

    Raises `RuntimeError` if a kernel has left the device unusable.
    """
    torch.manual_seed(0)
    checker = _Checker(_tolerance(backend))
    pairs = {name: (backend.kernel(name), twins.kernel(name)) for name in KERNEL_NAMES}
    checks = {n: partial(checker.check, n, *two) for n, two in pairs.items() if two[0] != two[1]}
    if checks:
        _run_layers(rank_plan, schemes, checked := backend.with_kernels(checks))
        _run_head(rank_plan, checked)
    failures = checker.failures
    return failures | {part: failures[n] for n in PARTS.keys() & failures for part in PARTS[n]}


def check_graph(runner: ModelRunner, capacity: Capacity) -> str:
    """Replay a prefill and a decode graph on other rows than at capture. Returns what was wrong."""
    assert runner.graphs is not None
    layout, slot, used = runner.pool.layout, NO_ADAPTER, capacity.sequence_pages(1)
    modules = [module for site in layout.sites[:2] for module in site.projection.modules]
    adapter = random_adapter(layout, modules, 3, runner.backend.storage_dtype, affine=True)
    if used + len(adapter.pages) <= capacity.pages:
        runner.pool.install(slot := 0, adapter, list(range(used, used + len(adapter.pages))))
    count = min(5, capacity.max_model_len, runner.config.token_budget)
    edits = [(group, 0, 0, group) for group in range(len(capacity.kv_groups))]
    tokens, state = list(range(count)), tuple(range(len(edits), used))
    sequence = NewSequence(0, slot, tokens, count, SamplingParams(), state_pages=state)
    runner.input_batch.apply(SchedulerOutput(new_sequences=[sequence], page_edits=edits))
    for length in count, 1:
        rows = runner.input_batch.rows([Chunk(0, 0, length, False, 0)])
        padded, replayed = runner.graphs.find(rows), runner.forward(rows, {}).clone()
        assert padded is not None
        eager = runner.graphs.without_replay(padded)[:length]
        if not replayed.isfinite().all():
            return "its result is not finite"
        if cause := _difference(replayed, eager, _tolerance(runner.backend), "the eager step's"):
            return cause
    return ""


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]:.300}"


class _Checker:
    def __init__(self, tolerance: float) -> None:
        self.failures: dict[str, str] = {}
        self._tolerance = tolerance

    def check(
        self, name: str, kernel: Callable[..., Any], twin: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Called in a kernel's place. Compares it with its twin on these arguments.

        Only the twin's result and writes remain, so that one kernel's fault causes no others.
        """
        if name in self.failures:
            return twin(*arguments)
        tensors = list(_tensors(arguments))
        before = [tensor.clone() for tensor in tensors]

        def effects(result: Any) -> list[Tensor]:
            """The result, and the arguments as they are now. Those are then put back."""
            found = [result] if isinstance(result, Tensor) else []
            for tensor, old in zip(tensors, before, strict=True):
                found.append(old if _same_bits(tensor, old) else tensor.clone())
                tensor.copy_(old)
            return found

        try:
            first, second = effects(kernel(*arguments)), effects(kernel(*arguments))
        except Exception as error:  # Triton raises many kinds, as when it cannot compile a kernel
            self.failures[name] = one_line(error)
            try:
                effects(None)
            except RuntimeError:
                raise RuntimeError(
                    f"the kernel {name} crashed in its self-test ({one_line(error)}); report this "
                    "with the output of `polyrank doctor`, and give --kernels reference meanwhile"
                ) from error
            return twin(*arguments)
        result = twin(*arguments)
        outcomes: list[tuple[Tensor, Tensor | None]] = list(zip(tensors, before, strict=True))
        if isinstance(result, Tensor):
            outcomes.insert(0, (result, None))
        for found, again, (wanted, old) in zip(first, second, outcomes, strict=True):
            if not _same_bits(found, again):
                self.failures[name] = "two runs on the same input differ"
            elif cause := _difference(found, wanted, self._tolerance, "its twin's", old):
                self.failures[name] = cause
        return result


def _run_layers(rank_plan: RankPlan, schemes: Mapping[str, Scheme], backend: Backend) -> None:
    """Run `STEPS` through one layer of each kind, with two adapters and the base model."""
    rank_plan, group = copy.copy(rank_plan), TPGroup(rank_plan.shard)
    rank_plan.max_model_len, specs = MAX_POSITIONS, _distinct_layers(rank_plan.spec, schemes)
    build = LayerBuilder(rank_plan, RandomWeights(backend.device.type, schemes), backend, group)
    layers, pool = [Layer(spec, build) for spec in specs], _pool(rank_plan, backend, specs)
    inputs, spec = _input_batch(rank_plan, backend), rank_plan.spec
    for step in STEPS:
        rows = inputs.rows([Chunk(*own, False, 0) for own in step])
        rows.lookahead[: rows.counts[0]] = np.arange(rows.counts[0])[::-1]  # as if it were an image
        lora = LoraBatch.of(pool, rows.slots, backend.upload)
        width = spec.per_layer_inputs.norm.modules[0].width if spec.per_layer_inputs else 0
        layer_inputs = _randn(backend, len(rows), len(spec.layers), width)
        batch = ForwardBatch(inputs.metadata(inputs.tables(rows)), lora, layer_inputs)
        for layer in layers:
            x, residual = _randn(backend, 2, len(rows), spec.hidden.width)
            layer(x.clone(), residual.clone(), batch)


def _input_batch(rank_plan: RankPlan, backend: Backend) -> InputBatch:
    """The sequences of `STEPS`, on scattered pages that are not yet written."""

    def unwritten(pages: int, elements: int, dtype: torch.dtype) -> Tensor:
        return torch.full((pages, elements), torch.nan, dtype=dtype, device=backend.device)

    layout, state_pages = rank_plan.kv_layout, rank_plan.state_pages
    places = [
        (group, sequence, index)
        for (group, own), sequence in product(enumerate(layout.kv_groups), range(len(SLOTS)))
        for index in range(math.ceil(MAX_POSITIONS / own.page_tokens))
    ]
    kv_dtype = torch.float8_e4m3fn if rank_plan.kv_dtype == torch.uint8 else rank_plan.kv_dtype
    arena = unwritten(len(places), layout.page_elements, kv_dtype).view(rank_plan.kv_dtype)
    inputs = InputBatch(backend, arena, layout.groups, len(SLOTS), MAX_POSITIONS, state_pages)
    # The state has a tensor of its own here, so that it is compared in its own dtype.
    inputs.state = unwritten(len(SLOTS) * state_pages, rank_plan.page_bytes // 4, torch.float32)
    states = torch.randperm(len(inputs.state)).view(len(SLOTS), state_pages).tolist()
    sequences = [
        NewSequence(index, slot, [0], 1, SamplingParams(), state_pages=tuple(states[index]))
        for index, slot in enumerate(SLOTS)
    ]
    pages = np.random.default_rng(0).permutation(len(places))
    edits = [(*place, int(page)) for place, page in zip(places, pages, strict=True)]
    inputs.apply(SchedulerOutput(new_sequences=sequences, page_edits=edits))
    return inputs


def _run_head(rank_plan: RankPlan, backend: Backend) -> None:
    """Run the kernels that come after the layers."""
    width = -(-rank_plan.spec.hidden.width // ROW_ALIGN) * ROW_ALIGN
    arena, pages = _randn(backend, 2, 40 * width), backend.upload([1, 0])
    backend.lora_kernels.project(_randn(backend, 3, width), arena, pages, width, 70)
    # Rounding decides between neighbours in a flat distribution, so this one has a few peaks.
    probabilities = (8 * torch.randn(3, rank_plan.spec.vocabulary.width)).softmax(1)
    top_p, min_p = backend.upload([[0.9, 0.5, 1], [0, 0, 0.01]], torch.float32)
    uniform = backend.upload([0.95, 0.3, 0.8], torch.float64)
    backend.kernels.sample(probabilities.to(backend.device), top_p, min_p, uniform)


def _distinct_layers(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> list[LayerSpec]:
    """A layer of each kind, in order, with those whose KV they read."""

    def kind(layer: LayerSpec) -> object:
        projections = list(parts_of(layer, Projection))
        shapes = tuple((p.input.width, p.modules[0].width, len(p.modules)) for p in projections)
        formats = frozenset(
            (p.input.width, schemes.get(m.name)) for p in projections for m in p.modules
        )
        return shapes, formats, *(cache.window for cache in parts_of(layer, CacheSpec))

    def with_short_window(block: BlockSpec) -> BlockSpec:
        if isinstance(body := block.body, AttentionSpec) and body.cache.window:
            cache = replace(body.cache, window=min(body.cache.window, WINDOW))
            return replace(block, body=replace(body, cache=cache))
        return block

    chosen = {kind(layer): index for index, layer in enumerate(spec.layers)}.values()
    read = {cache.name for index in chosen for cache in parts_of(spec.layers[index], CacheSpec)}
    return [
        replace(layer, blocks=tuple(map(with_short_window, layer.blocks)))
        for index, layer in enumerate(spec.layers)
        if index in chosen or any(own.name in read for own in parts_of(layer, AttentionSpec))
    ]


def _pool(rank_plan: RankPlan, backend: Backend, layers: list[LayerSpec]) -> AdapterPool:
    """A pool with LoRA on all of the layers in slot 0, and with affine updates too in slot 1."""
    projections = list(parts_of(tuple(layers), Projection))
    every: list[Module] = [module for p in projections for module in p.modules]
    dense = [module for p in projections if not p.stacked for module in p.modules]
    dense += [module for own in parts_of(tuple(layers), VectorSpec) for module in own.modules]
    adapters = [
        random_adapter(rank_plan.layout, every, 24, backend.storage_dtype, affine=False),
        random_adapter(rank_plan.layout, dense, 3, backend.storage_dtype, affine=True),
    ]
    free = torch.randperm(sum(len(adapter.pages) for adapter in adapters)).tolist()
    shape = len(free), rank_plan.page_elements
    arena = torch.empty(shape, dtype=backend.storage_dtype, device=backend.device)
    pool = AdapterPool(arena, rank_plan.layout, 2, backend.lora_kernels, TPGroup(rank_plan.shard))
    for slot, adapter in enumerate(adapters):
        pool.install(slot, adapter, [free.pop() for _ in adapter.pages])
    return pool


def _randn(backend: Backend, *shape: int) -> Tensor:
    return torch.randn(shape).to(backend.device, backend.compute_dtype)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
    elif is_dataclass(value):
        yield from _tensors(tuple(getattr(value, field.name) for field in fields(value)))


def _tolerance(backend: Backend) -> float:
    """The error allowed, as a share of the largest value: several roundings to the dtype."""
    return max(1e-3, 8 * torch.finfo(backend.compute_dtype).eps)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return a.dtype == b.dtype and torch.equal(a.view(bits), b.view(bits))


def _difference(
    found: Tensor, expected: Tensor, tolerance: float, whose: str, old: Tensor | None = None
) -> str:
    """Says how `found` differs, or nothing. Unwritten pages are NaN, and must be so in both.

    `old` is an argument as it was before the call. Only the values that changed set the scale of
    the error, since one tensor holds both a large convolution state and a small recurrent state.
    """
    if _same_bits(found, expected):
        return ""
    if expected.dtype == torch.uint8:  # a KV cache in FP8, where a rounding may go either way
        found, expected = (own.view(torch.float8_e4m3fn) for own in (found, expected))
        tolerance, old = torch.finfo(expected.dtype).eps, None
    if found.shape != expected.shape or not expected.is_floating_point():
        return f"its result is not {whose}"
    found, expected = found.float(), expected.float()
    if not torch.equal(found.isnan(), expected.isnan()):
        return f"its result has NaN in other places than {whose}"
    written = expected if old is None else expected.where(expected != old, 0)
    error = (found - expected).nan_to_num().abs().max() / written.nan_to_num().abs().max()
    return f"its result is off by {error:.2g} of {whose} largest value" if error > tolerance else ""
