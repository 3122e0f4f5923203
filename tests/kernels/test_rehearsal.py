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

SHARED_MEMORY = {"80": 163 * 1024, "86": 99 * 1024, "90": 227 * 1024}
PRODUCTS = {"_shrink", "_expand", "_prefill", "_decode"}
BFLOAT16 = ("qwen3", "bfloat16", "80", "90")


@cache
def rehearsal(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.rehearsal", *arguments]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr  # as when a step reads a value back to the host
    return json.loads(done.stdout)


@pytest.mark.parametrize("arguments", [BFLOAT16, ("llama", "float32", "86")], ids=lambda a: a[1])
def test_every_kernel_compiles_within_shared_memory(arguments):
    kernels = rehearsal(*arguments)["kernels"]
    for architecture in arguments[2:]:
        names = {kernel["name"] for kernel in kernels if kernel["architecture"] == architecture}
        assert names == PRODUCTS | {"_merge", "_add_norm", "_silu_mul", "_rotate_and_store"}
    assert [k for k in kernels if k["shared"] > SHARED_MEMORY[k["architecture"]]] == []


def test_products_use_tensor_cores_and_wide_loads():
    for kernel in rehearsal(*BFLOAT16)["kernels"]:
        if kernel["name"] in PRODUCTS:
            assert (kernel["tensor_cores"], kernel["wide_loads"], kernel["two_byte_loads"]) == (
                True,
                True,
                False,
            ), kernel


def test_decode_launches_depend_on_the_bucket_alone():
    grids = rehearsal(*BFLOAT16)["grids"]
    assert grids["decode 1 adapter"] == grids["decode 32 adapters"]
    base, adapted = (
        Counter(name for name, _ in grids[step]) for step in ("decode base", "decode 32 adapters")
    )
    assert adapted - base == {"_shrink": 4 * LAYERS, "_expand": 4 * LAYERS}
