"""From a request body to the sequences that an engine is asked for."""

import inspect
import secrets
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from cluster.api.errors import ApiError
from cluster.api.schema import ChatBody, CompletionBody, GenerationBody
from cluster.tokenizer import Defaults, Tokenizer
from worker.messages import Adapter, Request, Sampling

# Arguments of the renderer itself, which a request must not pass off as template variables.
RENDERER_ARGUMENTS = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    "conversations",
    "messages",
}


@dataclass(frozen=True)
class Job:
    """One choice of a response."""

    request: Request
    prompt_text: str | None  # unless it came as tokens


@dataclass(frozen=True)
class JobMaker:
    tokenizer: Tokenizer
    vocabulary_size: int
    adapter: Adapter | None
    room: int  # for the prompt and the output together

    def jobs(self, response_id: str, body: CompletionBody | ChatBody) -> list[Job]:
        """In the order of the response's choices: `n` for each prompt."""
        sampling = self._sampling(body)
        seed = secrets.randbits(63) if body.seed is None else body.seed
        jobs: list[Job] = []
        for text, tokens in self._prompts(body):
            max_tokens = self._max_tokens(body, len(tokens))
            for copy in range(body.n):
                # With a seed each prompt acts as if alone; without, equal prompts still differ.
                stream = len(jobs) if body.seed is None else copy
                own = replace(sampling, max_tokens=max_tokens, seed=seed + (stream << 65))
                name = f"{response_id}-{len(jobs)}"
                request = Request(name, tokens, self.adapter, own, body.priority, body.cache_salt)
                jobs.append(Job(request, text))
        return jobs

    def _prompts(self, body: CompletionBody | ChatBody) -> list[tuple[str | None, list[int]]]:
        if isinstance(body, ChatBody):
            text = self._render(body)
            return [(text, self._encode(text, False, "messages"))]
        return [
            (prompt, self._encode(prompt, body.add_special_tokens, "prompt"))
            if isinstance(prompt, str)
            else (None, self._checked(prompt, "prompt"))
            for prompt in body.prompt
        ]

    def _render(self, body: ChatBody) -> str:
        if taken := RENDERER_ARGUMENTS & body.chat_template_kwargs.keys():
            raise ApiError(f"chat_template_kwargs may not set {min(taken)}", "chat_template_kwargs")
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        for message in messages:
            if message["role"] == "developer":  # OpenAI's newer name, which templates do not know
                message["role"] = "system"
        try:
            return self.tokenizer.render_chat(
                messages,
                add_generation_prompt=body.add_generation_prompt
                and not body.continue_final_message,
                continue_final_message=body.continue_final_message,
                **body.chat_template_kwargs,
            )
        except ValueError as error:
            raise ApiError(str(error), "messages") from error

    def _encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        if len(text) > self.room * self.tokenizer.longest_token:  # too long to be worth tokenizing
            raise ApiError(f"the prompt is longer than the limit of {self.room} tokens", param)
        return self._checked(self.tokenizer.encode(text, add_special_tokens), param)

    def _checked(self, prompt: list[int], param: str) -> list[int]:
        if not prompt:
            raise ApiError("the prompt is empty", param)
        if len(prompt) >= self.room:
            message = (
                f"the prompt has {len(prompt)} tokens, and the limit with the output is {self.room}"
            )
            raise ApiError(message, param)
        self._check_tokens(prompt, param)
        return prompt

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        if (highest := max(tokens, default=0)) >= self.vocabulary_size:
            message = (
                f"{param}: token {highest} is outside the vocabulary of {self.vocabulary_size}"
            )
            raise ApiError(message, param)

    def _max_tokens(self, body: GenerationBody, prompt_length: int) -> int:
        left = self.room - prompt_length
        wanted = left if body.max_tokens is None else body.max_tokens
        if not {"max_tokens", "max_completion_tokens"} & body.model_fields_set:
            wanted = min(wanted, left)
        if wanted > left:
            message = (
                f"{prompt_length} prompt tokens and {wanted} more pass the limit of {self.room}"
            )
            raise ApiError(message, "max_tokens")
        if body.min_tokens > wanted:
            raise ApiError(f"min_tokens is above the {wanted} tokens allowed", "min_tokens")
        return max(wanted, 1)  # to score a prompt alone, one token is made and dropped

    def _sampling(self, body: CompletionBody | ChatBody) -> Sampling:
        self._check_tokens(list(body.logit_bias), "logit_bias")
        self._check_tokens(body.stop_token_ids, "stop_token_ids")
        given = body.model_dump(include=set(Defaults.model_fields), exclude_none=True)
        chosen: dict[str, Any] = {"temperature": 1.0} | self.tokenizer.defaults | given
        chosen["top_k"] = max(chosen.get("top_k", 0), 0)
        stops = {*body.stop_token_ids, *(() if body.ignore_eos else self.tokenizer.stop_tokens)}
        prompt_logprobs = body.prompt_logprobs
        if isinstance(body, ChatBody):
            logprobs = body.top_logprobs if body.logprobs else None
        elif (logprobs := body.logprobs) is not None and body.echo:
            prompt_logprobs = max(logprobs, prompt_logprobs or 0)
        return Sampling(
            min_tokens=body.min_tokens,
            stop_tokens=frozenset(token for token in stops if token < self.vocabulary_size),
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=body.logit_bias,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            **chosen,
        )
