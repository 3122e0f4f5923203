"""From a `GenerationRequest` to one engine request for each choice."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from cluster.adapters.registry import ResolvedModel
from cluster.config import ServiceConfig
from cluster.errors import ContextLengthError, InvalidRequestError
from cluster.generation.constraints import grammar_for
from cluster.generation.events import Echo
from cluster.generation.output_format import AnswerFormat, answer_format
from cluster.generation.prompt import Rendered, check_tokens, engine_request, tokenized
from cluster.generation.request import GenerationRequest, Prompt
from cluster.generation.token_filters import with_filters
from cluster.text.chat import Conversation
from cluster.text.detokenizer import Detokenizer, StopString
from cluster.text.generation_config import GenerationConfig, SamplingDefaults
from cluster.text.grammar import Grammar
from cluster.text.output_parser import OutputFormat
from cluster.text.tokenizer import Tokenizer
from cluster.types import Json
from worker.messages import Capacity, Request, SamplingParams


@dataclass(frozen=True)
class PreparedRequest:
    """One choice: what the engine is asked, and what turns its tokens into events."""

    engine_request: Request
    tokenizer: Tokenizer
    output_format: AnswerFormat
    stops: list[StopString]
    continues_prompt: bool  # its text joins the prompt's, whereas a new chat message starts afresh
    echo: Echo | None


def prepare(
    request: GenerationRequest,
    rendered: list[Rendered],
    models: list[ResolvedModel],
    capacity: Capacity,
    config: ServiceConfig,
) -> list[PreparedRequest]:
    """The choices in order. `rendered` and `models` have an item for each of the request's prompts.

    It blocks, to tokenize and to try a grammar. Raises `InvalidRequestError`.
    """
    for param in "logprobs", "prompt_logprobs":
        if (getattr(request, param) or 0) > config.max_logprobs:
            message = f"{param}: the most alternatives are {config.max_logprobs}, by --max-logprobs"
            raise InvalidRequestError(message, param)
    stops = list(map(StopString, request.stop))
    preparers = {own: _Preparer(request, own, capacity, config, stops) for own in set(models)}
    prepared: list[PreparedRequest] = []
    for prompt, text, model in zip(request.prompts, rendered, models, strict=True):
        prepared += preparers[model].choices(prompt, text, first_index=len(prepared))
    return prepared


class _Preparer:
    """Holds what the prompts of one request on one model or adapter have in common."""

    def __init__(
        self,
        request: GenerationRequest,
        model: ResolvedModel,
        capacity: Capacity,
        config: ServiceConfig,
        stops: list[StopString],
    ) -> None:
        self._request, self._model, self._tokenizer = request, model, model.tokenizer
        self._room = capacity.room(model.adapter)  # tokens of prompt and output together
        uses_defaults = config.defaults.from_generation_config and request.use_model_defaults
        self._defaults = model.tokenizer.generation if uses_defaults else GenerationConfig()
        if overrides := config.defaults.generation_overrides:
            samples = {"do_sample": True} if "temperature" in overrides else {}
            self._defaults = self._defaults.updated(samples | overrides)
        self._sampling, self._parsers = _sampling(request, model, self._defaults), config.parsers
        if config.defaults.logprobs_mode == "processed_logprobs":
            self._sampling = replace(self._sampling, processed_logprobs=True)
        model_stops = [] if request.ignore_eos else self._defaults.stops
        self._stops = stops + list(map(StopString, model_stops))
        self._lark: str | None = None

    def choices(
        self, prompt: Prompt, rendered: Rendered, first_index: int
    ) -> Iterator[PreparedRequest]:
        request, continues, echo = self._request, True, None
        tokens, images = tokenized(rendered, request, self._model, self._room)
        output_format: AnswerFormat = OutputFormat()
        if isinstance(prompt, Conversation):
            template = prompt.template(self._tokenizer)
            output_format = answer_format(
                request, prompt, str(rendered.prompt), template, self._parsers
            )
            continues = prompt.continue_final_message or not prompt.add_generation_prompt
        else:
            is_cut = request.truncate_prompt_tokens is not None
            echo = self._echo(tokens if is_cut else prompt) if request.echo else None
        self._lark = self._lark or grammar_for(request, output_format, self._tokenizer)
        most, least = self._max_tokens(len(tokens)), self._min_tokens(len(tokens))
        stop_tokens = self._stop_tokens(output_format)
        sampling = replace(
            self._sampling, max_tokens=most, min_tokens=least, stop_tokens=stop_tokens
        )
        sampling = with_filters(sampling, request, self._model)
        for copy in range(request.n):
            # The bits above a request's own 64 tell its copies apart.
            seed = secrets.randbits(63) if request.seed is None else request.seed + (copy << 65)
            for_engine = engine_request(
                request,
                first_index + copy,
                tokens,
                self._model,
                replace(sampling, seed=seed),
                constraint=Grammar(self._lark, self._model.tokens) if self._lark else None,
                images=images,
            )
            yield PreparedRequest(
                for_engine, self._tokenizer, output_format, self._stops, continues, echo
            )

    def _stop_tokens(self, output_format: AnswerFormat) -> frozenset[int]:
        def tokens(markers: Iterable[str]) -> set[int]:
            return {token for token in map(self._tokenizer.token_for, markers) if token is not None}

        eos = self._tokenizer.stop_tokens - tokens(output_format.non_stops)
        eos = frozenset() if self._request.ignore_eos else eos | tokens(output_format.stops)
        wanted = eos.union(self._request.stop_token_ids)
        return frozenset(token for token in wanted if token < self._model.vocabulary_size)

    def _echo(self, prompt: str | list[int]) -> Echo:
        if isinstance(prompt, str):  # as it came, with none of the tokens that were put before it
            return Echo(prompt, self._tokenizer.offsets(prompt, self._request.add_special_tokens))
        detokenizer, pieces, offsets = Detokenizer(self._tokenizer, [], False), [], []
        for token in prompt:
            pieces.append(detokenizer.push(token))
            offsets.append(detokenizer.offset)
        return Echo("".join(pieces), offsets, is_decoded=True)

    def _max_tokens(self, prompt_length: int) -> int:
        request, left = self._request, self._room - prompt_length
        wanted, least = request.max_tokens, request.min_tokens or 0
        if wanted is None:
            by_model = max(self._defaults.max_tokens(prompt_length) or left, least)
            wanted = min(request.default_max_tokens or left, by_model, left)
        if wanted > left:
            cause = f"The request has {prompt_length} prompt tokens, and asks for {wanted} more."
            raise ContextLengthError(self._room, cause, "max_tokens")
        if least > wanted:
            message = f"min_tokens is above the {wanted} tokens allowed"
            raise InvalidRequestError(message, "min_tokens")
        return max(wanted, 1)  # to score a prompt alone, one token is sampled and then dropped

    def _min_tokens(self, prompt_length: int) -> int:
        request = self._request
        if request.min_tokens is None and not request.is_constrained:  # a grammar decides the end
            return self._defaults.min_tokens(prompt_length)
        return request.min_tokens or 0


def _sampling(
    request: GenerationRequest, model: ResolvedModel, defaults: GenerationConfig
) -> SamplingParams:
    def in_vocabulary(tokens: Iterable[int]) -> frozenset[int]:
        return frozenset(token for token in tokens if token < model.vocabulary_size)

    check_tokens(request.logit_bias, model, "logit_bias")
    check_tokens(request.stop_token_ids, model, "stop_token_ids")
    given = {name: getattr(request, name) for name in SamplingDefaults.model_fields}
    chosen: Json = {"temperature": 1.0} | defaults.sampling
    chosen |= {name: value for name, value in given.items() if value is not None}
    chosen["top_k"] = max(chosen.get("top_k", 0), 0)  # -1 also means no limit
    return SamplingParams(
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=request.logit_bias,
        suppressed=in_vocabulary(defaults.suppressed(model.tokenizer.stop_tokens)),
        suppressed_first=in_vocabulary(defaults.begin_suppress_tokens),
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        **chosen,
    )
