"""From a request body to the sequences that an engine is asked for."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cluster.api import chat
from cluster.api.constraints import grammar_for
from cluster.api.errors import ApiError
from cluster.api.reply import Dialect
from cluster.api.schema import ChatBody, CompletionBody
from cluster.catalogue import Entry
from cluster.config import Parsers
from cluster.grammar import Grammar
from cluster.tokenizer import Defaults, Tokenizer
from worker.messages import Capacity, Request, Sampling


@dataclass(frozen=True)
class Job:
    """One choice of a response."""

    request: Request
    prompt_text: str | None  # unless it came as tokens
    tokenizer: Tokenizer
    dialect: Dialect


def make_jobs(
    response_id: str,
    body: CompletionBody | ChatBody,
    entries: list[Entry],
    capacity: Capacity,
    parsers: Parsers,
) -> list[Job]:
    """In the order of the response's choices: `n` for each prompt, which has its own entry."""
    makers = {entry: _JobMaker(body, entry, capacity) for entry in set(entries)}
    if isinstance(body, ChatBody):
        firsts = [makers[entries[0]].chat(body, parsers)]
    else:
        prompts: Sequence[str | list[int]] = body.prompt
        firsts = [makers[e].completion(body, p) for e, p in zip(entries, prompts, strict=True)]
    seed = secrets.randbits(63) if body.seed is None else body.seed
    jobs: list[Job] = []
    for first in firsts:
        for copy in range(body.n):
            # With a seed each prompt acts as if alone; without, equal prompts still differ.
            stream = len(jobs) if body.seed is None else copy
            sampling = replace(first.request.sampling, seed=seed + (stream << 65))
            request = replace(first.request, id=f"{response_id}-{len(jobs)}", sampling=sampling)
            jobs.append(replace(first, request=request))
    return jobs


def check_tokens(tokens: list[int], entry: Entry, param: str) -> None:
    if (highest := max(tokens, default=0)) >= entry.vocabulary_size:
        message = f"{param}: token {highest} is outside the vocabulary of {entry.vocabulary_size}"
        raise ApiError(message, param)


class _JobMaker:
    def __init__(self, body: CompletionBody | ChatBody, entry: Entry, capacity: Capacity) -> None:
        self._body, self._entry, self._tokenizer = body, entry, entry.tokenizer
        self._room = capacity.room(entry.adapter)  # for the prompt and the output together
        self._sampling = _sampling(body, entry)

    def chat(self, body: ChatBody, parsers: Parsers) -> Job:
        text = chat.render(body, self._tokenizer)
        dialect = chat.dialect(body, text, self._tokenizer, parsers)
        return self._job(
            text, self._encode(text, False, "messages"), dialect, self._grammar(dialect)
        )

    def completion(self, body: CompletionBody, prompt: str | list[int]) -> Job:
        if isinstance(prompt, str):
            text, tokens = prompt, self._encode(prompt, body.add_special_tokens, "prompt")
        else:
            text, tokens = None, self._checked(prompt, "prompt")
        return self._job(text, tokens, Dialect(), self._plain_grammar)

    @cached_property
    def _plain_grammar(self) -> Grammar | None:
        return self._grammar(Dialect())

    def _grammar(self, dialect: Dialect) -> Grammar | None:
        lark = grammar_for(self._body, dialect, self._tokenizer)
        return Grammar(lark, self._entry.tokens) if lark else None

    def _job(
        self, text: str | None, tokens: list[int], dialect: Dialect, grammar: Grammar | None
    ) -> Job:
        body, adapter = self._body, self._entry.adapter
        sampling = replace(self._sampling, max_tokens=self._max_tokens(len(tokens)))
        request = Request(
            "", tokens, adapter, sampling, body.priority, body.cache_salt, constraint=grammar
        )
        return Job(request, text, self._tokenizer, dialect)

    def _encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        if len(text) > self._room * self._tokenizer.longest_token:  # not worth tokenizing
            raise ApiError(f"the prompt is longer than the limit of {self._room} tokens", param)
        return self._checked(self._tokenizer.encode(text, add_special_tokens), param)

    def _checked(self, prompt: list[int], param: str) -> list[int]:
        if not prompt:
            raise ApiError("the prompt is empty", param)
        if len(prompt) >= self._room:
            message = f"the prompt has {len(prompt)} tokens, and the limit with the output is "
            raise ApiError(message + str(self._room), param)
        check_tokens(prompt, self._entry, param)
        return prompt

    def _max_tokens(self, prompt_length: int) -> int:
        body, left = self._body, self._room - prompt_length
        wanted = left if body.max_tokens is None else body.max_tokens
        if not {"max_tokens", "max_completion_tokens"} & body.model_fields_set:
            wanted = min(wanted, left)
        if wanted > left:
            message = (
                f"{prompt_length} prompt tokens and {wanted} more pass the limit of {self._room}"
            )
            raise ApiError(message, "max_tokens")
        if body.min_tokens > wanted:
            raise ApiError(f"min_tokens is above the {wanted} tokens allowed", "min_tokens")
        return max(wanted, 1)  # to score a prompt alone, one token is made and dropped


def _sampling(body: CompletionBody | ChatBody, entry: Entry) -> Sampling:
    check_tokens(list(body.logit_bias), entry, "logit_bias")
    check_tokens(body.stop_token_ids, entry, "stop_token_ids")
    given = body.model_dump(include=set(Defaults.model_fields), exclude_none=True)
    chosen: dict[str, Any] = {"temperature": 1.0} | entry.tokenizer.defaults | given
    chosen["top_k"] = max(chosen.get("top_k", 0), 0)
    stops = {*body.stop_token_ids, *(() if body.ignore_eos else entry.tokenizer.stop_tokens)}
    prompt_logprobs = body.prompt_logprobs
    if isinstance(body, ChatBody):
        logprobs = body.top_logprobs if body.logprobs else None
    elif (logprobs := body.logprobs) is not None and body.echo:
        prompt_logprobs = max(logprobs, prompt_logprobs or 0)
    return Sampling(
        min_tokens=body.min_tokens,
        stop_tokens=frozenset(token for token in stops if token < entry.vocabulary_size),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=body.logit_bias,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        **chosen,
    )
