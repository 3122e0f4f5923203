"""Measures one server with thousands of adapters, cold loads, long prompts and a long queue.

Run it with `python -m benchmarks.scale`. It needs about 8 GB of disk.
"""

import random
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from deploy.bench.load import Run
from deploy.bench.server import BenchServer, polyrank_server
from deploy.bench.traffic import Traffic
from deploy.bench.workload import MODEL
from worker.models.blocks import AttentionSpec
from worker.models.families import read_spec
from worker.models.files import fetch_weights, locate
from worker.models.spec import ModelSpec
from worker.weights.synthetic import write_random_adapter

RANK, FEW, ROUNDS = 8, 32, 7
UNIFORM = Traffic(requests=64, popularity="uniform")
STREAMS = Traffic(requests=16, prompt_tokens=1, output_tokens=128)
# One-token requests that are sent while `STREAMS` runs, to trigger adapter loads.
VISITS = Traffic(requests=20, rate=2, cv=0.1, prompt_tokens=1, output_tokens=1)
CONTEXTS = 400, 4000


@dataclass
class Bench:
    """The measurements, on one running server whose adapters are `names`."""

    server: BenchServer
    names: list[str]
    draw: random.Random

    def run(self, traffic: Traffic, names: list[str], stream: bool = False) -> Run:
        calls = traffic.calls(names, self.draw)
        return self.server.endpoint.run(calls, traffic.clients, stream).checked()

    def touch(self, names: list[str]) -> Run:
        """Send a one-token request to each of these adapters, which loads it."""
        return self.run(Traffic(len(names), FEW, prompt_tokens=1, output_tokens=1), names)

    def memory(self) -> Iterator[str]:
        """Use every adapter once, and report the server's memory after each quarter of them.

        The arena and the host cache fill early, so memory should then stay flat.
        """
        quarter = len(self.names) // 4
        for start in range(0, len(self.names), quarter):
            seconds = self.touch(self.names[start : start + quarter]).seconds
            size = self.server.resident_bytes() / 2**20
            yield f"Adapters {start} to {start + quarter}: {seconds:.1f} s, then {size:.0f} MiB"

    def latency(self) -> str:
        """Measure how much loading cold adapters delays the tokens of running streams."""
        few, cold = self.names[:FEW], cycle(self.names[FEW:])  # least recently used first

        def p99(visited: list[str]) -> float:
            self.touch(few)
            with ThreadPoolExecutor(1) as thread:
                visits = thread.submit(self.run, VISITS, visited)
                figures = self.run(STREAMS, few, stream=True).figures()
                visits.result()
            return 1e3 * float(figures["inter_token_latency"]["p99"])

        return _compared(
            "P99 ms between tokens, beside requests for cold adapters and for warm ones",
            lambda: p99(list(islice(cold, VISITS.requests))),
            lambda: p99(few),
        )

    def throughput(self) -> str:
        """Compare throughput over all the adapters with throughput over a few resident ones."""

        def rate(names: list[str]) -> float:
            self.touch(self.names[:FEW])
            return self.run(UNIFORM, names).tokens_per_second

        return _compared(
            f"Tokens a second, with {len(self.names)} adapters and with {FEW}",
            lambda: rate(self.names),
            lambda: rate(self.names[:FEW]),
        )

    def context(self, spec: ModelSpec) -> str:
        """Compare how prefill time and prefill arithmetic grow with the prompt's length."""

        def seconds(tokens: int) -> float:
            return self.run(Traffic(1, prompt_tokens=tokens, output_tokens=1), self.names).seconds

        short, long = CONTEXTS
        work = _prompt_products(spec, long) / _prompt_products(spec, short)
        return _compared(
            f"Seconds for prompts of {long} and {short} tokens, at {work:.1f} times the work",
            lambda: seconds(long),
            lambda: seconds(short),
        )

    def queue(self) -> str:
        """Compare the time for a burst of 1,000 requests with that for a burst of 100."""

        def seconds(requests: int) -> float:
            burst = Traffic(requests, requests, prompt_tokens=4, output_tokens=2)
            return self.run(burst, self.names[:FEW]).seconds

        return _compared(
            "Seconds for 1000 and 100 requests at once", lambda: seconds(1000), lambda: seconds(100)
        )


def _prompt_products(spec: ModelSpec, tokens: int) -> int:
    """The multiply-adds in the prefill of a prompt of this length.

    Each token is multiplied by every layer weight and, under the causal mask, by half of the keys
    and half of the values on average.
    """
    widths = sum(attention.out.input.width for attention in spec.parts(AttentionSpec))
    return tokens * (spec.num_layer_params + widths * tokens)


def _compared(title: str, first: Callable[[], float], second: Callable[[], float]) -> str:
    """Measure `first` and `second` alternately; report the median ratio and all the values."""
    pairs = [(first(), second()) for _ in range(ROUNDS)]
    rounds = ", ".join(f"{a:.4g} / {b:.4g}" for a, b in pairs)
    return f"{title}: {median(a / b for a, b in pairs):.2f} ({rounds})"


def main(adapters: int = 2000) -> None:
    fetch_weights(MODEL)
    spec, names = read_spec(locate(MODEL)), [f"adapter-{index}" for index in range(adapters)]
    with tempfile.TemporaryDirectory(prefix="polyrank-bench-") as folder:
        for seed, name in enumerate(names):
            write_random_adapter(Path(folder, name), spec, RANK, seed, within="self_attn")
        with polyrank_server(MODEL, "--lora-dir", folder, "--speculation", "off") as server:
            bench = Bench(server, names, random.Random(0))
            print(*bench.memory(), sep="\n", flush=True)
            print(bench.latency(), flush=True)
            print(bench.throughput(), flush=True)
            print(bench.context(spec), flush=True)
            print(bench.queue())


if __name__ == "__main__":
    main()
