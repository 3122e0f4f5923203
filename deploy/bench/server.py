"""Starts and stops the server processes that benchmarks measure. They listen on loopback."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from deploy.bench.endpoint import Endpoint

HOST = "127.0.0.1"
START_TIMEOUT_S = 900


class BenchServer(NamedTuple):
    endpoint: Endpoint
    pid: int

    def resident_bytes(self) -> int:
        """The summed RSS of the server's process tree, which overcounts shared memory."""
        root, total = psutil.Process(self.pid), 0
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total


@contextmanager
def polyrank_server(*arguments: str) -> Iterator[BenchServer]:
    """Run `polyrank serve ARGUMENTS` with a private Ray and a temporary state dir."""
    command = [sys.executable, "-P", "-m", "polyrank", "serve", *arguments, "--address", "local"]
    with (
        tempfile.TemporaryDirectory(prefix="polyrank-bench-") as state,
        running([*command, "--state-dir", state]) as server,
    ):
        yield server


@contextmanager
def running(command: list[str]) -> Iterator[BenchServer]:
    """Start `command` on a free port, yield once `/health` succeeds, and terminate it afterwards.

    The program must accept `--host` and `--port`. Raises `ValueError` if it does not start.
    """
    with socket.create_server((HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    endpoint = Endpoint(f"http://{HOST}:{port}")
    # The user's keys and settings would lock the benchmark out, or change what it measures.
    environment = {k: v for k, v in os.environ.items() if not re.search("^POLYRANK_|_API_KEY$", k)}
    command = [*command, "--host", HOST, "--port", str(port)]
    with subprocess.Popen(command, stdout=sys.stderr, env=environment) as process:
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not _is_healthy(endpoint):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ValueError("the server did not start")
                time.sleep(0.5)
            yield BenchServer(endpoint, process.pid)
        finally:
            process.terminate()


def _is_healthy(endpoint: Endpoint) -> bool:
    with suppress(OSError):
        endpoint.get("/health")
        return True
    return False
