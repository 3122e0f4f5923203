"""OpenAI's response objects, with vLLM's additions."""

import random
import string
import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from cluster.api.openai.schema import ChatBody, CompletionBody
from cluster.generation.stream import Choice, ChoiceDelta
from cluster.text.output_parser import OutputParser
from cluster.types import Json
from worker.messages import Logprobs

ID_LETTERS = string.ascii_letters + string.digits


class Format(ABC):
    def __init__(self, body: CompletionBody | ChatBody, prefix: str) -> None:
        self.body, self.id = body, f"{prefix}-{uuid.uuid4().hex}"

    @abstractmethod
    def whole(self, deltas: list[ChoiceDelta], choices: list[Choice]) -> Any:
        """With no deltas, the last chunk of a stream that asked for usage."""

    @abstractmethod
    def chunk(self, delta: ChoiceDelta, choices: list[Choice]) -> Json: ...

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


class OpenAiFormat(Format):
    def __init__(self, body: CompletionBody | ChatBody, prefix: str, kind: str) -> None:
        super().__init__(body, prefix)
        self._head = {
            "id": self.id,
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self, deltas: list[ChoiceDelta], choices: list[Choice]) -> Json:
        return self._response(deltas) | {"usage": self.usage(choices)}

    def chunk(self, delta: ChoiceDelta, choices: list[Choice]) -> Json:
        if self.body.stream_options.continuous_usage_stats:
            return self.whole([delta], [choices[delta.index]])
        return self._response([delta])

    def _response(self, deltas: list[ChoiceDelta]) -> Json:
        return self._head | {"choices": [self._choice(delta) for delta in deltas]}

    @abstractmethod
    def _content(self, delta: ChoiceDelta) -> Json:
        """The fields in which a chat choice differs from a completion's."""

    def _choice(self, delta: ChoiceDelta) -> Json:
        choice: Json = {
            "index": delta.index,
            "finish_reason": delta.finish,
            "stop_reason": delta.stop_reason,
        }
        choice |= self._content(delta)
        return choice | ({"token_ids": delta.tokens} if self.body.return_token_ids else {})

    def _about_prompt(self, delta: ChoiceDelta) -> Json:
        fields: Json = {}
        prompt, count = delta.job.request.prompt, self.body.prompt_logprobs
        if delta.first and self.body.return_token_ids:
            fields["prompt_token_ids"] = prompt
        if delta.prompt_logprobs is not None and count is not None:
            scored = zip(prompt[1:], delta.prompt_logprobs, strict=True)
            fields["prompt_logprobs"] = [
                None,
                *(self._ranked(delta, *entry, count) for entry in scored),
            ]
        return fields

    def _ranked(self, delta: ChoiceDelta, token: int, scores: Logprobs, count: int) -> Json:
        ranked = [(other, value, rank) for rank, (other, value) in enumerate(scores.top[:count], 1)]
        return {
            str(other): {"logprob": value, "rank": rank, "decoded_token": self._spell(delta, other)}
            for other, value, rank in [(token, scores.logprob, scores.rank), *ranked]
        }

    def _spell(self, delta: ChoiceDelta, token: int) -> str:
        as_id = self.body.return_tokens_as_token_ids
        return f"token_id:{token}" if as_id else delta.job.tokenizer.piece(token)


class CompletionFormat(OpenAiFormat):
    body: CompletionBody

    def __init__(self, body: CompletionBody) -> None:
        super().__init__(body, "cmpl", "text_completion")

    def _content(self, delta: ChoiceDelta) -> Json:
        echo, tokens, offsets, scores = "", list[int](), list[int](), list[Logprobs | None]()
        if delta.job.echo and delta.first:
            echo, offsets, _ = delta.job.echo
            tokens, scores = delta.job.request.prompt, [None, *(delta.prompt_logprobs or [])]
        logprobs = None
        if self.body.logprobs is not None:
            tokens, scores = tokens + delta.tokens, [*scores, *delta.logprobs]
            shift = len(delta.job.echo.text) if delta.job.echo else 0
            logprobs = {
                "tokens": [self._key(delta, token) for token in tokens],
                "token_logprobs": [score and score.logprob for score in scores],
                "top_logprobs": [
                    s and self._top(delta, t, s) for t, s in zip(tokens, scores, strict=True)
                ],
                "text_offset": offsets + [shift + offset for offset in delta.offsets],
            }
        return {"text": echo + delta.text, "logprobs": logprobs} | self._about_prompt(delta)

    def _top(self, delta: ChoiceDelta, token: int, scores: Logprobs) -> dict[str, float]:
        """Where two tokens are spelled alike, the one in `tokens` or the likelier has the text."""
        owners, top = {self._key(delta, token): token}, {}
        for other, value in [*scores.top[: self.body.logprobs], (token, scores.logprob)]:
            key = self._key(delta, other)
            top[key if owners.setdefault(key, other) == other else f"token_id:{other}"] = value
        return top

    def _key(self, delta: ChoiceDelta, token: int) -> str:
        """A token that is part of a character is spelled by its bytes, as OpenAI spells it."""
        data = delta.job.tokenizer.piece_bytes(token)
        if self.body.return_tokens_as_token_ids or not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatFormat(OpenAiFormat):
    body: ChatBody

    def __init__(self, body: ChatBody) -> None:
        super().__init__(body, "chatcmpl", "chat.completion" + ".chunk" * body.stream)
        self._replies: dict[int, OutputParser] = {}

    def _response(self, deltas: list[ChoiceDelta]) -> Json:
        return super()._response(deltas) | (self._about_prompt(deltas[0]) if deltas else {})

    def _content(self, delta: ChoiceDelta) -> Json:
        message, logprobs = self._message(delta), None
        if self.body.logprobs:
            content = [
                self._entry(delta, token, scores.logprob)
                | {"top_logprobs": [self._entry(delta, *other) for other in scores.top]}
                for token, scores in zip(delta.tokens, delta.logprobs, strict=True)
            ]
            logprobs = {"content": content}
        fields = {"delta" if self.body.stream else "message": message, "logprobs": logprobs}
        has_called = "tool_calls" in message and delta.finish == "stop"
        return fields | ({"finish_reason": "tool_calls"} if has_called else {})

    def _message(self, delta: ChoiceDelta) -> Json:
        output_format = delta.job.output_format
        message: Json = {}
        if delta.first:
            message["role"], self._replies[delta.index] = "assistant", OutputParser(output_format)
        parts = self._replies[delta.index].push(delta.text, delta.finish)
        message["content"] = parts.content or (None if parts.calls else "")
        if parts.reasoning and self.body.include_reasoning:  # vLLM's name, and SGLang's
            message["reasoning"] = message["reasoning_content"] = parts.reasoning
        if parts.calls and output_format.calls:
            prefix = output_format.calls.form.id_prefix
            message["tool_calls"] = [
                {"id": prefix + "".join(random.choices(ID_LETTERS, k=24 if prefix else 9))}
                | {"type": "function", "function": call._asdict()}
                | ({"index": index} if self.body.stream else {})
                for index, call in enumerate(parts.calls)
            ]
        return message

    def _entry(self, delta: ChoiceDelta, token: int, logprob: float) -> Json:
        raw = list(delta.job.tokenizer.piece_bytes(token))
        return {"token": self._spell(delta, token), "logprob": logprob, "bytes": raw}
