"""OpenAI's response objects, with vLLM's additions."""

import time
from abc import abstractmethod
from collections.abc import Collection

from cluster.api.encoder import Encoder
from cluster.api.openai.schema import ChatBody, CompletionBody
from cluster.config import ServiceConfig
from cluster.generation.events import ChoiceOutput, Events
from cluster.text.chat_template import plain_message
from cluster.text.tokenizer import Tokenizer
from cluster.types import Json
from worker.messages import Logprobs


def encoder_for(body: CompletionBody | ChatBody, config: ServiceConfig) -> Encoder:
    """Decodes the body too: the encoder's `request` is the one to run."""
    return (
        ChatEncoder(body, config) if isinstance(body, ChatBody) else CompletionEncoder(body, config)
    )


class OpenAiEncoder(Encoder):
    def __init__(self, body: CompletionBody | ChatBody, kind: str, config: ServiceConfig) -> None:
        super().__init__(body.decode())
        as_ids = body.return_tokens_as_token_ids
        self._as_ids = config.defaults.tokens_as_ids if as_ids is None else as_ids
        self._body, created = body, int(time.time())
        self._head = Json(id=self.request.id, object=kind, created=created, model=body.model)

    def whole(self, events: Events) -> Json:
        return self._response(self._collect(events)) | self._usage_of_all()

    def chunks(self, events: Events) -> list[Json]:
        with_usage = self._body.stream_options.continuous_usage_stats
        return [
            self._response({index: output}) | (self._usage([index], [index]) if with_usage else {})
            for index, output in self._collect(events).items()
        ]

    def last_chunks(self) -> list[Json]:
        with_usage = self._body.stream_options.include_usage
        return [self._response({}) | self._usage_of_all()] if with_usage else []

    @abstractmethod
    def _content(self, output: ChoiceOutput, tokenizer: Tokenizer) -> Json:
        """The fields in which a chat's choice differs from a completion's."""

    def _response(self, outputs: dict[int, ChoiceOutput]) -> Json:
        return self._head | {"choices": [self._choice(*item) for item in outputs.items()]}

    def _choice(self, index: int, output: ChoiceOutput) -> Json:
        choice: Json = {
            "index": index,
            "finish_reason": output.finished and output.finished.reason,
            "stop_reason": output.finished and output.finished.matched,
        }
        choice |= self._content(output, self._starts[index].tokenizer)
        return choice | ({"token_ids": output.tokens} if self._body.return_token_ids else {})

    def _usage_of_all(self) -> Json:
        """A prompt counts once, however many choices it has."""
        return self._usage(range(0, len(self._starts), self.request.n), self._starts)

    def _usage(self, prompts_of: Collection[int], outputs_of: Collection[int]) -> Json:
        prompt = sum(len(self._starts[index].prompt) for index in prompts_of)
        cached = sum(self._starts[index].cached_tokens for index in prompts_of)
        completion = sum(self._generated[index] for index in outputs_of)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return {"usage": usage}

    def _about_prompt(self, output: ChoiceOutput) -> Json:
        """vLLM's `prompt_token_ids` and `prompt_logprobs`, which go with a choice's first token."""
        started, fields = output.started, Json()
        if started and self._body.return_token_ids:
            fields["prompt_token_ids"] = started.prompt
        if started and self._body.prompt_logprobs is not None:
            scored = zip(started.prompt[1:], started.prompt_logprobs or [], strict=True)
            ranked = (self._ranked(started.tokenizer, *pair) for pair in scored)
            fields["prompt_logprobs"] = [None, *ranked]
        return fields

    def _ranked(self, tokenizer: Tokenizer, token: int, scores: Logprobs) -> Json:
        top = scores.top[: self._body.prompt_logprobs]
        ranked = [(other, value, rank) for rank, (other, value) in enumerate(top, 1)]
        return {
            str(own): {"logprob": value, "rank": rank, "decoded_token": self._spell(tokenizer, own)}
            for own, value, rank in [(token, scores.logprob, scores.rank), *ranked]
        }

    def _spell(self, tokenizer: Tokenizer, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else tokenizer.piece(token)


class CompletionEncoder(OpenAiEncoder):
    def __init__(self, body: CompletionBody, config: ServiceConfig) -> None:
        super().__init__(body, "text_completion", config)

    def _choice(self, index: int, output: ChoiceOutput) -> Json:
        """With `echo`, the prompt goes before the output, and shifts its offsets."""
        if echo := self._starts[index].echo:
            output.offsets = [len(echo.text) + offset for offset in output.offsets]
        return super()._choice(index, output)

    def _content(self, output: ChoiceOutput, tokenizer: Tokenizer) -> Json:
        text, tokens, offsets, started = output.text, output.tokens, output.offsets, output.started
        scores: list[Logprobs | None] = [*output.logprobs]
        if started and (echo := started.echo):
            text = echo.text + text
            tokens = started.prompt + tokens
            offsets = echo.offsets + offsets
            scores = [None, *(started.prompt_logprobs or []), *scores]
        logprobs = None
        if self.request.logprobs is not None:
            pairs = zip(tokens, scores, strict=True)
            logprobs = {
                "tokens": [self._key(tokenizer, token) for token in tokens],
                "token_logprobs": [score and score.logprob for score in scores],
                "top_logprobs": [s and self._top(tokenizer, token, s) for token, s in pairs],
                "text_offset": offsets,
            }
        return {"text": text, "logprobs": logprobs} | self._about_prompt(output)

    def _top(self, tokenizer: Tokenizer, token: int, scores: Logprobs) -> dict[str, float]:
        """Of two tokens that are spelled alike, the sampled or the likelier one gets that key."""
        owners, top = {self._key(tokenizer, token): token}, {}
        for other, value in [*scores.top[: self.request.logprobs], (token, scores.logprob)]:
            key = self._key(tokenizer, other)
            top[key if owners.setdefault(key, other) == other else f"token_id:{other}"] = value
        return top

    def _key(self, tokenizer: Tokenizer, token: int) -> str:
        """A token that is part of a character is spelled by its bytes, as OpenAI spells it."""
        data = tokenizer.piece_bytes(token)
        if self._as_ids or not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatEncoder(OpenAiEncoder):
    def __init__(self, body: ChatBody, config: ServiceConfig) -> None:
        super().__init__(body, "chat.completion" + ".chunk" * body.stream, config)
        is_echoed = body.echo and body.messages[-1].role == "assistant"
        self._echo = plain_message(body.messages[-1].decode())["content"] if is_echoed else ""
        self._include_reasoning = body.include_reasoning

    def _response(self, outputs: dict[int, ChoiceOutput]) -> Json:
        """A chat has one prompt, so what is said of it goes beside the choices."""
        first = next(iter(outputs.values()), ChoiceOutput())
        return super()._response(outputs) | self._about_prompt(first)

    def _content(self, output: ChoiceOutput, tokenizer: Tokenizer) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = list(tokenizer.piece_bytes(token))
            return {"token": self._spell(tokenizer, token), "logprob": logprob, "bytes": data}

        logprobs = None
        if self.request.logprobs is not None:
            content = [
                entry(token, scores.logprob) | {"top_logprobs": [entry(*own) for own in scores.top]}
                for token, scores in zip(output.tokens, output.logprobs, strict=True)
            ]
            logprobs = {"content": content}
        key = "delta" if self.request.stream else "message"
        return {key: self._message(output), "logprobs": logprobs}

    def _message(self, output: ChoiceOutput) -> Json:
        message: Json = {"role": "assistant"} if output.started else {}
        text = (self._echo if output.started else "") + output.text
        message["content"] = text or (None if output.call_arguments else "")
        if output.reasoning and self._include_reasoning:  # under vLLM's name and SGLang's
            message["reasoning"] = message["reasoning_content"] = output.reasoning
        if output.call_arguments:
            message["tool_calls"] = [self._call(output, index) for index in output.call_arguments]
        return message

    def _call(self, output: ChoiceOutput, index: int) -> Json:
        """In a stream, only a call's first chunk has its id and its name."""
        call: Json = {"index": index} if self.request.stream else {}
        function = {"arguments": output.call_arguments[index]}
        if start := output.call_starts.get(index):
            call |= {"id": start.id, "type": "function"}
            function = {"name": start.name} | function
        return call | {"function": function}
