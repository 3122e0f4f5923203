"""Computes the token bitmasks for structured output on threads, off rank 0's step loop."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Pipe
from typing import NamedTuple

from worker.messages import GrammarMatcher

THREADS = 4
# How long a step waits for new masks. Most take less; a sequence with a slower mask skips the step.
PATIENCE_S = 0.002


class Mask(NamedTuple):
    """The result of `GrammarMatcher.after` for one request: a bitmask, or the exception raised."""

    id: str
    allowed: bytes
    error: BaseException | None = None


class MaskWorkers:
    """Thread pools that compute masks. Only the step loop may call `start` and `collect`."""

    def __init__(self) -> None:
        # `bell` receives one empty message for each finished mask, which wakes an idle step loop.
        self.bell, self._ringer = Pipe(duplex=False)
        # A request's first mask may have to compile the grammar. First masks have their own pool,
        # so that running sequences never wait behind a compilation.
        self._first, self._later = (ThreadPoolExecutor(THREADS, "guide") for _ in range(2))
        self._made: deque[Mask] = deque()
        self._fresh: set[str] = set()  # ids of the requests whose masks started since `collect`

    def start(
        self, request_id: str, matcher: GrammarMatcher, tokens: Sequence[int], is_first: bool
    ) -> None:
        """Start computing the mask that follows `tokens`, which `matcher` has not yet consumed."""
        self._fresh.add(request_id)
        (self._first if is_first else self._later).submit(self._run, request_id, matcher, tokens)

    def collect(self) -> Iterator[Mask]:
        """Yield finished masks, waiting up to `PATIENCE_S` for any started since the last call."""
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
