"""What a first start on GPUs checks and measures, with stand-ins for what CUDA would say."""

import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig

from benchmarks.workload_g import LLAMA_8B
from tests.harness import Local, engine_config
from tests.tiny import random_prompt
from worker.config import GIB, EngineConfig
from worker.distributed import collectives, gpu_check
from worker.kernels import gpu
from worker.models.families import spec_of
from worker.rank_plan import RankPlan
from worker.runner import memory


def raising(error):
    def call(*_, **__):
        raise error

    return call


@pytest.fixture
def card(monkeypatch):
    """A sound L4. A test replaces one part."""
    ones = torch.ones
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", lambda *shape, device: ones(shape))
    monkeypatch.setattr(gpu, "gate", lambda x, _: torch.nn.functional.silu(x[:, :16]) * x[:, 16:])
    answers = {"init": None, "set_device": None, "get_device_name": "L4"}
    for name, answer in (answers | {"get_device_capability": (8, 9)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    gpu_check.check_gpu(0)


NO_COMPILER = raising(RuntimeError("Failed to find C compiler"))


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"torch.version.cuda": None}, "install its CUDA build"),
        (
            {"torch.cuda.init": raising(RuntimeError("The NVIDIA driver is too old"))},
            "too old.*needs NVIDIA's driver 580",
        ),
        ({"torch.cuda.get_device_capability": lambda _: (7, 5)}, "capability 7.5.*needs 8.0"),
        ({"torch.ones": raising(RuntimeError("no kernel image\nis available"))}, "a newer build"),
        ({"worker.kernels.gpu.gate": NO_COMPILER, "shutil.which": lambda _: None}, "install gcc"),
        (
            {
                "worker.kernels.gpu.gate": raising(subprocess.CalledProcessError(1, "gcc")),
                "shutil.which": str,
                "sysconfig.get_path": lambda *_: "/nowhere",
            },
            "python3-dev",
        ),
        ({"worker.kernels.gpu.gate": lambda x, _: x}, "a wrong result"),
    ],
)
def test_each_fault_of_a_machine_gets_one_line_with_its_remedy(card, monkeypatch, changes, remedy):
    for target, value in changes.items():
        monkeypatch.setattr(target, value)
    with pytest.raises(ValueError, match=remedy) as raised:
        gpu_check.check_gpu(0)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("all_reduce", "cause"),
    [
        (lambda _: threading.Event().wait(5), "did not end within 0.2 s"),
        (raising(RuntimeError("unhandled system error")), r"failed \(unhandled system error"),
        (lambda _: None, "gave a wrong sum"),
    ],
)
def test_a_group_whose_all_reduce_fails_is_refused(monkeypatch, all_reduce, cause):
    monkeypatch.setattr(collectives, "CONNECT_S", 0.2 if "within" in cause else 60)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    with pytest.raises(ValueError, match=f"among the 2 ranks {cause}.*GLOO_SOCKET_IFNAME"):
        collectives.join_group(engine_config("", tensor_parallel_size=2), 0, dist.HashStore())


def test_nccl_gets_its_card_and_a_small_dev_shm_is_named(card, monkeypatch):
    def init_process_group(backend, *_, device_id):
        raise RuntimeError(f"{backend} on {device_id}")

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=64 << 20))
    with pytest.raises(ValueError, match=r"nccl on cuda:3.*only 64 MiB.*--shm-size"):
        collectives.join_group(EngineConfig("", "cuda", tensor_parallel_size=2), 0, None)


def llama_8b(**fields):
    spec = spec_of(AutoConfig.for_model("llama", **LLAMA_8B))
    return RankPlan(EngineConfig("", "cuda", **fields), spec=spec)


def test_other_processes_count_only_against_what_is_free():
    def arena(others):
        rank_plan, free = llama_8b(gpu_memory_utilization=0.45), (80 - 15.4 - others) * GIB
        return memory.arena_bytes(rank_plan, 17 * GIB, 15 * GIB, int(free), 80 * GIB) / GIB

    assert 17 < arena(0) == arena(36) < 36 - 17  # as beside a second server with the same share
    assert 0 < arena(58) < 80 - 58 - 17


@pytest.mark.parametrize(
    ("free", "total", "fields", "remedy"),
    [
        (10, 80, {}, "only 10.0 GiB are free; stop what else"),
        (15.7, 16, {}, "gives 14.4 GiB; raise that or --tensor-parallel-size"),
        (22, 22, {"cache_memory": 8 * GIB}, "weights and --cache-memory take 23.0 GiB"),
    ],
)
def test_weights_that_cannot_fit_are_refused_before_they_load(free, total, fields, remedy):
    with pytest.raises(ValueError, match=remedy):
        memory.check_weights_fit(llama_8b(**fields), free * GIB, total * GIB)


def test_a_small_card_gets_smaller_steps_and_gemma_never_float16():
    budgets = [llama_8b(gpu_memory=size * GIB).config.token_budget for size in (22, 69, 79)]
    assert budgets == [2048, 2048, 8192]
    for kind, dtype in ("gemma3_text", torch.bfloat16), ("llama", torch.float16):
        spec = spec_of(AutoConfig.for_model(kind, dtype="float16"))
        assert RankPlan(EngineConfig("", "cuda"), spec=spec).dtype == dtype


@pytest.mark.parametrize("model", ["llama", "qwen3.5"])
def test_the_arena_is_sized_from_the_peak_of_a_trial_step(zoo, monkeypatch, model):
    def start(peak):
        sizes = {"max_memory_reserved": peak, "memory_reserved": 0, "mem_get_info": (GIB, GIB)}
        for name in "empty_cache", "reset_peak_memory_stats", "synchronize", *sizes:
            monkeypatch.setattr(torch.cuda, name, lambda name=name: sizes.get(name))
        return Local(zoo.model(model), cache_memory=None, enforce_eager=True)

    monkeypatch.setattr(RankPlan, "arena_bytes", None)
    monkeypatch.setattr(memory, "_least", lambda _, size: size)
    left = int(0.9 * GIB) - memory.CONTEXT_BYTES
    driver = start(peak=left - (4 << 20))
    assert 0 <= (4 << 20) - driver.runner.arena.nbytes < driver.rank_plan.page_bytes
    driver.verify(driver.ask(zoo.adapter(model, "all-r3"), random_prompt(20)))
    with pytest.raises(ValueError, match=r"one sequence does not fit.*--gpu-memory-utilization"):
        start(peak=left + 1)


def doctor(*flags):
    command = [sys.executable, "-m", "worker.doctor", *flags]
    return subprocess.run(command, cwd=gpu_check.INSTALL_ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_the_checks_name_the_remedy():
    done, remedy = doctor(), "CUDA build|update the driver"
    assert done.returncode == 1
    assert f"torch {torch.__version__}" in done.stdout
    assert re.search(f"FAILED .*({remedy})", done.stdout)
    with pytest.raises(ValueError, match=remedy):
        gpu_check.check_gpus_apart(1)


@pytest.mark.slow
def test_the_doctor_on_two_cpu_ranks():
    done = doctor("--device", "cpu", "--tensor-parallel-size", "2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("ok      an all-reduce among 2 ranks") == 2


@pytest.mark.gpu
def test_the_doctor_on_every_gpu():
    done = doctor()
    assert done.returncode == 0, done.stdout + done.stderr
