"""`polyrank doctor`: a server's start-up checks on small random models, as a report.

It needs no Ray and no download, and also runs as `python -m worker.doctor`. Each card has a process
of its own, since a failed check can leave one unusable.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig

from lora.group import TPGroup
from worker.config import GIB, Device, EngineConfig
from worker.distributed.collectives import join_group
from worker.distributed.gpu_check import INSTALL_ROOT
from worker.distributed.rank import use_gpu, use_threads
from worker.models.families import spec_of
from worker.rank_plan import RankPlan
from worker.runner.self_test import one_line
from worker.runner.worker import Worker
from worker.weights.synthetic import RandomWeights

LIMIT_S = 600
GRACE_S = 10  # for the other ranks to finish their own checks, once one has failed
PACKAGES = "polyrank", "torch", "triton", "numba", "transformers", "ray"
VARIABLES = "CUDA_VISIBLE_DEVICES", "CC", "NCCL_", "TRITON_", "PYTORCH_"  # prefixes of names


def doctor(device: Device = "cuda", ranks: int | None = None) -> int:
    """Print the report. By default it checks every GPU. Returns 1 if a check failed, or else 0."""
    ranks = ranks or (max(1, torch.cuda.device_count()) if device == "cuda" else 1)
    print(*_about_this_machine(), "", sep="\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="polyrank-") as folder:
        reports = [Path(folder, str(rank)) for rank in range(ranks)]
        statuses = _run_ranks(device, reports)
        for rank, (report, status) in enumerate(zip(reports, statuses, strict=True)):
            print(f"Rank {rank}\n{report.read_text()}", end="")
            if status not in (0, 1):
                print(f"  FAILED  it hung, crashed or was stopped here, with status {status}")
    print("\nSome checks failed." if any(statuses) else "\nAll checks passed.")
    return int(any(statuses))


def _about_this_machine() -> list[str]:
    versions = [f"Python {platform.python_version()}"]
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    lines = [platform.platform(), ", ".join(versions), f"torch's CUDA: {torch.version.cuda}"]
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,compute_cap,memory.total,memory.used"
        done = subprocess.run(["nvidia-smi", query, "--format=csv"], capture_output=True, text=True)
        lines += (done.stdout + done.stderr).splitlines()
    lines.append(f"/dev/shm: {shutil.disk_usage('/dev/shm').total / GIB:.2f} GiB")
    variables = sorted(os.environ.items())
    return lines + [f"{name}={value}" for name, value in variables if name.startswith(VARIABLES)]


def _run_ranks(device: Device, reports: list[Path]) -> list[int]:
    """Run a process for each rank, which writes its report. Returns their exit statuses."""
    environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | os.environ
    with ExitStack() as running:
        processes = []
        for report in reports:
            report.touch()
            command = [sys.executable, "-m", "worker.doctor", f"--device={device}"]
            command += [f"--tensor-parallel-size={len(reports)}", f"--report={report}"]
            process = subprocess.Popen(command, cwd=INSTALL_ROOT, env=environment)
            processes.append(running.enter_context(process))
            running.callback(process.kill)
        deadline = time.monotonic() + LIMIT_S
        while any(p.poll() is None for p in processes) and time.monotonic() < deadline:
            if any(process.returncode for process in processes):
                deadline = min(deadline, time.monotonic() + GRACE_S)
            time.sleep(0.1)
    return [process.returncode for process in processes]


def _examine(device: Device, size: int, report: Path) -> bool:
    """Run one rank's checks, and return whether all passed. The report's name is the rank."""

    def say(passed: bool, text: str) -> None:
        with report.open("a") as file:
            print(f"  {'ok' if passed else 'FAILED':<8}{text}", file=file)

    config = EngineConfig(
        "", device, tensor_parallel_size=size, max_model_len=512, max_num_seqs=2,
        max_num_batched_tokens=32, cache_memory=GIB // 4, host_cache_memory=GIB // 16,
        pipelined=True,
    )  # fmt: skip
    rank, group, has_passed = int(report.name), TPGroup(), True
    try:
        if config.on_gpu:
            use_gpu(rank)
            say(True, f"the driver, the compiler and the {torch.cuda.get_device_name()}")
        else:
            use_threads(1)
        if size > 1:
            group = join_group(config, rank, dist.FileStore(str(report.with_name("store")), size))
            say(True, f"an all-reduce among {size} ranks")
        for title, (kind, fields) in _models(size).items():
            rank_plan = RankPlan(config, rank, spec_of(AutoConfig.for_model(kind, **fields)))
            failures = Worker(rank_plan, RandomWeights(device), group, Pipe()[1]).failures
            for name, cause in failures.items():
                say(False, f"{name}, with {title}: {cause}")
            if not failures:
                say(True, f"{'kernels and graphs' if config.on_gpu else 'a start'} with {title}")
            has_passed &= not failures
    except Exception as error:  # whatever went wrong belongs in the report
        say(False, str(error) if isinstance(error, ValueError) else one_line(error))
        return False
    return has_passed


def _models(size: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """Heads as wide as real ones. Projections are equally wide, so few kernels are compiled."""
    common = {"hidden_size": 1024, "vocab_size": 4096, "num_key_value_heads": size}
    hybrid = {
        "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 256, "num_attention_heads": 4 * size, "intermediate_size": 1024 * size,
        "linear_num_key_heads": 4 * size, "linear_num_value_heads": 8 * size,
    }  # fmt: skip
    experts = {
        "num_hidden_layers": 1, "head_dim": 128, "num_attention_heads": 8 * size, "num_experts": 8,
        "num_experts_per_tok": 2, "moe_intermediate_size": 1024 * size, "intermediate_size": size,
    }  # fmt: skip
    return {
        "GatedDeltaNet and attention": ("qwen3_5_text", common | hybrid),
        "experts": ("qwen3_moe", common | experts),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tensor-parallel-size", type=int, dest="ranks")
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)  # makes this a rank
    flags = parser.parse_args()
    if flags.report is None:
        sys.exit(doctor(flags.device, flags.ranks))
    # NCCL can hang in a normal exit while a graph holds its kernels.
    os._exit(0 if _examine(flags.device, flags.ranks, flags.report) else 1)
