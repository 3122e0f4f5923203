"""Running what a caller or an adapter supplies, such as a grammar, in child processes with limits.

A thread cannot be stopped, and shares the server's GIL and memory. A process that passes its limit
just ends, and harms no other call.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]  # as the working folder, it keeps a user's `cluster.py` out
MEMORY_BYTES = 1 << 30
IDLE_PROCESSES = 4  # that are kept for later calls
LIMIT_SIGNALS = signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT  # time, stack and memory

Child = subprocess.Popen[str]


class LimitError(ValueError):
    """A call ran out of time, stack or memory."""


class Sandbox:
    """Each call gets a process to itself, so callers must bound how many they make at once."""

    def __init__(self, module: str) -> None:
        """`module` calls `answer_calls` when it is run."""
        self._module, self._lock = module, threading.Lock()
        self._idle: list[Child] = []  # the last is the most recently used

    def warm_up(self) -> None:
        """Have a process ready, since its imports take longer than most calls."""
        with self._lock:
            if not self._idle:
                self._idle.append(self._start())

    def call(self, function: str, *arguments: Any) -> Any:
        """Arguments and result are JSON values. It raises the function's `ValueError`."""
        line = json.dumps([function, *arguments])
        child = self._take()
        self.warm_up()  # for the next caller, in case this call is a slow one
        assert child.stdin is not None
        assert child.stdout is not None
        with suppress(BrokenPipeError):
            print(line, file=child.stdin, flush=True)
        if not (answer := child.stdout.readline()).endswith("\n"):
            child.communicate()
            if -child.returncode in LIMIT_SIGNALS:
                raise LimitError
            raise OSError(f"a process of {self._module} ended with {child.returncode}")
        self._give_back(child)
        error, result = json.loads(answer)
        if error is not None:
            raise ValueError(error)
        return result

    def _take(self) -> Child:
        with self._lock:
            while self._idle:
                if (child := self._idle.pop()).poll() is None:
                    return child
                child.communicate()
        return self._start()

    def _give_back(self, child: Child) -> None:
        with self._lock:
            self._idle.append(child)
            surplus = self._idle.pop(0) if len(self._idle) > IDLE_PROCESSES else None
        if surplus:
            surplus.kill()
            surplus.communicate()

    def _start(self) -> Child:
        """It ends when its input closes."""
        return subprocess.Popen(
            [sys.executable, "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            process_group=0,  # Ctrl-C is for the server, which then finishes its open answers
        )


def answer_calls(cpu_seconds: float, *functions: Callable[..., Any]) -> None:
    """The child's loop."""
    by_name = {function.__name__: function for function in functions}
    pages = int(Path("/proc/self/statm").read_text().split()[5])  # of data, after the imports
    limit = pages * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends this process
        try:
            answer = json.dumps([None, by_name[name](*arguments)])
        except ValueError as error:
            answer = json.dumps([str(error), None])
        except MemoryError:
            os.abort()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(answer, flush=True)
