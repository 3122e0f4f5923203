"""Measures a warm start of `make serve`'s server: `python -m benchmarks.start_up`."""

import time
from pathlib import Path

import psutil

from deploy.bench.server import polyrank_server
from deploy.bench.workload import MODEL

EXAMPLES = Path(__file__).parents[1] / "examples" / "adapters"
ROUNDS = 3


def measure() -> str:
    start = time.perf_counter()
    with polyrank_server(MODEL, "--lora-dir", str(EXAMPLES)) as server:
        seconds, root = time.perf_counter() - start, psutil.Process(server.pid)
        processes = [root, *root.children(recursive=True)]
        cpu_seconds = sum(sum(process.cpu_times()[:4]) for process in processes)
        size = sum(process.memory_full_info().pss for process in processes) / 2**30
    return f"{seconds:.1f} s, {cpu_seconds:.1f} CPU-s, {size:.1f} GiB, {len(processes)} processes"


def main() -> None:
    measure()  # downloads the model and compiles the kernels
    print(*(measure() for _ in range(ROUNDS)), sep="\n")


if __name__ == "__main__":
    main()
