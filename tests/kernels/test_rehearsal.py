"""What can be shown of the GPU path, at real shapes, with no GPU."""

import json
import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from benchmarks.census import LAYERS, QUANTIZED

pytestmark = pytest.mark.slow

SHARED_KIB = {"80": 163, "89": 99, "90": 227, "100": 227, "120": 99}
PRODUCTS = {
    "_shrink", "_expand", "_add_per_head", "_project", "_prefill", "_decode", "_grouped_linear",
}  # fmt: skip
# The most launches in a layer's decode, with no adapter and with one on every projection.
LAUNCHES = {
    "gemma3_text": (12, 20),
    "qwen2": (11, 19),
    "qwen3_moe": (22, 36),
    "qwen3_5_text": (14, 22),
    "qwen3_moe-gptq": (24, 38),
    "DeepSeek-V3": (38, 55),
    "Gemma-2-2B": (12, 20),
    "Gemma-4-E2B": (46, 72),  # for two layers, as is Nemotron's
    "Gemma-4-26B-A4B": (42, 60),
    "Gemma-3-27B-vision": (12, 20),
    "Gemma-4-31B": (17, 25),
    "Gemma-4-31B-vision": (17, 25),
    "GLM-4.5-Air": (22, 35),
    "GLM-4.7-Flash": (36, 53),
    "gpt-oss-20b": (37, 51),
    "Granite-3.1-3B-A800M": (24, 38),
    "Granite-4.0-H-Tiny": (31, 49),
    "Ministral-3-8B": (12, 20),
    "Mixtral-8x7B": (24, 38),
    "Nemotron-3-Nano-30B-A3B": (25, 38),
    "OLMo-3-7B": (19, 27),
    "Qwen3-Next-80B-A3B": (35, 55),
    "Qwen3-VL-8B": (15, 23),
    "Qwen3.5-35B-A3B": (34, 54),
}
LLAMA_LAUNCHES, QUANTIZED_LAUNCHES = (10, 18), (14, 22)
WIDE_HEADS = "qwen3_5_text", "Gemma-4-31B", "DeepSeek-V3"
# With a logit cap, a second table, or substitutes for placeholders.
EAGER_LAUNCHES = {"Gemma-2-2B": 30, "Gemma-4-E2B": 31, "Gemma-4-31B-vision": 33}


@cache
def rehearsal(*arguments, planted=""):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.rehearsal", planted, *arguments]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr  # as when a step reads a value back to the host
    return json.loads(done.stdout)


def compiled(architecture):
    return rehearsal("compiled", ",".join(SHARED_KIB), "bfloat16", ".*")[architecture]


def too_large(kernels, architecture):
    return [kernel for kernel in kernels if kernel["shared"] > 1024 * SHARED_KIB[architecture]]


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_every_kernel_compiles_within_shared_memory(architecture):
    steps = (step for seen in rehearsal("census").values() for step in seen["steps"].values())
    launched = {name for step in steps for name, grid, _ in step if grid}
    assert {kernel["name"] for kernel in compiled(architecture)} == launched > PRODUCTS
    assert too_large(compiled(architecture), architecture) == []


@pytest.mark.parametrize(
    ("architecture", "dtype", "pattern"),
    [("89", "float32", ".*"), ("120", "float32", "_prefill"), ("120", "float16", "_prefill")],
)
def test_the_widest_heads_fit_the_smallest_shared_memory_in_each_type(architecture, dtype, pattern):
    kernels = rehearsal("compiled", architecture, dtype, pattern, *WIDE_HEADS)[architecture]
    assert any("('block_dim', 512)" in kernel["tiling"] for kernel in kernels)
    assert too_large(kernels, architecture) == []


def test_tiles_too_large_for_a_card_are_found():
    planted = """
from worker.kernels.gpu.attention import _prefill as kernel
kernel.run = lambda *a, **k: type(kernel).run(kernel, *a, **k | {"block_rows": 64})
"""
    kernels = rehearsal("compiled", "89", "float32", "_prefill", "gemma3_text", planted=planted)[
        "89"
    ]
    assert too_large(kernels, "89") == kernels != []


def test_the_delta_rule_avoids_the_instructions_that_race_on_blackwell():
    def races(kernels):
        return any(kernel["tcgen05"] for kernel in kernels if kernel["name"] == "_delta_rule")

    assert not races(compiled("100"))
    arguments = "compiled", "100", "bfloat16", "_delta_rule", "qwen3_5_text"
    assert races(rehearsal(*arguments, planted="card.BLACKWELL = None")["100"])


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_products_use_tensor_cores_and_wide_loads(architecture):
    products = [kernel for kernel in compiled(architecture) if kernel["name"] in PRODUCTS]
    assert [
        k for k in products if not k["tensor_cores"] or not k["wide_loads"] or k["two_byte_loads"]
    ] == []


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_quantized_products_use_tensor_cores_and_wide_loads(architecture):
    products = [k for k in compiled(architecture) if k["name"] == "_quantized_linear"]
    assert [k for k in products if k["tensor_cores"] and k["wide_loads"]] == products != []


def test_no_kernel_spills_registers_on_sm_90():
    assert [kernel for kernel in compiled("90") if kernel["spilled"]] == []


def in_graph(seen, step):
    return [(name, grid) for name, grid, is_in_graph in seen["steps"][step] if is_in_graph]


def test_a_graphs_launches_depend_on_its_bucket_alone():
    for seen in rehearsal("census").values():
        assert in_graph(seen, "Decode, 1 adapter") == in_graph(seen, "Decode, 32 adapters")
        base, adapted = (
            Counter(name for name, _ in in_graph(seen, step))
            for step in ("Decode, base", "Decode, none on experts")
        )
        # Plain LoRA pays for no other update, and nothing in experts that it leaves alone.
        sites, absorbed = seen["dense_sites"], 2 * seen["absorbed_sites"]
        assert adapted - base == Counter(_shrink=sites, _expand=sites, _add_per_head=absorbed)


def too_many_launches(family, seen):
    base, adapted = LAUNCHES.get(
        family, QUANTIZED_LAUNCHES if family in QUANTIZED else LLAMA_LAUNCHES
    )
    bounds = {
        "Decode, base": base,
        "Decode, 32 adapters": adapted,
        "Mixed, 32 adapters": adapted + 1.5,
    }
    found = []
    for step, each_layer in bounds.items():
        count = len(in_graph(seen, step))
        # Outside the graph are only the uploads, the embedding, the head and the sampler.
        is_lean = len(seen["steps"][step]) - count <= EAGER_LAUNCHES.get(family, 27)
        if not (0 < count <= each_layer * LAYERS + 3 and is_lean):
            found.append((family, step, count))
    return found


def test_each_familys_decode_and_mixed_steps_replay_a_graph_of_few_launches():
    assert [own for item in rehearsal("census").items() for own in too_many_launches(*item)] == []


def test_no_step_needs_a_kernel_that_start_up_did_not_compile():
    assert [name for seen in rehearsal("census").values() for name in seen["compiled_late"]] == []


def test_the_estimate_of_a_steps_memory_is_above_its_peak_and_within_three_times_it():
    ratios = {name: s["step_bytes"] / s["estimate"] for name, s in rehearsal("census").items()}
    assert {name: ratio for name, ratio in ratios.items() if not 0.33 < ratio <= 1} == {}


def test_the_census_finds_a_late_compilation_an_extra_launch_and_a_large_temporary():
    planted = """
from worker.kernels import gpu
from worker.runner import runner, sampler
gate = gpu.gate
gpu.gate = lambda x, activation: gate(x, type(activation)(len(x) == 256)) + 0
runner.ModelRunner.warm_up = lambda *_, **__: None
sampler.VALUES_AT_ONCE = 1 << 30
"""
    seen = rehearsal("census", "llama", planted=planted)["llama"]
    assert "_gate" in seen["compiled_late"]
    assert too_many_launches("llama", seen)
    assert seen["step_bytes"] > seen["estimate"]
