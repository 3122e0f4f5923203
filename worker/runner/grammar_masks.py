"""Working out, off the step loop, which tokens a constrained sequence may take next."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Pipe
from typing import NamedTuple

from worker.messages import GrammarMatcher

THREADS = 4
PATIENCE_S = 0.002  # most masks take less. A sequence whose mask takes more sits a step out


class Mask(NamedTuple):
    id: str
    allowed: bytes
    error: BaseException | None = None


class MaskWorkers:
    def __init__(self) -> None:
        self.bell, self._ringer = Pipe(duplex=False)  # rung once for each mask
        # A first mask may take a compilation, for which no running sequence should wait.
        self._first, self._later = (ThreadPoolExecutor(THREADS, "guide") for _ in range(2))
        self._made: deque[Mask] = deque()
        self._fresh: set[str] = set()

    def start(
        self, request_id: str, matcher: GrammarMatcher, tokens: Sequence[int], is_first: bool
    ) -> None:
        self._fresh.add(request_id)
        (self._first if is_first else self._later).submit(self._run, request_id, matcher, tokens)

    def collect(self) -> Iterator[Mask]:
        """Those that are made. Only the ones started since the last call are waited for."""
        deadline = time.monotonic() + PATIENCE_S
        while self.bell.poll(max(0, deadline - time.monotonic()) if self._fresh else 0):
            self.bell.recv_bytes()
            self._fresh.discard((mask := self._made.popleft()).id)
            yield mask
        self._fresh.clear()

    def _run(self, request_id: str, matcher: GrammarMatcher, tokens: Sequence[int]) -> None:
        try:
            self._made.append(Mask(request_id, matcher.after(tokens)))
        except BaseException as error:  # a panic in a Rust library is not an `Exception`
            self._made.append(Mask(request_id, b"", error))
        self._ringer.send_bytes(b"")
