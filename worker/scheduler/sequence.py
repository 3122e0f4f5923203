"""A request as the scheduler tracks it."""

import hashlib
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from lora.directory import NO_ADAPTER
from worker.messages import PAGE_TOKENS, EngineCoreOutput, Finish, Logprobs, Request
from worker.scheduler.adapter_cache import ResidentAdapter
from worker.scheduler.step import NewSequence

NEVER = 2**31 - 1


class QueueKey(NamedTuple):
    """A place in the queue. Lower is more urgent."""

    rank: int
    serial: int
    turn: int


class Sequence:
    def __init__(self, request: Request, now: int, order: QueueKey) -> None:
        self.request = request
        self.arrival = now
        self.order = order
        self.accepted = request.accepted
        self.tokens = [*request.prompt, *request.output]
        self.length = len(self.tokens)  # with those that are pending
        self.full_length = len(request.prompt) + request.sampling.max_tokens
        self.prompt_logprobs: list[Logprobs] = []
        self.cached_tokens = 0
        self.done = False
        self.loads = 0  # of its adapter, that it has caused since it last ran
        self.first_adapted = _first_adapted(request)
        stop_tokens = request.sampling.stop_tokens
        self.matcher = request.constraint.matcher(stop_tokens) if request.constraint else None
        self.mask = b""  # the guide's word on the next token, once it has spoken
        # What it holds while it runs:
        self.req_index: int | None = None
        self.adapter: ResidentAdapter | None = None
        self.pages: list[int] = []
        self.computed = 0  # positions whose KV is written, or will be by a launched step
        self.published = 0  # pages that the prefix cache knows of
        self.state: list[int] = []  # pages
        self.checkpoints: list[int] = []  # positions at which a chunk should end, for a snapshot
        self._keys: list[bytes] = []

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    @property
    def slot(self) -> int:
        return self.adapter.slot if self.adapter else NO_ADAPTER

    @property
    def pending(self) -> int:
        """Tokens that were sampled on the device and are not read back yet."""
        return self.length - len(self.tokens)

    @property
    def pages_needed(self) -> int:
        return -(-self.length // PAGE_TOKENS)

    @property
    def generated(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def runnable(self) -> bool:
        guided = self.matcher is None or bool(self.mask)
        return guided and self.length < self.full_length

    @property
    def scores_prompt(self) -> bool:
        return self.request.sampling.prompt_logprobs is not None and self.generated == 0

    def page_key(self, index: int) -> bytes:
        """A digest of what a page's KV depends on: the adapter, and every token up to its end."""
        while (known := len(self._keys)) <= index:
            tokens = array("i", self.tokens[known * PAGE_TOKENS : (known + 1) * PAGE_TOKENS])
            before = self._keys[-1] if self._keys else self._salt()
            if self.request.adapter and known == self.first_adapted // PAGE_TOKENS:
                before += f"{self.request.adapter.digest} {self.first_adapted}".encode()
            self._keys.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return self._keys[index]

    def state_keys(self, pages: int, count: int) -> Iterator[bytes]:
        """The keys of the `count` pages of a snapshot, taken after so many `pages` of tokens."""
        return (self.page_key(pages - 1) + index.to_bytes(4) for index in range(count))

    def new_sequence(self, req_index: int) -> NewSequence:
        prompt_length, sampling = len(self.request.prompt), self.request.sampling
        return NewSequence(
            req_index,
            self.slot,
            list(self.tokens),
            prompt_length,
            sampling,
            self.first_adapted,
            tuple(self.state),
        )

    def append(self, token: int, logprobs: Logprobs | None) -> EngineCoreOutput:
        """Take a token that was read back."""
        sampling = self.request.sampling
        self.tokens.append(token)
        count = len(self.tokens) - len(self.request.prompt)
        finish: Finish | None = "length" if count == sampling.max_tokens else None
        if token in sampling.stop_tokens:
            finish = "stop"
        scores = (
            self.prompt_logprobs if count == 1 and sampling.prompt_logprobs is not None else None
        )
        return EngineCoreOutput(
            self.request.id, token, finish, logprobs, scores, self.cached_tokens
        )

    def _salt(self) -> bytes:
        return hashlib.sha256(self.request.cache_salt.encode()).digest()


def _first_adapted(request: Request) -> int:
    """Where an activated adapter starts. Before it, a sequence shares the base model's KV."""
    invocation = list(request.adapter.invocation) if request.adapter else []
    if not invocation:
        return 0
    starts = reversed(range(len(request.prompt)))
    return next(
        (at for at in starts if request.prompt[at : at + len(invocation)] == invocation), NEVER
    )
