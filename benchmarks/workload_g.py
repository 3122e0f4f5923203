"""Workload G, the GPU benchmark of decode and prefill: `python -m benchmarks.workload_g`.

It drives the engine directly, with Llama-3.1-8B's shapes and random bfloat16 weights. It needs one
40 GB GPU, and no Ray. It then repeats decode and prefill on weights in FP8 and in 4 bits.
"""

import gc
import random
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig

from lora.checkpoint.digest import digest_of
from lora.checkpoint.files import read_plan
from lora.checkpoint.folder import CONFIG, WEIGHTS, adapter_files
from lora.memory.page_plan import PagePlan
from worker.config import EngineConfig
from worker.engine import Engine
from worker.messages import BLOCK_TOKENS, Adapter, Request, SamplingParams
from worker.models import quantization
from worker.models.families import spec_of
from worker.models.spec import ModelSpec
from worker.rank_plan import RankPlan
from worker.weights.synthetic import RandomWeights, write_random_adapter

LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    "max_position_embeddings": 8192, "rope_theta": 500000.0, "dtype": "bfloat16",
}  # fmt: skip
# Number of distinct adapters in the batch -> target decode speed, relative to the base model's.
DECODE_TARGETS = {4: 0.93, 32: 0.8}
# The `quantization_config` of each quantized case.
QUANTIZED = {
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "4-bit": {"quant_method": "awq", "group_size": 128},
}


@dataclass(frozen=True)
class Workload:
    batch: int = 32
    context: int = 512
    steps: int = 64
    rank: int = 16
    distinct_adapters: tuple[int, ...] = (0, 4, 32)
    prefill_prompts: int = 16  # prompts in the prefill measurement, each of `context` tokens


class Row(NamedTuple):
    """The measurements for one number of distinct adapters in the batch."""

    adapters: int
    decode_seconds: float  # mean time of a decode step
    decode_bytes: int  # bytes that a decode step must read: weights, KV cache and adapters
    prefill_rate: float  # prompt tokens per second


class Figure(NamedTuple):
    """A measured ratio, and the target that it should reach or exceed."""

    title: str
    found: float
    target: float

    def __str__(self) -> str:
        verdict = "meets" if self.found >= self.target else "misses"
        return f"{self.title:<40}{self.found:7.2f}  {verdict} {self.target:g}"


def measure(config: EngineConfig, spec: ModelSpec, workload: Workload) -> Iterator[Row]:
    """Yield a `Row` for each adapter count in `workload.distinct_adapters`."""
    rank_plan = RankPlan(config, spec=spec)
    engine, rng = Engine(rank_plan, RandomWeights(config.device, spec.schemes)), random.Random(0)
    head_bytes = spec.vocabulary.width * spec.hidden.width * rank_plan.dtype.itemsize
    weight_bytes = rank_plan.layer_bytes + head_bytes
    kv_pages = workload.batch * (workload.context + workload.steps // 2) // BLOCK_TOKENS

    def run(adapters: list[Adapter], prompts: int, tokens: int) -> list[float]:
        """Run `prompts` requests to completion, and return timestamps.

        The first is the start. The others are the ends of the steps in which every request got a
        token.
        """
        for index in range(prompts):
            prompt = rng.choices(range(spec.vocabulary.width), k=workload.context)
            adapter = adapters[index % len(adapters)] if adapters else None
            engine.submit(
                Request(uuid.uuid4().hex, prompt, adapter, SamplingParams(max_tokens=tokens))
            )
        times = [time.perf_counter()]
        while engine.scheduler.sequences:
            updates = engine.step()
            if errors := [update.error for update in updates if update.error]:
                raise RuntimeError(errors[0])
            if len(updates) == prompts:
                times.append(time.perf_counter())
            if engine.idle:
                wait(engine.wakeups, timeout=1)
        return times

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "adapter")
        write_random_adapter(folder, spec, workload.rank, seed=0)
        pages = PagePlan(read_plan(folder, spec.lora_targets), rank_plan.layout).pages
        # Timing does not depend on the weights' values, so all the adapters share one weights file.
        # They have different digests, so each takes its own slot.
        twins = [_clone_adapter(folder, index) for index in range(max(workload.distinct_adapters))]
        all_adapters = [Adapter(digest_of(adapter_files(twin)), str(twin), pages) for twin in twins]
        for count in workload.distinct_adapters:
            adapters = all_adapters[:count]
            run(adapters, workload.batch, 2)  # warm-up, which loads the adapters
            ends = run(adapters, workload.batch, workload.steps)[1:]
            prefills = [run(adapters, workload.prefill_prompts, 1) for _ in range(4)]
            yield Row(
                adapters=count,
                decode_seconds=(ends[-1] - ends[0]) / (len(ends) - 1),
                decode_bytes=weight_bytes + (kv_pages + count * pages) * rank_plan.page_bytes,
                prefill_rate=workload.prefill_prompts
                * workload.context
                / min(end - start for start, end in prefills),
            )


def _seconds(work: Callable[[], object], repeats: int = 20) -> float:
    """The mean time of `work` on the GPU, after one warm-up call."""
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _bandwidth() -> float:
    """GPU memory bandwidth: bytes read plus bytes written per second in a large copy."""
    source, target = torch.empty(2, 1 << 30, dtype=torch.uint8, device="cuda")
    return 2 * int(source.nbytes) / _seconds(lambda: target.copy_(source))


def _matrix_rate(side: int = 8192) -> float:
    """The GPU's FLOP/s in a large bfloat16 matmul."""
    square = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
    return 2 * side**3 / _seconds(lambda: square @ square)


def figures(rows: list[Row], spec: ModelSpec, bandwidth: float, matrix_rate: float) -> list[Figure]:
    """Compare the base model with the hardware's limits, and each adapter count with the base.

    `rows[0]` must be the row without adapters. The "floor" is the time that it takes to read a
    decode step's bytes at `bandwidth`.
    """
    base, *adapted = rows
    floor, products = base.decode_bytes / bandwidth, 2 * spec.num_layer_params * base.prefill_rate
    found = [
        Figure("Base decode, of the floor's speed", floor / base.decode_seconds, 0.75),
        Figure("Base prefill, of the matrix rate", products / matrix_rate, 0.55),
    ]
    for count, decode_seconds, _, prefill_rate in adapted:
        ending, decode = f"with {count} adapters, of base", base.decode_seconds / decode_seconds
        found.append(Figure(f"Decode {ending}", decode, DECODE_TARGETS[count]))
        found.append(Figure(f"Prefill {ending}", prefill_rate / base.prefill_rate, 0.85))
    return found


def run_on_gpu() -> list[Row]:
    """Run workload G on the current GPU, print the results, and return the rows."""
    if not torch.cuda.is_available():
        sys.exit("Workload G needs a CUDA device")
    bandwidth, matrix_rate, card = _bandwidth(), _matrix_rate(), torch.cuda.get_device_name()
    config = EngineConfig(
        "random", device="cuda", max_num_seqs=32, max_model_len=1024, speculation="off"
    )
    print(f"{card}, copying {bandwidth / 1e12:.2f} TB/s, {matrix_rate / 1e12:.0f} TFLOP/s")
    print("weights  adapters  decode ms  floor ms  prefill tokens/s")

    def report(title: str, spec: ModelSpec, workload: Workload) -> list[Row]:
        for adapters, decode, least_bytes, prefill in (
            rows := list(measure(config, spec, workload))
        ):
            times = f"{decode * 1e3:9.2f}  {least_bytes / bandwidth * 1e3:8.2f}"
            print(f"{title:<7}  {adapters:8}  {times}  {prefill:16.0f}", flush=True)
        gc.collect()  # the next engine needs the memory of this one's arena
        torch.cuda.empty_cache()
        return rows

    rows = report("16-bit", spec := spec_of(AutoConfig.for_model("llama", **LLAMA_8B)), Workload())
    for title, fields in QUANTIZED.items():
        quantized = replace(spec, quantization=quantization.parse(fields))
        report(title, quantized, Workload(distinct_adapters=(0, 32)))
    print(*figures(rows, spec, bandwidth, matrix_rate), sep="\n", flush=True)
    return rows


def _clone_adapter(folder: Path, index: int) -> Path:
    """Create a sibling of an adapter's folder with the same weights and a different digest.

    The weights are hard-linked, and trailing spaces in the config change the digest.
    """
    (twin := folder.with_name(f"{folder.name}-{index}")).mkdir()
    (twin / CONFIG).write_text((folder / CONFIG).read_text() + " " * (index + 1))
    (twin / WEIGHTS).hardlink_to(folder / WEIGHTS)
    return twin


if __name__ == "__main__":
    run_on_gpu()
