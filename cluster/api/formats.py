"""OpenAI's response objects, with vLLM's additions."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from cluster.api.choices import Choice, Delta
from cluster.api.schema import ChatBody, CompletionBody
from cluster.api.text import Detokenizer
from cluster.tokenizer import Tokenizer
from worker.messages import Logprobs

Json = dict[str, Any]


class Format(ABC):
    def __init__(
        self, body: CompletionBody | ChatBody, tokenizer: Tokenizer, prefix: str, kind: str
    ) -> None:
        self.body, self.tokenizer = body, tokenizer
        self.id = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {
            "id": self.id,
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }

    def response(self, deltas: list[Delta]) -> Json:
        """A whole response, or one chunk of a stream."""
        return self._head | {"choices": [self._choice(delta) for delta in deltas]}

    def usage(self, choices: list[Choice]) -> Json:
        one_per_prompt = choices[:: self.body.n]
        prompt = sum(len(choice.job.request.prompt) for choice in one_per_prompt)
        completion = sum(choice.generated for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached for c in one_per_prompt)},
        }

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """The fields in which a chat choice differs from a completion's."""

    def _choice(self, delta: Delta) -> Json:
        choice = {"index": delta.index, "finish_reason": delta.finish} | self._content(delta)
        return choice | ({"token_ids": delta.tokens} if self.body.return_token_ids else {})

    def _about_prompt(self, delta: Delta) -> Json:
        fields: Json = {}
        prompt, count = delta.job.request.prompt, self.body.prompt_logprobs
        if delta.first and self.body.return_token_ids:
            fields["prompt_token_ids"] = prompt
        if delta.prompt_logprobs is not None and count is not None:
            scored = zip(prompt[1:], delta.prompt_logprobs, strict=True)
            fields["prompt_logprobs"] = [None, *(self._ranked(*entry, count) for entry in scored)]
        return fields

    def _ranked(self, token: int, scores: Logprobs, count: int) -> Json:
        ranked = [(other, value, rank) for rank, (other, value) in enumerate(scores.top[:count], 1)]
        return {
            str(other): {"logprob": value, "rank": rank, "decoded_token": self._spell(other)}
            for other, value, rank in [(token, scores.logprob, scores.rank), *ranked]
        }

    def _spell(self, token: int) -> str:
        as_id = self.body.return_tokens_as_token_ids
        return f"token_id:{token}" if as_id else self.tokenizer.piece(token)


class CompletionFormat(Format):
    body: CompletionBody

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer) -> None:
        super().__init__(body, tokenizer, "cmpl", "text_completion")
        self._echoed: dict[int, int] = {}  # characters, by choice

    def _content(self, delta: Delta) -> Json:
        echo, tokens, offsets, scores = "", list[int](), list[int](), list[Logprobs | None]()
        if self.body.echo and delta.first:
            echo, offsets = self._echo(delta)
            tokens, scores = delta.job.request.prompt, [None, *(delta.prompt_logprobs or [])]
            self._echoed[delta.index] = len(echo)
        logprobs = None
        if self.body.logprobs is not None:
            tokens, scores = tokens + delta.tokens, [*scores, *delta.logprobs]
            shift = self._echoed.get(delta.index, 0)
            logprobs = {
                "tokens": [self._spell(token) for token in tokens],
                "token_logprobs": [score and score.logprob for score in scores],
                "top_logprobs": [
                    s and self._top(t, s) for t, s in zip(tokens, scores, strict=True)
                ],
                "text_offset": offsets + [shift + offset for offset in delta.offsets],
            }
        return {"text": echo + delta.text, "logprobs": logprobs} | self._about_prompt(delta)

    def _echo(self, delta: Delta) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens begins."""
        given, prompt = delta.job.prompt_text, delta.job.request.prompt
        # A text prompt is echoed as it came, without the special tokens that were put before it.
        skip = given is not None and not given.startswith(self.tokenizer.piece(prompt[0]))
        detokenizer, pieces, offsets = Detokenizer(self.tokenizer, [], skip), [], []
        for token in prompt:
            offsets.append(detokenizer.length)
            pieces.append(detokenizer.push(token))
        return "".join(pieces) + detokenizer.flush() if given is None else given, offsets

    def _top(self, token: int, scores: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for other, value in [*scores.top[: self.body.logprobs], (token, scores.logprob)]:
            top.setdefault(self._spell(other), value)  # of two that are spelled alike, the likelier
        return top


class ChatFormat(Format):
    body: ChatBody

    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        super().__init__(body, tokenizer, "chatcmpl", "chat.completion" + ".chunk" * body.stream)

    def response(self, deltas: list[Delta]) -> Json:
        return super().response(deltas) | (self._about_prompt(deltas[0]) if deltas else {})

    def _content(self, delta: Delta) -> Json:
        message = ({"role": "assistant"} if delta.first else {}) | {"content": delta.text}
        logprobs = None
        if self.body.logprobs:
            content = [
                self._entry(token, scores.logprob)
                | {"top_logprobs": [self._entry(*other) for other in scores.top]}
                for token, scores in zip(delta.tokens, delta.logprobs, strict=True)
            ]
            logprobs = {"content": content}
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        raw = list(self.tokenizer.piece_bytes(token))
        return {"token": self._spell(token), "logprob": logprob, "bytes": raw}
