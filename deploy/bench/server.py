"""A `polyrank serve` of the benchmark's own, and the load that is sent to it."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any

import aiohttp
import psutil

from deploy.bench.workload import CONCURRENCY, OUTPUT_TOKENS, Call

HOST = "127.0.0.1"
START_TIMEOUT_S = 900


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    port: int

    def healthy(self) -> bool:
        with suppress(OSError):
            connection = HTTPConnection(HOST, self.port, timeout=10)
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def replicas(self) -> list[dict[str, Any]]:
        connection = HTTPConnection(HOST, self.port, timeout=60)
        connection.request("GET", "/v1/cluster")
        return list(json.load(connection.getresponse())["replicas"])

    def resident_bytes(self) -> int:
        """Of all its processes. Pages that several share count several times, so it errs high."""
        root, total = psutil.Process(self.process.pid), 0
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    async def throughput(
        self,
        calls: list[Call],
        stream: bool,
        tokens: int = OUTPUT_TOKENS,
        clients: int = CONCURRENCY,
    ) -> float:
        """Output tokens a second, prefill included, with `clients` calls open at a time."""
        url, queue = f"http://{HOST}:{self.port}/v1/completions", iter(calls)
        fields = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": stream}

        async def client(session: aiohttp.ClientSession) -> None:
            for call in queue:
                body = call._asdict() | fields | {"stream_options": {"include_usage": True}}
                async with session.post(url, json=body) as response:
                    text = await response.text()
                last = (
                    text.split("\n\n")[-3].removeprefix("data: ")
                    if response.ok and stream
                    else text
                )
                if json.loads(last).get("usage", {}).get("completion_tokens") != tokens:
                    raise ValueError(f"a request did not get its {tokens} tokens: {last}")

        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=3600)) as session:
            start = time.perf_counter()
            await asyncio.gather(*(client(session) for _ in range(clients)))
            return len(calls) * tokens / (time.perf_counter() - start)


@contextmanager
def running_server(*arguments: str) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [sys.executable, "-P", "-m", "polyrank", "serve", *arguments]
    command += ["--address", "local", "--host", HOST, "--port", str(port)]
    keyless = os.environ | {"POLYRANK_API_KEY": ""}
    with (
        tempfile.TemporaryDirectory(prefix="polyrank-bench-") as state,
        subprocess.Popen(
            [*command, "--state-dir", state], stdout=sys.stderr, env=keyless
        ) as process,
    ):
        try:
            server, deadline = Server(process, port), time.monotonic() + START_TIMEOUT_S
            while not server.healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ValueError("the server did not start")
                time.sleep(0.5)
            yield server
        finally:
            process.terminate()
