"""Measures a light tenant's time to first token, alone and beside another tenant's flood.

Run it with `python -m benchmarks.fairness`. Further arguments go to `polyrank serve`.
"""

import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from deploy.bench.endpoint import Endpoint
from deploy.bench.server import polyrank_server
from deploy.bench.traffic import Traffic
from deploy.bench.workload import ADAPTERS, MODEL, write_adapters
from worker.config import EngineConfig
from worker.models.files import fetch_weights, locate
from worker.rank_plan import RankPlan

TENANTS = "light: {api_keys: [light]}\nflood: {api_keys: [flood]}"
ROUNDS = 2
LIGHT = Traffic(requests=25, concurrency=1, prompt_tokens=128, output_tokens=2)
FLOOD = Traffic(requests=128, concurrency=128, prompt_tokens=256, output_tokens=64)
TARGET = 3


def main() -> None:
    fetch_weights(MODEL)
    model, draw = str(locate(MODEL)), random.Random(0)
    seconds: dict[str, list[float]] = {"alone": [], "beside the flood": []}
    with tempfile.TemporaryDirectory() as folder:
        write_adapters(RankPlan(EngineConfig(model)), adapters := Path(folder, "adapters"))
        (tenants := Path(folder, "tenants.yaml")).write_text(TENANTS)
        flags = "--lora-dir", str(adapters), "--tenants", str(tenants), "--speculation", "off"
        with (
            polyrank_server(model, *flags, *sys.argv[1:]) as server,
            ThreadPoolExecutor(1) as thread,
        ):
            light, flood = (Endpoint(server.endpoint.url, key) for key in ("light", "flood"))

            def first_tokens(traffic: Traffic) -> list[float]:
                run = light.run(traffic.calls(ADAPTERS[:1], draw), 1, stream=True).checked()
                return run.latencies["time_to_first_token"]

            first_tokens(replace(LIGHT, requests=3))  # loads the adapter
            for _ in range(ROUNDS):
                seconds["alone"] += first_tokens(LIGHT)
                calls = FLOOD.calls(ADAPTERS[1:], draw)
                flooding = thread.submit(flood.run, calls, FLOOD.clients, False)
                while not flooding.done():
                    seconds["beside the flood"] += first_tokens(replace(LIGHT, requests=1))
                print(f"The flood got {flooding.result().checked().tokens_per_second:.0f} tokens/s")
    p99 = {name: np.percentile(own, 99) for name, own in seconds.items()}
    for name, own in seconds.items():
        print(f"{name}: P50 {np.median(own):.3f} s, P99 {p99[name]:.3f} s, of {len(own)} requests")
    print(f"P99 beside the flood: {p99['beside the flood'] / p99['alone']:.2f}x [at most {TARGET}]")


if __name__ == "__main__":
    main()
