"""Quantized against 16-bit weights on a CPU: `python -m benchmarks.quantization`.

The model is random, with TinyLlama-1.1B's layers and SmolLM2's vocabulary. Every round runs every
case, and ratios are taken within a round.
"""

import argparse
import random
import shutil
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from deploy.bench.bare import bare_engine
from deploy.bench.comparison import System
from deploy.bench.llama_server import llama_server
from deploy.bench.traffic import Traffic
from deploy.bench.workload import ADAPTERS, MODEL, RANKS, write_adapters
from worker.config import GIB, EngineConfig
from worker.models.families import spec_of
from worker.models.files import SINGLE, locate
from worker.rank_plan import RankPlan
from worker.weights.synthetic import SPREAD, RandomWeights

WIDTHS = {
    "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 64,
}  # fmt: skip
GROUP = 128
AWQ = {"quant_method": "awq", "group_size": GROUP}
# Prompts are short, because prefill is bound by arithmetic, which quantization does not reduce.
WORKLOADS = {
    "One stream": Traffic(len(RANKS), concurrency=1, prompt_tokens=3, output_tokens=64),
    "32 adapters": Traffic(len(ADAPTERS), prompt_tokens=16, output_tokens=32),
}
PLAIN = "16-bit"


def write_model(folder: Path, **fields: Any) -> str:
    """Write a random checkpoint. With a `quantization_config`, its layers are in AWQ's format."""
    config = AutoConfig.from_pretrained(MODEL, **WIDTHS)
    config.update(fields)
    spec, weights = spec_of(config), RandomWeights("cpu")
    skipped = {f"{module}.weight" for module in (*spec.schemes, spec.lora_targets.head)}
    shapes = {name: shape for name, shape in spec.tensor_shapes.items() if name not in skipped}
    tensors = {name: weights.read(name, shape).bfloat16() for name, shape in shapes.items()}
    for module in spec.schemes:
        outputs, inputs = spec.matrices[module]
        for name, rows in ("qweight", inputs), ("qzeros", inputs // GROUP):
            codes = torch.randint(256, (rows, outputs // 2), dtype=torch.uint8)
            tensors[f"{module}.{name}"] = codes.view(torch.int32)
        tensors[f"{module}.scales"] = torch.full((inputs // GROUP, outputs), SPREAD / 7).half()
    config.save_pretrained(folder)
    shutil.copy(locate(MODEL) / "tokenizer.json", folder)
    save_file(tensors, folder / SINGLE)
    return str(folder)


def measure(rounds: int, llama: str | None) -> dict[tuple[str, str], list[float]]:
    """Output tokens a second in each round, by workload and system."""
    rates, draw = defaultdict(list), random.Random(0)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="polyrank-bench-")))
        plain = EngineConfig(
            write_model(folder / "plain"),
            cache_memory=3 * GIB,
            host_cache_memory=0,
            speculation="off",
        )
        adapters = write_adapters(RankPlan(plain), folder)
        configs = {
            PLAIN: plain,
            "AWQ": replace(plain, model=write_model(folder / "awq", quantization_config=AWQ)),
            "NF4": replace(plain, quantization="nf4"),
            "FP8": replace(plain, quantization="fp8"),
        }
        systems: dict[str, System] = {
            name: stack.enter_context(bare_engine(own, adapters)) for name, own in configs.items()
        }
        if llama:
            endpoint = stack.enter_context(llama_server(llama, plain.model, folder, in_4_bits=True))
            systems["llama-server Q4_0"] = partial(endpoint.run, stream=False)
        loading = Traffic(len(ADAPTERS), prompt_tokens=1, output_tokens=1)
        for system in systems.values():
            system(loading.calls(ADAPTERS, draw), loading.clients).checked()
        for _ in range(rounds):
            for workload, traffic in WORKLOADS.items():
                for name, system in systems.items():
                    run = system(traffic.calls(ADAPTERS, draw), traffic.clients).checked()
                    rates[workload, name].append(run.tokens_per_second)
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-server", metavar="PROGRAM")
    flags = parser.parse_args()
    found = measure(flags.rounds, flags.llama_server)
    for (workload, name), own in found.items():
        ratio = median(a / b for a, b in zip(own, found[workload, PLAIN], strict=True))
        each = ", ".join(f"{rate:.1f}" for rate in own)
        print(f"{workload:<13}{name:<19}{ratio:5.2f} of {PLAIN}   tokens/s: {each}")
