"""Runs untrusted input, such as grammars and chat templates, in resource-limited child processes.

A thread would not do: it cannot be killed, and it shares the server's GIL and memory. A process
that exceeds its CPU or memory limit simply dies. Workers are forked from a fork server that has
already done the imports, so starting one takes only milliseconds.
"""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from cluster.config import INSTALL_ROOT

MEMORY_BYTES = 1 << 30  # what a worker may allocate beyond the fork server's memory
IDLE_WORKERS = 4  # idle workers kept for reuse, along with their caches of compiled input


class LimitError(ValueError):
    """A call ran out of time, stack or memory."""


class _Worker(NamedTuple):
    pid: int
    link: IO[bytes]  # socket to the worker, which exits when it is closed


class Sandbox:
    """A pool of worker processes that run one module's functions. It is thread-safe.

    Each call in progress takes a whole process and the pool has no upper limit, so callers must
    limit their own concurrency.
    """

    def __init__(self, module: str) -> None:
        """`module` is run with `python -m` as the fork server, and must call `run_fork_server`."""
        self._module, self._lock = module, threading.Lock()
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle: list[_Worker] = []  # most recently used last

    def start(self) -> socket.socket:
        """Start the fork server unless it is running, and return the socket to it.

        `call` does this on demand. Calling it earlier spares the first request the import time.
        """
        with self._lock:
            if self._fork_server is None or self._fork_server[0].poll() is not None:
                ours, theirs = socket.socketpair()
                with theirs:
                    # A separate process group keeps Ctrl-C from killing the fork server, which is
                    # still needed while the server drains its in-flight requests.
                    process = subprocess.Popen(
                        [sys.executable, "-m", self._module],
                        stdin=theirs.fileno(),
                        cwd=INSTALL_ROOT,
                        process_group=0,
                    )
                self._fork_server = process, ours
            return self._fork_server[1]

    def call(self, function: str, *arguments: Any) -> Any:
        """Run the named function in a worker, and block until it returns.

        The arguments and the result must be JSON values. Raises `ValueError` if the function does,
        `LimitError` if the worker dies, and `OSError` if no worker can be started.
        """
        line, worker, answer = json.dumps([function, *arguments]), self._take(), b""
        with suppress(ConnectionError):
            worker.link.write(line.encode() + b"\n")
            worker.link.flush()
            answer = worker.link.readline()
        if not answer.endswith(b"\n"):
            raise LimitError
        with self._lock:
            self._idle.append(worker)
            if len(self._idle) > IDLE_WORKERS:
                self._idle.pop(0).link.close()
        error, result = json.loads(answer)
        if error is not None:
            raise ValueError(error)
        return result

    def _take(self) -> _Worker:
        """Take a live idle worker, or have the fork server fork a new one."""
        with self._lock:
            while self._idle:
                with suppress(ProcessLookupError):  # skip a worker that was killed while idle
                    os.kill((worker := self._idle.pop()).pid, 0)
                    return worker
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self.start(), [b"+"], [theirs.fileno()])
            link: Any = ours.makefile("rwb")
        if not (pid := link.readline()):
            raise OSError(f"a process of {self._module} did not start")
        return _Worker(int(pid), link)


def run_fork_server(cpu_seconds: float, *functions: Callable[..., Any]) -> None:
    """The fork server's main loop: fork a worker for each socket received on stdin, until EOF.

    A worker runs `functions` by name, and each call may use `cpu_seconds` of CPU time.
    """
    # Size of data and stack after the imports, in OS pages.
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    limit = pages * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps exited workers
    by_name = {function.__name__: function for function in functions}
    requests = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as caller:
            if os.fork() == 0:
                try:
                    requests.close()
                    # Run on a new thread, so that a `threading.stack_size` set by the module
                    # applies.
                    ThreadPoolExecutor(1).submit(_work, caller, cpu_seconds, by_name).result()
                finally:
                    os._exit(0)


def _work(
    caller: socket.socket, cpu_seconds: float, functions: dict[str, Callable[..., Any]]
) -> None:
    """A worker's loop: send its pid, then answer each JSON line with `[error, result]`."""
    caller.sendall(b"%d\n" % os.getpid())
    for line in caller.makefile("rb"):
        name, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # on expiry, SIGPROF kills this process
        try:
            answer = json.dumps([None, functions[name](*arguments)])
        except ValueError as error:
            answer = json.dumps([str(error), None])
        signal.setitimer(signal.ITIMER_PROF, 0)
        caller.sendall(answer.encode() + b"\n")
