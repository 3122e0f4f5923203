"""What one request may take: of the server's memory, and of the replicas' batches and queues."""

from collections.abc import Sequence
from typing import NamedTuple

from cluster.api.errors import ApiError
from cluster.api.openai.schema import GenerationBody
from cluster.config import ServiceConfig
from cluster.generation.prepare import PreparedRequest
from worker.messages import PAGE_TOKENS, Capacity

TOKEN_BYTES, LOGPROB_BYTES = 16, 80  # of JSON, roughly
HALF_SPENT_TOKENS = 4096  # after which a stream may have sent half of its limit
SHARE = 0.5  # of the seats, of the queue and of the arena
PREFILL_STEPS = 2  # worth of one request's prompts that another request may find ahead of it
EXPECTED_OUTPUT = 512  # tokens, since `max_tokens` is often the whole context


def prompt_bytes(job: PreparedRequest) -> int:
    """Of what an answer says about a prompt."""
    alternatives = job.request.sampling.prompt_logprobs
    return len(job.request.prompt) * _token_bytes(alternatives)


def token_bytes(job: PreparedRequest) -> int:
    """Of what an answer says about each output token."""
    return _token_bytes(job.request.sampling.logprobs)


def _token_bytes(alternatives: int | None) -> int:
    return TOKEN_BYTES + (0 if alternatives is None else (alternatives + 1) * LOGPROB_BYTES)


class ResponseSize:
    """Keeps an answer within `--max-response-size`, which bounds the memory that it takes."""

    def __init__(self, jobs: Sequence[PreparedRequest], body: GenerationBody, limit: int) -> None:
        """Raises `ApiError` if the answer is sure to pass the limit."""
        self.sent = 0  # bytes of a stream
        self._limit, self._tokens = limit, 0
        self._size = sum(
            prompt_bytes(job)
            for job in jobs
            if job.echo or body.return_token_ids or body.prompt_logprobs is not None
        )
        runs_to_end = body.ignore_eos and not (body.stop or body.stop_token_ids)
        least = (
            job.request.sampling.max_tokens if runs_to_end else body.min_tokens for job in jobs
        )
        self._check(self._size + sum(n * token_bytes(j) for n, j in zip(least, jobs, strict=True)))

    def add_token(self, job: PreparedRequest) -> None:
        self._size, self._tokens = self._size + token_bytes(job), self._tokens + 1
        self._check(self._size)

    @property
    def may_send(self) -> bool:
        """Whether a stream may send now, or must gather more into one chunk.

        Serve queues what a client does not read, and each chunk of `/generate` repeats all so far.
        So the allowance grows with the tokens, and never reaches the limit.
        """
        return self.sent <= self._limit * self._tokens / (self._tokens + HALF_SPENT_TOKENS)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise ApiError(
                f"the answer would pass --max-response-size, {self._limit:,} bytes; ask for fewer "
                "choices, tokens or log-probabilities"
            )


class _Usage(NamedTuple):
    """What some choices take of the replicas. The last two count only until a first token."""

    sequences: float = 0
    pages: float = 0
    waiting: float = 0
    prefill_tokens: float = 0

    def plus(self, other: "_Usage", sign: int = 1) -> "_Usage":
        return _Usage(*(ours + sign * theirs for ours, theirs in zip(self, other, strict=True)))


class RequestQuota:
    """Decides how many of a request's choices are with the replicas at once. One always may be."""

    def __init__(self, config: ServiceConfig, capacity: Capacity, copies: int) -> None:
        """`copies` is the request's `n`."""
        engine, replicas = config.engine, config.replicas.least
        self._limit = _Usage(
            sequences=SHARE * replicas * engine.max_num_seqs,
            pages=SHARE * replicas * capacity.pages,
            waiting=SHARE * replicas * engine.max_queued_requests,
            prefill_tokens=PREFILL_STEPS * replicas * engine.token_budget,
        )
        self._copies = copies if engine.prefix_caching else 1
        self._state_pages, self._taken = capacity.state_pages, _Usage()
        self._loads: dict[int, _Usage] = {}

    def take(self, index: int, job: PreparedRequest) -> bool:
        """Count a choice in, if it fits."""
        sampling, prompt = job.request.sampling, len(job.request.prompt)
        if index % self._copies and sampling.prompt_logprobs is None:  # it finds its prompt cached
            prompt = min(prompt, PAGE_TOKENS)
        tokens = prompt + min(sampling.max_tokens, EXPECTED_OUTPUT)
        load = _Usage(1, -(-tokens // PAGE_TOKENS) + self._state_pages, 1, prompt)
        amounts = zip(self._taken, load, self._limit, strict=True)
        if any(taken and taken + more > limit for taken, more, limit in amounts):
            return False
        self._loads[index], self._taken = load, self._taken.plus(load)
        return True

    def begun(self, index: int) -> None:
        load = self._loads[index]
        self._loads[index] = running = _Usage(load.sequences, load.pages)
        self._taken = self._taken.plus(load, -1).plus(running)

    def ended(self, index: int) -> None:
        self._taken = self._taken.plus(self._loads.pop(index), -1)
