"""The scheduler's state for one request."""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from lora.directory import NO_ADAPTER
from worker.messages import BLOCK_TOKENS, EngineCoreOutput, Finish, Image, Logprobs, Request
from worker.scheduler.adapter_cache import ResidentAdapter
from worker.scheduler.drafter import Draft, Drafter
from worker.scheduler.encoder_cache import EncodedImage
from worker.scheduler.page_table import PageTable
from worker.scheduler.step import Chunk, NewSequence

NEVER = 2**31 - 1  # a `first_adapted` past every position; the largest int32


class QueueKey(NamedTuple):
    """A sequence's sort key among its tenant's waiting and running ones. Lower is more urgent."""

    rank: int  # `turn`, offset by the request's priority
    serial: int  # arrival order, which breaks ties
    turn: int  # the round of `WaitingQueue`'s round robin in which the sequence is due


class Sequence:
    """A request's tokens and progress, and the resources that it holds while it runs."""

    def __init__(self, request: Request, now: int, order: QueueKey, time: float = 0) -> None:
        self.request = request
        self.arrival = now  # in scheduler steps
        self.arrival_time, self.queued_s = time, 0.0  # in seconds, only for metrics
        self.order = order
        self.accepted = request.accepted  # if true, a full queue may not reject the sequence
        self.tokens = [*request.prompt, *request.output]  # the tokens known on the host
        self.length = len(self.tokens)  # also counts `pending` tokens
        self.full_length = len(request.prompt) + (
            1 if request.pooling else request.sampling.max_tokens
        )
        self._pooled: dict[int, Any] = {}  # by the first position of each chunk's pooled rows
        self.prompt_logprobs: list[Logprobs] = []
        self.cached_tokens = 0  # prompt tokens that hit the prefix cache
        self.charged = 0  # positions that were cached, or are counted in its tenant's share
        self.has_preempted = False  # whether another tenant's sequences made way for it
        self.done = False
        self.loads = 0  # adapter loads started for this sequence since it was last admitted
        self.first_adapted = _first_adapted(request)
        stop_tokens = request.sampling.stop_tokens
        self.matcher = request.constraint.matcher(stop_tokens) if request.constraint else None
        self.masks: list[bytes] = []  # as in `SchedulerOutput`; empty until computed
        self.drafter: Drafter | None = None
        self.draft, self.may_draft = Draft(), True  # the draft follows `tokens`
        self.images: dict[Image, EncodedImage] = {}  # those whose features it holds
        # Set when the sequence is admitted, and meaningful only while it runs:
        self.req_index: int | None = None  # its row in each rank's `InputBatch`
        self.adapter: ResidentAdapter | None = None
        self.tables: list[PageTable] = []  # by KV group
        self.computed = 0  # positions whose KV is written, or will be by a scheduled step
        self.covered = 0  # positions that have a page in every group
        self.publish_at = 0  # the position at which its next page is full
        self.state: list[int] = []  # pages of recurrent state
        self.saved_state: list[int] = []  # a copy of it from before a draft
        self.snapshot_positions: list[int] = []  # where to end a chunk and take a snapshot
        self.rope_offset = 0  # as in `NewSequence`; 0 until it uses LongRoPE's long frequencies
        self._hashes: list[bytes] = []  # memoized results of `_hash`; they outlast a preemption

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    @property
    def slot(self) -> int:
        return self.adapter.slot if self.adapter else NO_ADAPTER

    @property
    def pending(self) -> int:
        """The number of tokens that scheduled steps will sample, and that are not read back yet."""
        return self.length - len(self.tokens)

    @property
    def pages(self) -> list[int]:
        """All the pages that it holds, of KV and of state."""
        kv_pages = [page for table in self.tables for page in table.pages]
        return kv_pages + self.state + self.saved_state

    @property
    def generated(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def runnable(self) -> bool:
        """False while a grammar mask is awaited, and once the last token is scheduled."""
        mask_ready = self.matcher is None or (bool(self.masks) and not self.pending)
        return mask_ready and self.length < self.full_length

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether the request's prompt logprobs still have to be computed."""
        return self.request.sampling.prompt_logprobs is not None and self.generated == 0

    @property
    def skippable(self) -> int:
        """The most positions that a prefix hit may cover, since no result comes from them."""
        if self.request.pooling:
            return self.request.pooling.positions.start
        return 0 if self.needs_prompt_logprobs else self.length - 1

    def image_around(self, position: int) -> Image | None:
        """The image that a chunk or a prefix hit would cut, if it ended before `position`."""
        return next((own for own in self.request.images if own.start < position < own.end), None)

    def use_long_rope(self, offset: int) -> None:
        """Switch to LongRoPE's long frequencies, which changes the KV of every position."""
        if not self.rope_offset:
            self.rope_offset, self._hashes = offset, []

    def page_keys(self, table: PageTable, indices: range) -> Iterator[bytes]:
        """The prefix cache keys of the pages at `indices` in a KV group."""
        tokens, suffix = table.group.page_tokens, table.index.to_bytes()
        return (self._hash((index + 1) * tokens) + suffix for index in indices)

    def state_keys(self, tokens: int, count: int) -> Iterator[bytes]:
        """The keys of the `count` pages of a state snapshot taken after so many tokens."""
        return (self._hash(tokens) + index.to_bytes(4) for index in range(count))

    def new_sequence(self, req_index: int) -> NewSequence:
        """The message that adds this sequence to each rank's `InputBatch`."""
        prompt_length, sampling = len(self.request.prompt), self.request.sampling
        return NewSequence(
            req_index,
            self.slot,
            list(self.tokens),
            prompt_length,
            sampling,
            self.first_adapted,
            tuple(self.state),
            self.rope_offset,
            tuple(replace(image, data=b"") for image in self.request.images),
            self.request.pooling,
        )

    def append(self, token: int, logprobs: Logprobs | None) -> EngineCoreOutput:
        """Record a token that was read back. Returns its output, with any finish reason."""
        sampling = self.request.sampling
        self.tokens.append(token)
        self.masks = []
        count = len(self.tokens) - len(self.request.prompt)
        finish: Finish | None = "length" if count == sampling.max_tokens else None
        if token in sampling.stop_tokens:
            finish = "stop"
        scores = (
            self.prompt_logprobs if count == 1 and sampling.prompt_logprobs is not None else None
        )
        return EngineCoreOutput(
            self.request.id, token, finish, logprobs, scores, self.cached_tokens,
            queued_s=self.queued_s,
        )  # fmt: skip

    def add_pooled(self, chunk: Chunk, values: Any) -> EngineCoreOutput | None:
        """Record a chunk's pooled rows. After the last chunk, returns the request's one output."""
        assert self.request.pooling is not None
        # After a preemption the rows come again, perhaps in other chunks.
        first = max(chunk.start, self.request.pooling.positions.start)
        self._pooled = {at: own for at, own in self._pooled.items() if at < first} | {first: values}
        if chunk.start + chunk.rows < len(self.tokens):
            return None
        return EngineCoreOutput(
            self.request.id, finish="stop", cached_tokens=self.cached_tokens,
            queued_s=self.queued_s, pooled=list(self._pooled.values()),
        )  # fmt: skip

    def _hash(self, tokens: int) -> bytes:
        """The hash of the first `tokens`, which are whole blocks, like vLLM's block hash.

        Hashes form a chain over all that KV depends on: the cache salt, the RoPE table, the tokens,
        the images and the adapter. The last two join the chain at the block where they begin, so
        activated LoRA shares earlier pages with the base model.
        """
        while (known := len(self._hashes)) < tokens // BLOCK_TOKENS:
            block = array("i", self.tokens[known * BLOCK_TOKENS : (known + 1) * BLOCK_TOKENS])
            before = self._hashes[-1] if self._hashes else self._seed()
            if self.request.adapter and known == self.first_adapted // BLOCK_TOKENS:
                before += f"{self.request.adapter.digest} {self.first_adapted}".encode()
            for image in (own for own in self.request.images if own.start // BLOCK_TOKENS == known):
                before += f" {image.digest} {image.start}".encode()
            self._hashes.append(hashlib.sha256(before + block.tobytes()).digest())
        return self._hashes[tokens // BLOCK_TOKENS - 1]

    def _seed(self) -> bytes:
        return hashlib.sha256(f"{self.rope_offset} {self.request.cache_salt}".encode()).digest()


def _first_adapted(request: Request) -> int:
    """The first position to which the adapter applies. Earlier positions run on the base model.

    This is 0 except for activated LoRA, which starts at the last occurrence of its invocation
    tokens in the prompt, or `NEVER` if the prompt does not contain them.
    """
    invocation = list(request.adapter.invocation) if request.adapter else []
    if not invocation:
        return 0
    starts = reversed(range(len(request.prompt)))
    return next(
        (at for at in starts if request.prompt[at : at + len(invocation)] == invocation), NEVER
    )
