"""The dialect of vLLM's `/inference/v1/generate`, which takes and gives token ids."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from cluster.api.fields import Body, CacheSalt, List, Priority, Token, validated
from cluster.api.neutral_fields import DropsNeutralFields
from cluster.api.openai.encode import OpenAiEncoder
from cluster.api.openai.schema import CompletionBody, StreamOptions
from cluster.config import ServiceConfig
from cluster.generation.events import ChoiceOutput
from cluster.text.tokenizer import Tokenizer
from cluster.types import Json


class TokenIdsBody(Body, DropsNeutralFields):
    model: str | None = None
    token_ids: Annotated[List[Token], Field(min_length=1)]
    sampling_params: dict[str, Any] = {}  # a completion's fields
    cache_salt: CacheSalt = ""
    priority: Priority = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class TokenIdsEncoder(OpenAiEncoder):
    def __init__(self, body: TokenIdsBody, config: ServiceConfig) -> None:
        fields = body.model_dump(exclude={"token_ids", "sampling_params"}, exclude_unset=True)
        fields |= {"model": body.model or config.model_name, "prompt": body.token_ids}
        fields |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        super().__init__(validated(CompletionBody, body.sampling_params | fields), "", config)
        self.request = replace(self.request, default_max_tokens=None)  # a rollout runs to its end
        self._head = {"request_id": self.request.id}

    def _response(self, outputs: dict[int, ChoiceOutput]) -> Json:
        first = next(iter(outputs.values()), ChoiceOutput())
        return super()._response(outputs) | self._about_prompt(first)

    def _content(self, output: ChoiceOutput, tokenizer: Tokenizer) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._spell(tokenizer, token), "token_id": token, "logprob": logprob}

        if self.request.logprobs is None:
            return {"logprobs": None}
        content = [
            entry(token, scores.logprob) | {"top_logprobs": [entry(*own) for own in scores.top]}
            for token, scores in zip(output.tokens, output.logprobs, strict=True)
        ]
        return {"logprobs": {"content": content}}
