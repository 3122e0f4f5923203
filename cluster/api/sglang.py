"""SGLang's native `/generate`: its body as a completion's, and its answers."""

from collections import defaultdict
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from cluster.api.openai.encode import Format
from cluster.api.openai.schema import Alternatives, Body, CompletionBody, List, Token, validated
from cluster.generation.stream import Choice, ChoiceDelta
from cluster.types import Json
from worker.messages import Logprobs

RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
}
KEPT = {
    "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty",
    "repetition_penalty", "logit_bias", "n", "stop", "stop_token_ids", "ignore_eos",
    "skip_special_tokens", "no_stop_trim", "json_schema", "regex", "ebnf",
}  # fmt: skip
DEFAULT_TOKENS = 128


class _Completion(CompletionBody):
    takes_model_defaults: ClassVar[bool] = False  # as on SGLang's own /generate


class GenerateBody(Body):
    text: str | List[str] | None = None
    input_ids: List[Token] | List[List[Token]] | None = None
    sampling_params: dict[str, Any] = Field(default={})
    lora_path: str | List[str | None] | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Field(ge=-1)] = -1
    top_logprobs_num: Alternatives = 0
    return_text_in_logprobs: bool = False
    priority: int = 0
    rid: str | List[str] | None = None  # it does not bear on the answer

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if (self.text is None) == (self.input_ids is None):
            raise ValueError("give either text or input_ids")
        if unknown := self.sampling_params.keys() - KEPT - RENAMED.keys():
            raise ValueError(f"sampling_params.{min(unknown):.200}: this field is not supported")
        return self

    @property
    def prompt(self) -> str | list[Any]:
        return self.input_ids or [] if self.text is None else self.text

    def as_completion(self, model: str) -> CompletionBody:
        fields = {RENAMED.get(name, name): value for name, value in self.sampling_params.items()}
        fields |= self.model_dump(include={"lora_path", "stream"})
        fields["priority"] = -self.priority  # in SGLang, higher goes first
        if self.return_logprob:
            fields["logprobs"] = self.top_logprobs_num
            if self.logprob_start_len >= 0:
                fields["prompt_logprobs"] = self.top_logprobs_num
        body = validated(_Completion, fields | {"model": model, "prompt": self.prompt})
        if "max_tokens" not in body.model_fields_set:  # a default gives way to the room left
            body.max_tokens = None if "max_tokens" in fields else DEFAULT_TOKENS
            body.model_fields_set.discard("max_tokens")
        return body


class GenerateFormat(Format):
    """Each chunk of a stream holds all of its choice so far."""

    def __init__(self, body: CompletionBody, asked: GenerateBody) -> None:
        super().__init__(body, "gen")
        self._asked = asked
        is_batch = isinstance(asked.prompt, list) and not isinstance(asked.prompt[0], int)
        self._is_list = is_batch or body.n > 1
        self._texts: dict[int, str] = defaultdict(str)
        self._tokens: dict[int, list[int]] = defaultdict(list)
        self._scores: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))

    def whole(self, deltas: list[ChoiceDelta], choices: list[Choice]) -> Any:
        answers = [self.chunk(delta, choices) for delta in deltas]
        return answers if self._is_list else answers[0]

    def chunk(self, delta: ChoiceDelta, choices: list[Choice]) -> Json:
        index, choice, prompt = delta.index, choices[delta.index], delta.job.request.prompt
        self._texts[index] += delta.text
        self._tokens[index] += delta.tokens
        if self._asked.return_logprob:
            if delta.prompt_logprobs is not None:
                # As in SGLang, the first token that is reported has no score.
                start = self._asked.logprob_start_len
                scores = [None, *delta.prompt_logprobs[start:]]
                self._note(delta, "input", list(zip(prompt[start:], scores, strict=False)))
            self._note(delta, "output", list(zip(delta.tokens, delta.logprobs, strict=True)))
        ending: Json | None = None
        if delta.finish == "length":
            ending = {"type": "length", "length": choice.generated}
        elif delta.finish:
            matched = delta.tokens[-1] if delta.stop_reason is None else delta.stop_reason
            ending = {"type": "stop", "matched": matched}
        meta = {
            "id": delta.job.request.id,
            "finish_reason": ending,
            "prompt_tokens": len(prompt),
            "completion_tokens": choice.generated,
            "cached_tokens": choice.cached,
        }
        answer = {"text": self._texts[index], "output_ids": self._tokens[index], "index": index}
        return answer | {"meta_info": meta | self._scores[index]}

    def _note(
        self, delta: ChoiceDelta, side: str, scored: list[tuple[int, Logprobs | None]]
    ) -> None:
        def entry(token: int, logprob: float | None) -> list[Any]:
            spelt = self._asked.return_text_in_logprobs
            return [logprob, token, delta.job.tokenizer.piece(token) if spelt else None]

        lists = self._scores[delta.index]
        lists[f"{side}_token_logprobs"] += [entry(t, s.logprob if s else None) for t, s in scored]
        if self._asked.top_logprobs_num:
            lists[f"{side}_top_logprobs"] += [s and [entry(*o) for o in s.top] for _, s in scored]
