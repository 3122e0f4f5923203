"""What can be shown of the GPU path, at real shapes, with no GPU."""

import json
import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from tests.kernels.rehearsal import LAYERS

pytestmark = pytest.mark.slow

SHARED_MEMORY = {"80": 163 * 1024, "86": 99 * 1024, "90": 227 * 1024}
PRODUCTS = {"_shrink", "_expand", "_project", "_prefill", "_decode", "_grouped_linear"}
COMMON = PRODUCTS - {"_grouped_linear"} | {
    "_affine",
    "_merge",
    "_norm",
    "_gate",
    "_rope_and_cache",
}
OWN = {
    "llama": set(),
    "qwen3_moe": {"_grouped_linear"},
    "qwen3_5_text": {"_convolve", "_delta_rule"},
}
BFLOAT16 = [(family, "bfloat16", "80", "90") for family in OWN]


@cache
def rehearsal(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.rehearsal", *arguments]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr  # as when a step reads a value back to the host
    return json.loads(done.stdout)


@pytest.mark.parametrize("arguments", [*BFLOAT16, ("llama", "float32", "86")], ids="-".join)
def test_every_kernel_compiles_within_shared_memory(arguments):
    kernels = rehearsal(*arguments)["kernels"]
    for architecture in arguments[2:]:
        names = {kernel["name"] for kernel in kernels if kernel["architecture"] == architecture}
        assert names == COMMON | OWN[arguments[0]]
    assert [k for k in kernels if k["shared"] > SHARED_MEMORY[k["architecture"]]] == []


@pytest.mark.parametrize("arguments", BFLOAT16, ids="-".join)
def test_products_use_tensor_cores_and_wide_loads(arguments):
    products = [kernel for kernel in rehearsal(*arguments)["kernels"] if kernel["name"] in PRODUCTS]
    assert [
        k for k in products if not k["tensor_cores"] or not k["wide_loads"] or k["two_byte_loads"]
    ] == []


@pytest.mark.parametrize("arguments", BFLOAT16, ids="-".join)
def test_no_kernel_spills_registers_on_sm_90(arguments):
    kernels = rehearsal(*arguments)["kernels"]
    assert [k for k in kernels if k["architecture"] == "90" and k["spilled"]] == []


@pytest.mark.parametrize("arguments", BFLOAT16, ids="-".join)
def test_decode_launches_depend_on_the_bucket_alone(arguments):
    grids = rehearsal(*arguments)["grids"]
    assert grids["decode 1 adapter"] == grids["decode 32 adapters"]
    base, adapted = (
        Counter(name for name, _ in grids[s]) for s in ("decode base", "decode 32 adapters")
    )
    sites = LAYERS * (5 if arguments[0] == "qwen3_moe" else 4)
    assert adapted - base == {
        "_shrink": sites,
        "_expand": sites,
    }  # plain LoRA pays for no other term


@pytest.mark.parametrize(("step", "each_layer"), [("decode base", 10), ("decode 32 adapters", 18)])
def test_launches_in_the_graph_of_workload_g(step, each_layer):
    seen = rehearsal(*BFLOAT16[0])
    assert Counter(seen["by_torch"][step]) == {"mm": 4 * LAYERS, "zeros_like": 1}
    assert len(seen["grids"][step] + seen["by_torch"][step]) == each_layer * LAYERS + 2
