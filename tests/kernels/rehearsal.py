"""Rehearse the GPU path without a GPU, and print what was seen as JSON.

The engine runs at a real model's size on torch's meta device, where reading any value is an error.
Triton's launches are recorded, not run, and then compiled for real cards. This is a program of its
own because the tests' process has Triton's interpreter switched on.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from multiprocessing import Pipe
from unittest.mock import patch

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from benchmarks.workload_g import LLAMA_8B
from lora.group import TPGroup
from lora.memory.page_plan import Table
from lora.memory.vocabulary import PagedTable, TableUpdate, VocabularyUpdate
from worker.backend import Backend
from worker.config import EngineConfig
from worker.messages import SamplingParams
from worker.models.families import spec_of
from worker.rank_plan import RankPlan
from worker.runner import runner as runner_module
from worker.scheduler.step import Chunk, NewSequence, SchedulerOutput
from worker.weights.synthetic import RandomWeights

LAYERS = 2
MODELS = {
    "llama": LLAMA_8B,
    "qwen3_moe": {
        "hidden_size": 2048,
        "head_dim": 128,
        "num_experts": 128,
        "moe_intermediate_size": 768,
    },
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},  # its 9B's widths
}
EVERY_OPTION = SamplingParams(
    min_tokens=900, stop_tokens=frozenset([1]), temperature=0.7, top_p=0.9, top_k=50, min_p=0.1,
    presence_penalty=1, repetition_penalty=1.1, logit_bias={5: 1}, logprobs=5,
)  # fmt: skip


class TorchLaunches(TorchDispatchMode):
    """Records torch's own operations beside Triton's. Views and empty tensors launch nothing."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        if not operation.is_view and "empty" not in name:
            self.names.append(name)
        return operation(*arguments, **options or {})


def rehearse(family, dtype):
    """Triton's launches in some steps, and torch's within their graphs, by the step's name."""
    launches, steps, by_torch = [], {}, {}

    def record(kernel, *arguments, grid, warmup, **options):
        launches.append((kernel, grid, arguments, options))

    config = EngineConfig(
        "", "cpu", dtype, cache_memory=4 << 30, max_num_seqs=32, kernels="gpu", pipelined=True
    )
    rank_plan = RankPlan(
        config,
        spec=spec_of(
            AutoConfig.for_model(family, **MODELS[family] | {"num_hidden_layers": LAYERS})
        ),
    )
    backend = replace(Backend.choose(config, rank_plan.dtype), device=torch.device("meta"))
    with (
        patch.object(JITFunction, "run", record),
        patch.object(Backend, "choose", return_value=backend),
        patch("worker.runner.readback.to_host", torch.clone),
        patch.object(runner_module, "to_host", torch.clone),
    ):
        runner = runner_module.ModelRunner(rank_plan, RandomWeights("meta"), TPGroup(), Pipe()[1])
        pool, width = runner.pool, rank_plan.spec.hidden.width
        pool._needs[:32] = [pool.all_needs(low_rank=True, affine=False)._replace(max_rank=16)] * 32
        pool._needs[32] = pool.all_needs(low_rank=True, affine=True)
        rows = PagedTable(
            Table(4096, width, range(4096), width, 8, range(1)),
            1.0,
            [0],
            runner.arena,
            pool.kernels,
            TPGroup(),
        )
        side = TableUpdate(backend.upload(range(4096)), rows)
        pool._vocabularies[32] = VocabularyUpdate(300_000, side, side)

        def forward(*arguments):
            with TorchLaunches(by_torch.setdefault(name, [])):
                return runner.model(*arguments)

        runner.graphs._forward = forward
        for name, slots, rows in [
            ("prefill", range(16), 512),
            ("decode base", [-1] * 32, 1),
            ("decode 1 adapter", [3] * 30, 1),
            ("decode 32 adapters", range(32), 1),
            ("decode every term", [32, *range(31)], 1),
        ]:
            new_sequences = [
                NewSequence(i, slot, [7] * 512, 512, EVERY_OPTION) for i, slot in enumerate(slots)
            ]
            chunks = [Chunk(i, 512 - rows, rows, True, 0) for i in range(len(new_sequences))]
            launches.clear()
            runner.launch(
                SchedulerOutput(new_sequences=new_sequences, page_edits=[(0, 0, 9)], chunks=chunks)
            )
            steps[name] = list(launches)
    return steps, by_torch


def compile_launch(kernel, arguments, options, target):
    """Specialise as a real launch would, on the arguments' types, values and alignment."""
    backend = make_backend(target)
    bound, specialisation, extra = create_function_from_signature(
        kernel.signature, kernel.params, backend
    )(*arguments, **options)
    parsed, signature, constants, attributes = kernel._pack_args(
        backend, options, bound, specialisation, extra
    )
    source = ASTSource(kernel, signature, constants, attributes)
    return source.hash(), lambda: triton.compile(source, target=target, options=parsed.__dict__)


def spilled_bytes(cubin):
    """A Triton kernel has no use for a stack but to spill registers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def main(family, dtype, *architectures):
    (steps, by_torch), kernels = rehearse(family, dtype), {}
    for architecture in architectures:
        target = GPUTarget("cuda", int(architecture), 32)
        for kernel, _, arguments, options in (launch for step in steps.values() for launch in step):
            key, build = compile_launch(kernel, arguments, options, target)
            if (key, architecture) not in kernels:
                ptx = (compiled := build()).asm["ptx"]
                kernels[key, architecture] = {
                    "name": kernel.__name__,
                    "architecture": architecture,
                    "shared": compiled.metadata.shared,
                    "spilled": spilled_bytes(compiled.asm["cubin"]),
                    "tensor_cores": "mma" in ptx,
                    "wide_loads": "cp.async.cg" in ptx or "ld.global.v4" in ptx,
                    "two_byte_loads": "ld.global.b16" in ptx,
                }
    grids = {
        name: [(kernel.__name__, grid) for kernel, grid, *_ in step] for name, step in steps.items()
    }
    print(json.dumps({"grids": grids, "by_torch": by_torch, "kernels": list(kernels.values())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
