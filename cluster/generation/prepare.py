"""From a request body to the sequences that an engine is asked for."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cluster.adapters.registry import ResolvedModel
from cluster.api.errors import ApiError
from cluster.api.openai.schema import ChatBody, CompletionBody
from cluster.config import ServiceConfig
from cluster.generation.constraints import grammar_for
from cluster.text import chat
from cluster.text.detokenizer import Detokenizer, StopString
from cluster.text.generation_config import Defaults, GenerationConfig
from cluster.text.grammar import Grammar
from cluster.text.output_parser import OutputFormat
from cluster.text.tokenizer import Tokenizer
from worker.messages import Capacity, Request, SamplingParams


class Echo(NamedTuple):
    """A prompt's text, and where each of its tokens begins."""

    text: str
    offsets: list[int]
    is_decoded: bool = False  # from tokens, and so without a character that the last one cuts


@dataclass(frozen=True)
class PreparedRequest:
    """One choice of a response."""

    request: Request
    tokenizer: Tokenizer
    output_format: OutputFormat
    stops: list[StopString]
    goes_on: bool  # its text continues the prompt's, where a new chat message starts afresh
    echo: Echo | None = None


def make_jobs(
    response_id: str,
    body: CompletionBody | ChatBody,
    prompts: Sequence[str | list[int]],
    entries: list[ResolvedModel],
    capacity: Capacity,
    config: ServiceConfig,
    tenant: str,
) -> list[PreparedRequest]:
    """In the order of the response's choices: `n` for each prompt, which has its own entry."""
    stops = list(map(StopString, body.stop))
    makers = {entry: _JobMaker(body, entry, capacity, config, stops) for entry in set(entries)}
    firsts = [makers[entry].job(prompt) for entry, prompt in zip(entries, prompts, strict=True)]
    seed = secrets.randbits(63) if body.seed is None else body.seed
    # Without the tenant, `cached_tokens` would tell one caller what another has asked.
    salt, jobs = f"{tenant}:{body.cache_salt}", list[PreparedRequest]()
    for first in firsts:
        for copy in range(body.n):
            # With a seed each prompt acts as if alone; without, equal prompts still differ.
            stream = len(jobs) if body.seed is None else copy
            request = replace(
                first.request,
                id=f"{response_id}-{len(jobs)}",
                sampling=replace(first.request.sampling, seed=seed + (stream << 65)),
                cache_salt=salt,
            )
            jobs.append(replace(first, request=request))
    return jobs


def check_tokens(tokens: list[int], entry: ResolvedModel, param: str) -> None:
    if (highest := max(tokens, default=0)) >= entry.vocabulary_size:
        is_known = highest < entry.tokenizer.size
        spelt = f", {entry.tokenizer.piece(highest)!r:.80}," if is_known else ""
        message = f"token {highest}{spelt} is outside the vocabulary of {entry.vocabulary_size}"
        raise ApiError(f"{param}: {message}" + "; the weights have no row for it" * is_known, param)


class _JobMaker:
    def __init__(
        self,
        body: CompletionBody | ChatBody,
        entry: ResolvedModel,
        capacity: Capacity,
        config: ServiceConfig,
        stops: list[StopString],
    ) -> None:
        self._body, self._entry, self._tokenizer = body, entry, entry.tokenizer
        self._room = capacity.room(entry.adapter)  # for the prompt and the output together
        takes_presets = config.generation_defaults and body.takes_model_defaults
        self._presets = entry.tokenizer.generation if takes_presets else GenerationConfig()
        self._sampling, self._parsers = _sampling(body, entry, self._presets), config.parsers
        self._stops = stops + list(map(StopString, () if body.ignore_eos else self._presets.stops))
        self._lark: str | None = None  # the same for all of a request's prompts

    def job(self, prompt: str | list[int]) -> PreparedRequest:
        """A chat's prompt is its rendered text."""
        body, tokenizer, echo = self._body, self._tokenizer, None
        if isinstance(body, ChatBody):
            tokens = self._tokens(prompt, False, "messages")
            output_format = chat.output_format(body, str(prompt), tokenizer, self._parsers)
            goes_on = body.continue_final_message or not body.add_generation_prompt
        else:
            tokens = self._tokens(prompt, body.add_special_tokens, "prompt")
            output_format, goes_on = OutputFormat(), True
            echo = self._echo(prompt, body.add_special_tokens) if body.echo else None
        self._lark = self._lark or grammar_for(body, output_format, tokenizer)
        grammar = Grammar(self._lark, self._entry.tokens) if self._lark else None
        most = self._max_tokens(len(tokens))
        sampling = replace(
            self._sampling, max_tokens=most, min_tokens=self._min_tokens(len(tokens))
        )
        request = Request(
            "", tokens, self._entry.adapter, sampling, body.priority, constraint=grammar
        )
        return PreparedRequest(request, tokenizer, output_format, self._stops, goes_on, echo)

    def _tokens(self, prompt: str | list[int], add_special_tokens: bool, param: str) -> list[int]:
        if isinstance(prompt, str):
            if len(prompt) > self._room * self._tokenizer.longest_token:  # not worth tokenizing
                raise ApiError(f"the prompt is longer than the limit of {self._room} tokens", param)
            prompt = self._tokenizer.encode(prompt, add_special_tokens)
        if not prompt:
            raise ApiError("the prompt is empty", param)
        if len(prompt) >= self._room:
            message = f"the prompt has {len(prompt)} tokens, and the limit with the output is "
            raise ApiError(message + str(self._room), param)
        check_tokens(prompt, self._entry, param)
        return prompt

    def _echo(self, prompt: str | list[int], add_special_tokens: bool) -> Echo:
        if isinstance(prompt, str):  # as it came, with none of the tokens that were put before it
            return Echo(prompt, self._tokenizer.offsets(prompt, add_special_tokens))
        detokenizer, pieces, offsets = Detokenizer(self._tokenizer, [], False), [], []
        for token in prompt:
            pieces.append(detokenizer.push(token))
            offsets.append(detokenizer.offset)
        return Echo("".join(pieces), offsets, is_decoded=True)

    def _max_tokens(self, prompt_length: int) -> int:
        body, left = self._body, self._room - prompt_length
        wanted = left if body.max_tokens is None else body.max_tokens
        if "max_tokens" not in body.model_fields_set:
            preset = self._presets.most_tokens(prompt_length) or left
            wanted = min(wanted, left, max(preset, body.min_tokens))
        if wanted > left:
            message = (
                f"{prompt_length} prompt tokens and {wanted} more pass the limit of {self._room}"
            )
            raise ApiError(message, "max_tokens")
        if body.min_tokens > wanted:
            raise ApiError(f"min_tokens is above the {wanted} tokens allowed", "min_tokens")
        return max(wanted, 1)  # to score a prompt alone, one token is made and dropped

    def _min_tokens(self, prompt_length: int) -> int:
        body = self._body
        if "min_tokens" in body.model_fields_set or body.is_constrained:  # which decides the end
            return body.min_tokens
        return self._presets.least_tokens(prompt_length)


def _sampling(
    body: CompletionBody | ChatBody, entry: ResolvedModel, presets: GenerationConfig
) -> SamplingParams:
    def sampled(tokens: Iterable[int]) -> frozenset[int]:
        return frozenset(token for token in tokens if token < entry.vocabulary_size)

    check_tokens(list(body.logit_bias), entry, "logit_bias")
    check_tokens(body.stop_token_ids, entry, "stop_token_ids")
    given = body.model_dump(include=set(Defaults.model_fields), exclude_none=True)
    chosen: dict[str, Any] = {"temperature": 1.0} | presets.sampling | given
    chosen["top_k"] = max(chosen.get("top_k", 0), 0)
    own_stops, prompt_logprobs = entry.tokenizer.stop_tokens, body.prompt_logprobs
    if isinstance(body, ChatBody):
        logprobs = body.top_logprobs if body.logprobs else None
    elif (logprobs := body.logprobs) is not None and body.echo:
        prompt_logprobs = max(logprobs, prompt_logprobs or 0)
    return SamplingParams(
        stop_tokens=sampled([*body.stop_token_ids, *(() if body.ignore_eos else own_stops)]),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=body.logit_bias,
        suppressed=sampled(presets.suppressed(own_stops)),
        suppressed_first=sampled(presets.begin_suppress_tokens),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        **chosen,
    )
