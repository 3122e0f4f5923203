"""The CPU kernels on CPUs other than this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.batches import input_batch, metadata
from worker.backend import Backend
from worker.config import EngineConfig
from worker.kernels import VALUES, RopeParams, cpu

HALVES = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16], ids=["cpu-on-cpu-float16", "cpu-on-cpu-bfloat16"]
)
FLOAT16_TESTS = """
import sys, pytest
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    status = pytest.main(["-q", "-k", "cpu-on-cpu-float16", "tests/kernels"])
print(len(compiled.buffer))
sys.exit(status)
"""


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@HALVES
def test_every_stored_value_is_read_exactly(dtype):
    values = every_value(dtype)[:, None]
    assert_same(cpu.linear(torch.ones(1, 1), cpu.pack(values)), values.float().T)


@HALVES
def test_values_are_stored_as_torch_rounds_them(dtype):
    exact = every_value(dtype).float()
    ties = exact / 2 + exact.roll(1) / 2
    values = torch.cat(
        [exact, ties, ties.nextafter(exact), ties * 1.0001, exact * 1e3, exact / 1e3]
    )
    cache = torch.zeros(1, 1, 2, 1, 16, len(values), dtype=dtype)
    backend = Backend.choose(EngineConfig(""), dtype)
    batch = metadata(input_batch(backend, cache, 1, 16), (0, 0, 1))
    cpu.rope_and_cache(values.repeat(1, 3), RopeParams(torch.ones(1, 2), None, 0.1), batch, 0)
    assert_same(cache[0, 0, VALUES, 0, 0], values.to(dtype))


@pytest.mark.slow
def test_kernels_need_no_extension_and_are_compiled_only_once(tmp_path):
    def compilations():
        plain = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
        command, root = [sys.executable, "-c", FLOAT16_TESTS], Path(__file__).parents[2]
        done = subprocess.run(command, env=plain, cwd=root, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return int(done.stdout.split()[-1])

    assert compilations() > 0
    assert compilations() == 0
