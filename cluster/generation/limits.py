"""What one request may take of the server's memory, and of the replicas' batches and queues."""

from collections.abc import Sequence
from typing import NamedTuple

from cluster.config import ServiceConfig
from cluster.errors import InvalidRequestError
from cluster.generation.request import GenerationRequest
from worker.messages import BLOCK_TOKENS, Capacity, Request

TOKEN_BYTES, LOGPROB_BYTES, VALUE_BYTES = 16, 80, 12  # roughly, in a response's JSON
QUOTA_SHARE = 0.5  # of the batch, of the queue and of the arena
PREFILL_STEPS = 2  # the most steps of one request's prompts that another request may wait behind
EXPECTED_OUTPUT = 512  # tokens; `max_tokens` is no estimate, since it is often the whole context


def token_bytes(alternatives: int | None) -> int:
    """The JSON for one token, with the log-probabilities of so many alternatives."""
    return TOKEN_BYTES + (0 if alternatives is None else (alternatives + 1) * LOGPROB_BYTES)


class ResponseSize:
    """Keeps an answer within `--max-response-size`, which bounds the memory that it takes."""

    def __init__(self, request: GenerationRequest, choices: Sequence[Request], limit: int) -> None:
        """Raises `InvalidRequestError` if the answer is sure to pass the limit."""
        self._limit, self._token_bytes, self._size = limit, token_bytes(request.logprobs), 0
        if request.echo or request.return_token_ids or request.prompt_logprobs is not None:
            prompt_tokens = sum(len(choice.prompt) for choice in choices)
            self._size = prompt_tokens * token_bytes(request.prompt_logprobs)
        runs_to_end = request.ignore_eos and not (request.stop or request.stop_token_ids)
        samplings = (choice.sampling for choice in choices)
        least = sum(own.max_tokens if runs_to_end else own.min_tokens for own in samplings)
        self._check(self._size + least * self._token_bytes)

    def add_values(self, count: int) -> None:
        """Count the numbers in a pooling request's result, before it runs."""
        self._size += count * VALUE_BYTES
        self._check(self._size)

    def add_token(self) -> None:
        self._size += self._token_bytes
        self._check(self._size)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise InvalidRequestError(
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

    def __init__(self, config: ServiceConfig, capacity: Capacity, n: int) -> None:
        engine, replicas = config.engine, config.replicas.least
        self._limit = _Usage(
            sequences=QUOTA_SHARE * replicas * engine.max_num_seqs,
            pages=QUOTA_SHARE * replicas * capacity.pages,
            waiting=QUOTA_SHARE * replicas * engine.max_queued_requests,
            prefill_tokens=PREFILL_STEPS * replicas * engine.token_budget,
        )
        self._sharing_a_prompt = n if engine.prefix_caching else 1
        self._capacity, self._total = capacity, _Usage()
        self._by_choice: dict[int, _Usage] = {}

    def take(self, index: int, choice: Request) -> bool:
        """Count a choice in, if it fits."""
        sampling, prompt = choice.sampling, len(choice.prompt)
        if index % self._sharing_a_prompt and sampling.prompt_logprobs is None:
            prompt = min(prompt, BLOCK_TOKENS)  # an earlier choice has put the rest in the cache
        tokens = prompt + min(sampling.max_tokens, EXPECTED_OUTPUT)
        usage = _Usage(1, self._capacity.sequence_pages(tokens), 1, prompt)
        amounts = zip(self._total, usage, self._limit, strict=True)
        if any(taken and taken + more > limit for taken, more, limit in amounts):
            return False
        self._by_choice[index], self._total = usage, self._total.plus(usage)
        return True

    def on_first_token(self, index: int) -> None:
        usage = self._by_choice[index]
        self._by_choice[index] = running = _Usage(usage.sequences, usage.pages)
        self._total = self._total.plus(usage, -1).plus(running)

    def on_finish(self, index: int) -> None:
        self._total = self._total.plus(self._by_choice.pop(index), -1)
