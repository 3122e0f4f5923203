"""Running what a caller or an adapter supplies, such as a grammar, in child processes with limits.

A thread cannot be stopped, and shares the server's GIL and memory. A process that passes its limit
just ends. Workers are forked from one process that has done the imports, so a call that finds none
idle waits only milliseconds.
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

MEMORY_BYTES = 1 << 30
IDLE_WORKERS = 4  # that are kept for later calls, with what they have compiled


class LimitError(ValueError):
    """A call ran out of time, stack or memory."""


class _Worker(NamedTuple):
    pid: int
    link: IO[bytes]  # the worker ends when this closes


class Sandbox:
    """Each call gets a process to itself, so callers must bound how many they make at once."""

    def __init__(self, module: str) -> None:
        """`module` calls `answer_calls` when it is run."""
        self._module, self._lock = module, threading.Lock()
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle: list[_Worker] = []  # the last is the most recently used

    def start(self) -> socket.socket:
        """Have the fork server running. Calling this early hides the time that its imports take."""
        with self._lock:
            if self._fork_server is None or self._fork_server[0].poll() is not None:
                ours, theirs = socket.socketpair()
                with theirs:
                    # In a group of its own, since after Ctrl-C the server finishes open answers.
                    process = subprocess.Popen(
                        [sys.executable, "-m", self._module],
                        stdin=theirs.fileno(),
                        cwd=INSTALL_ROOT,
                        process_group=0,
                    )
                self._fork_server = process, ours
            return self._fork_server[1]

    def call(self, function: str, *arguments: Any) -> Any:
        """Arguments and result are JSON values. Raises `ValueError` if the function fails."""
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
        with self._lock:
            while self._idle:
                with suppress(ProcessLookupError):  # it was killed while idle
                    os.kill((worker := self._idle.pop()).pid, 0)
                    return worker
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self.start(), [b"+"], [theirs.fileno()])
            link: Any = ours.makefile("rwb")
        if not (pid := link.readline()):
            raise OSError(f"a process of {self._module} did not start")
        return _Worker(int(pid), link)


def answer_calls(cpu_seconds: float, *functions: Callable[..., Any]) -> None:
    """The fork server's loop: a worker for each socket that arrives, until its input closes."""
    pages = int(Path("/proc/self/statm").read_text().split()[5])  # of data, after the imports
    limit = pages * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended workers need no `wait`
    by_name = {function.__name__: function for function in functions}
    requests = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as caller:
            if os.fork() == 0:
                try:
                    requests.close()
                    # On a thread, whose stack the module may have limited.
                    ThreadPoolExecutor(1).submit(_work, caller, cpu_seconds, by_name).result()
                finally:
                    os._exit(0)


def _work(
    caller: socket.socket, cpu_seconds: float, functions: dict[str, Callable[..., Any]]
) -> None:
    caller.sendall(b"%d\n" % os.getpid())
    for line in caller.makefile("rb"):
        name, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends this process
        try:
            answer = json.dumps([None, functions[name](*arguments)])
        except ValueError as error:
            answer = json.dumps([str(error), None])
        signal.setitimer(signal.ITIMER_PROF, 0)
        caller.sendall(answer.encode() + b"\n")
