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
MASK_WAIT_S = 0.002


class Mask(NamedTuple):
    """One request's bitmasks, as in `SchedulerOutput.masks`, or an exception."""

    id: str
    masks: list[bytes]
    error: BaseException | None = None


class MaskWorkers:
    """Thread pools that compute masks. Only the step loop may call `start` and `collect`."""

    def __init__(self) -> None:
        # `wakeup` receives one empty message for each finished mask, which wakes an idle step loop.
        self.wakeup, self._bell_sender = Pipe(duplex=False)
        # A request's first mask may have to compile the grammar. First masks have their own pool,
        # so that running sequences never wait behind a compilation.
        self._first_pool, self._later_pool = (ThreadPoolExecutor(THREADS, "mask") for _ in range(2))
        self._finished: deque[Mask] = deque()
        self._just_started: set[str] = set()  # request ids passed to `start` since `collect` ran

    def start(
        self, request_id: str, matcher: GrammarMatcher, tokens: Sequence[int],
        draft: Sequence[int], is_first: bool,
    ) -> None:  # fmt: skip
        """Start computing the masks after `tokens`, which are new to `matcher`, and `draft`."""
        self._just_started.add(request_id)
        (self._first_pool if is_first else self._later_pool).submit(
            self._run, request_id, matcher, tokens, draft
        )

    def collect(self) -> Iterator[Mask]:
        """Yield finished masks, waiting up to `MASK_WAIT_S` for any started since the last call."""
        deadline = time.monotonic() + MASK_WAIT_S
        while self.wakeup.poll(max(0, deadline - time.monotonic()) if self._just_started else 0):
            self.wakeup.recv_bytes()
            self._just_started.discard((mask := self._finished.popleft()).id)
            yield mask
        self._just_started.clear()

    def _run(
        self, request_id: str, matcher: GrammarMatcher, tokens: Sequence[int], draft: Sequence[int]
    ) -> None:
        try:
            masks = [matcher.advance(tokens), *(matcher.look_ahead(draft) if draft else ())]
            self._finished.append(Mask(request_id, masks))
        except BaseException as error:  # a panic in a Rust library is not an `Exception`
            self._finished.append(Mask(request_id, [], error))
        self._bell_sender.send_bytes(b"")
