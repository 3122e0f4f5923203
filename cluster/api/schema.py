"""The bodies that the routes accept. A field that is not listed here is refused, never ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticSerializationError, to_json

from cluster.tokenizer import Defaults

MAX_CHOICES = 1024  # prompts times n

Token = Annotated[StrictInt, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Source = Annotated[str, Field(min_length=1, max_length=4096, pattern="^[^\\x00]*$")]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        try:
            to_json(fields)
        except PydanticSerializationError as error:
            raise ValueError("the body holds text that is not valid Unicode") from error
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False


class ResponseFormat(Body):
    type: Literal["text"]


class GenerationBody(Body, Defaults):
    model: str
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=1024
    )
    stop: Annotated[list[Stop], Field(max_length=64), BeforeValidator(_listed)] = []
    stop_token_ids: Annotated[list[Token], Field(max_length=1024)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    # These do not bear on the answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str] | list[list[Token]], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True
    best_of: Literal[1] = 1

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        is_tokens = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if is_tokens else _listed(prompt)

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"prompts times n may be at most {MAX_CHOICES}")
        return self


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # the template may read more, such as `name`

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            raise ValueError("only text parts are supported")
        return "\n".join(part["text"] for part in content)


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tool_choice: Literal["none", "auto"] = "none"  # with no tools, these mean the same
    tools: list[Any] = []

    @field_validator("tools")
    @classmethod
    def _no_tools(cls, tools: list[Any]) -> list[Any]:
        if tools:
            raise ValueError("tool calls are not supported")
        return tools

    @model_validator(mode="after")
    def _reconcile(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class UnloadBody(Body):
    lora_name: Annotated[str, Field(min_length=1)]


class LoadBody(UnloadBody):
    lora_path: Source
    load_inplace: bool = False


class SourceBody(Body):
    source: Source


class PinBody(Body):
    pinned: bool
