"""The dialect of SGLang's native `/generate`."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from cluster.api.encoder import Encoder
from cluster.api.fields import (
    Alternatives,
    Body,
    List,
    LoraPath,
    Priority,
    SamplingFields,
    Seed,
    Token,
    TokenCount,
)
from cluster.api.neutral_fields import DropsNeutralFields
from cluster.generation.events import ChoiceOutput, Events
from cluster.generation.request import GenerationRequest
from cluster.types import Json
from worker.messages import Logprobs

DEFAULT_TOKENS = 128


class SglangSampling(SamplingFields):
    max_new_tokens: TokenCount | None = None
    min_new_tokens: TokenCount | None = None
    sampling_seed: Seed | None = None
    _has_no_limit: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _note_null(cls, fields: Any, validate: Any) -> Any:
        """Unlike other nulls, `max_new_tokens: null` is not the default: it lifts the limit."""
        own = validate(fields)
        own._has_no_limit = isinstance(fields, dict) and fields.get("max_new_tokens", 0) is None
        return own

    @property
    def default_max_tokens(self) -> int | None:
        return None if self._has_no_limit else DEFAULT_TOKENS


class GenerateBody(Body, DropsNeutralFields):
    text: str | List[str] | None = None
    input_ids: List[Token] | List[List[Token]] | None = None
    sampling_params: SglangSampling = SglangSampling()
    lora_path: LoraPath = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Field(ge=-1)] = -1
    top_logprobs_num: Alternatives = 0
    return_text_in_logprobs: bool = False
    priority: Priority = 0

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (self.text is None) == (self.input_ids is None) or self._prompt == []:
            raise ValueError("give either text or input_ids, and not an empty list")
        return self

    @property
    def _prompt(self) -> Any:
        return self.input_ids if self.text is None else self.text

    @property
    def is_batch(self) -> bool:
        return isinstance(self._prompt, list) and not isinstance(self._prompt[0], int)

    def decode(self, base_model: str) -> GenerationRequest:
        sampling, prompts = self.sampling_params, self._prompt if self.is_batch else [self._prompt]
        logprobs = self.top_logprobs_num if self.return_logprob else None
        return GenerationRequest(
            id=f"gen-{uuid.uuid4().hex}",
            model=base_model,
            stream=self.stream,
            use_model_defaults=False,  # SGLang's /generate ignores generation_config.json
            max_tokens=sampling.max_new_tokens,
            default_max_tokens=sampling.default_max_tokens,
            min_tokens=sampling.min_new_tokens,
            seed=sampling.sampling_seed,
            logprobs=logprobs,
            prompt_logprobs=logprobs if self.logprob_start_len >= 0 else None,
            priority=-self.priority,  # in SGLang, higher goes first
            **sampling.request_fields(prompts, self.lora_path),
        )


class GenerateEncoder(Encoder):
    """As in SGLang, each chunk of a stream holds all of its choice so far."""

    def __init__(self, body: GenerateBody, base_model: str) -> None:
        super().__init__(body.decode(base_model))
        self._body = body
        self._texts: dict[int, str] = defaultdict(str)
        self._tokens: dict[int, list[int]] = defaultdict(list)
        self._scores: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))

    def whole(self, events: Events) -> Any:
        answers = self.chunks(events)
        return answers if self._body.is_batch or self.request.n > 1 else answers[0]

    def chunks(self, events: Events) -> list[Json]:
        return [self._answer(*item) for item in self._collect(events).items()]

    def _answer(self, index: int, output: ChoiceOutput) -> Json:
        started, tokens = self._starts[index], self._tokens[index]
        self._texts[index] += output.text
        tokens += output.tokens
        if output.started and started.prompt_logprobs is not None:
            # As in SGLang, the first token that is reported has no score.
            first = self._body.logprob_start_len
            scores = [None, *started.prompt_logprobs[first:]]
            self._add_scores(index, "input", started.prompt[first:], scores)
        if self._body.return_logprob:
            self._add_scores(index, "output", output.tokens, output.logprobs)
        ending: Json | None = None
        if output.finished and output.finished.reason == "length":
            ending = {"type": "length", "length": len(tokens)}
        elif output.finished:
            matched = output.finished.matched
            ending = {"type": "stop", "matched": tokens[-1] if matched is None else matched}
        meta = {
            "id": f"{self.request.id}-{index}",
            "finish_reason": ending,
            "prompt_tokens": len(started.prompt),
            "completion_tokens": len(tokens),
            "cached_tokens": started.cached_tokens,
        }
        answer = {"text": self._texts[index], "output_ids": tokens, "index": index}
        return answer | {"meta_info": meta | self._scores[index]}

    def _add_scores(
        self, index: int, side: str, tokens: list[int], scores: Sequence[Logprobs | None]
    ) -> None:
        def entry(token: int, logprob: float | None) -> list[Any]:
            return [logprob, token, piece(token) if self._body.return_text_in_logprobs else None]

        piece, lists = self._starts[index].tokenizer.piece, self._scores[index]
        scored = list(zip(tokens, scores, strict=False))  # `logprob_start_len` may pass the end
        lists[f"{side}_token_logprobs"] += [entry(t, s.logprob if s else None) for t, s in scored]
        if self._body.top_logprobs_num:
            lists[f"{side}_top_logprobs"] += [s and [entry(*o) for o in s.top] for _, s in scored]
