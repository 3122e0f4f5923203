"""`polyrank bench`: interleaved rounds of each case, and their ratios."""

import asyncio
import json
import logging
import random
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from deploy.bench.server import Server, running_server
from deploy.bench.workload import ADAPTERS, Call, calls, write_adapters
from worker.checkpoint import locate
from worker.families import read_spec

logger = logging.getLogger("polyrank")

CASES = {
    "adapters": "Polyrank, 32 adapters",
    "base": "Polyrank, base only",
    "peft": "PEFT's mixed batch",
}


def bench(model: str, rounds: int, stream: bool, peft: bool, output: Path | None) -> None:
    if rounds < 1:
        raise ValueError("--rounds must be at least 1")
    if peft and not find_spec("peft"):
        raise ValueError("the comparison needs PEFT: `pip install peft`, or pass --no-peft")
    figures = _measure(model, rounds, stream, peft)
    rates = figures["tokens_per_second"]
    print(f"\n{'Workload W':<24}{'tokens/s':>10}   rounds")
    for case, values in rates.items():
        print(f"{CASES[case]:<24}{median(values):>10.1f}   {' '.join(f'{v:.1f}' for v in values)}")
    for case, ratio in figures["adapters_over"].items():
        print(f"{ratio:.2f} times {CASES[case]}")
    print(f"{figures['peak_resident_bytes'] / 2**30:.2f} GiB peak memory for the whole server")
    if output:
        output.write_text(json.dumps(figures, indent=2) + "\n")


def _measure(model: str, rounds: int, stream: bool, peft: bool) -> dict[str, Any]:
    spec, draw = read_spec(locate(model)), random.Random(0)
    rates: dict[str, list[float]] = defaultdict(list)
    memory: list[int] = []
    with tempfile.TemporaryDirectory(prefix="polyrank-bench-") as folder:
        write_adapters(spec, Path(folder))
        peer = None
        if peft:
            from deploy.bench.peer import MixedBatch

            peer = MixedBatch(model, Path(folder))
        with running_server(model, "--lora-dir", folder) as server:
            # The peer's adapters are loaded before its clock starts, and so are ours.
            asyncio.run(server.throughput([Call(name, [0]) for name in ADAPTERS], stream, tokens=1))
            for number in range(1, rounds + 1):
                logger.info("Round %d of %d", number, rounds)
                mixed = calls(ADAPTERS, spec.vocabulary.width, draw)
                for case, load in (
                    ("adapters", mixed),
                    ("base", calls([model], spec.vocabulary.width, draw)),
                ):
                    rates[case].append(asyncio.run(_watched(server, load, stream, memory)))
                if peer:
                    rates["peft"].append(peer.throughput(mixed))
    ratios = {
        case: median(ours / theirs for ours, theirs in zip(rates["adapters"], values, strict=True))
        for case, values in rates.items()
        if case != "adapters"
    }
    setting = {"version": 1, "model": model, "stream": stream}
    return setting | {
        "tokens_per_second": rates,
        "adapters_over": ratios,
        "peak_resident_bytes": max(memory),
    }


async def _watched(server: Server, load: list[Call], stream: bool, memory: list[int]) -> float:
    """A load's throughput, with the server's memory sampled each second meanwhile."""
    task = asyncio.create_task(server.throughput(load, stream))
    while not task.done():
        await asyncio.wait([task], timeout=1)
        memory.append(server.resident_bytes())
    return task.result()
