"""The bodies of OpenAI's routes, with vLLM's additions. Each decodes to a `GenerationRequest`."""

import uuid
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    field_validator,
    model_validator,
)

from cluster.api.fields import (
    Alternatives,
    Body,
    CacheSalt,
    JsonObject,
    List,
    LoraPath,
    Priority,
    Prompts,
    SamplingFields,
    Seed,
    Structure,
    Token,
    TokenCount,
    Truncation,
    from_json_text,
    without_nulls,
)
from cluster.generation.request import GenerationRequest
from cluster.text.chat import Conversation
from cluster.text.tools import Tool
from cluster.types import Json

DEFAULT_COMPLETION_TOKENS = 16
MAX_MIXED = 16
MAX_TOOLS = 512
MAX_MESSAGES = 16_384  # and as many tool calls and content parts in them
MAX_TOKENIZED = 4_000_000  # characters to tokenize, or tokens to detokenize


class TemplateInput(BaseModel):
    """An object that a chat template is given. A template may print it, so key order matters."""

    _sent: list[str] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        own = validate(fields := without_nulls(fields))
        if isinstance(fields, dict):
            own._sent = list(fields)
        return own

    def as_sent(self) -> dict[str, Any]:
        """Its fields that are not null, with any that a default supplies at the end."""

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(plain, value))
            return value.as_sent() if isinstance(value, TemplateInput) else value

        fields = {name: value for name, value in self if value is not None}
        return {name: plain(fields[name]) for name in [*self._sent, *fields] if name in fields}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding, which is never added


class NamedSchema(Body):
    schema_: JsonObject = Field(default={}, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # it always is


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema goes with the field json_schema")
        return self


class ScaledAdapter(Body):
    name: str
    scale: Annotated[float, Field(ge=-100, le=100)] = 1


class GenerationBody(SamplingFields):
    """What a completion and a chat completion have in common."""

    model: str
    lora_path: LoraPath = None
    lora: Annotated[List[ScaledAdapter], Field(max_length=MAX_MIXED)] = []
    max_tokens: TokenCount | None = None
    min_tokens: TokenCount | None = None
    seed: Seed | None = None
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    priority: Priority = 0
    cache_salt: CacheSalt = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    truncate_prompt_tokens: Truncation | None = None
    truncation_side: Literal["left", "right"] = "left"

    def _request(self, id_prefix: str, prompts: list[Any], **fields: Any) -> GenerationRequest:
        common: Json = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "mixture": [(part.name, part.scale) for part in self.lora],
        }
        same_name = {
            "model", "max_tokens", "min_tokens", "seed", "prompt_logprobs", "return_token_ids",
            "priority", "cache_salt", "stream", "truncate_prompt_tokens", "truncation_side",
        }  # fmt: skip
        shared = self.request_fields(prompts, self.lora_path) | self.model_dump(include=same_name)
        return GenerationRequest(**shared | common | fields)

    @model_validator(mode="after")
    def _take_response_format(self) -> Self:
        if self.response_format and self.response_format.type != "text":
            if self.structured_outputs:
                raise ValueError("a request takes only one constraint")
            named = self.response_format.json_schema
            self.structured_outputs = Structure(json=named.schema_ if named else {"type": "object"})
        return self


class CompletionBody(GenerationBody):
    prompt: Prompts
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def decode(self) -> GenerationRequest:
        prompt_logprobs = self.prompt_logprobs
        if self.echo and self.logprobs is not None:  # then `logprobs` covers the prompt too
            prompt_logprobs = max(self.logprobs, prompt_logprobs or 0)
        return self._request(
            "cmpl",
            self.prompt,
            default_max_tokens=DEFAULT_COMPLETION_TOKENS,
            add_special_tokens=self.add_special_tokens,
            echo=self.echo,
            logprobs=self.logprobs,
            prompt_logprobs=prompt_logprobs,
        )


class Function(TemplateInput):
    model_config = ConfigDict(extra="allow")  # such as the `return` that transformers writes

    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def decode(self) -> Tool:
        schema = {"type": "object"} | (self.parameters or {"additionalProperties": False})
        return Tool(self.name, schema, bool(self.strict))


class ToolParam(TemplateInput):
    model_config = ConfigDict(extra="forbid")

    type: Literal["function"] = "function"
    function: Function


class CalledFunction(TemplateInput):
    """Other fields are dropped: clients add their own, and some templates print this whole."""

    name: str
    arguments: dict[str, Any] | str = {}

    @field_validator("arguments")
    @classmethod
    def _is_an_object(cls, arguments: Any) -> Any:
        if not isinstance(from_json_text(arguments), dict):
            raise ValueError("it must be a JSON object, or the text of one")
        return arguments


class ToolCall(TemplateInput):
    """As an earlier answer had it."""

    model_config = ConfigDict(extra="allow")

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


def _image_url(part: Json) -> str | None:
    """The URL of an `image_url` part. Some clients give it directly, and not in an object."""
    if part.get("type") != "image_url":
        return None
    url = given.get("url") if isinstance(given := part.get("image_url"), dict) else given
    if not isinstance(url, str):
        raise ValueError("an image_url part needs a url")
    return url


class Message(TemplateInput):
    model_config = ConfigDict(extra="allow")  # the template may read more, such as `name`

    role: Annotated[str, Field(min_length=1, max_length=64)]  # the template decides which it takes
    content: str | List[dict[str, Any]] | None = None
    tool_calls: List[ToolCall] | None = None

    def decode(self) -> Json:
        fields = self.as_sent()
        if isinstance(self.content, list):  # a template gets an image in transformers' form
            image = {"type": "image"}
            fields["content"] = [own if _image_url(own) is None else image for own in self.content]
        if not self.tool_calls:  # templates ask only whether the key is there
            fields.pop("tool_calls", None)
        if "reasoning" in fields:  # vLLM's name for it; templates read SGLang's
            fields.setdefault("reasoning_content", fields["reasoning"])
        return fields

    @property
    def image_urls(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        return [url for part in parts if (url := _image_url(part)) is not None]

    @field_validator("content")
    @classmethod
    def _has_text_and_images(cls, content: Any) -> Any:
        for index, part in enumerate(content if isinstance(content, list) else ()):
            if part.get("type") == "refusal" and isinstance(part.get("refusal"), str):
                content[index] = {"type": "text", "text": part["refusal"]}
            elif _image_url(part) is None and not isinstance(part.get("text"), str):
                raise ValueError(
                    "only text and image_url parts are supported, and not video or audio"
                )
        return content

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":  # which may only call tools
            raise ValueError("content is required")
        return self


def check_length(messages: Any) -> Any:
    """A validator of a conversation's size. It runs before the messages are validated."""

    def count(value: Any) -> int:
        return len(value) if isinstance(value, list) else 0

    if count(messages) > MAX_MESSAGES:
        raise ValueError(f"there may be at most {MAX_MESSAGES} messages")
    given = [own for own in messages if isinstance(own, dict)] if count(messages) else []
    if sum(count(m.get("content")) + count(m.get("tool_calls")) for m in given) > MAX_MESSAGES:
        raise ValueError(f"there may be at most {MAX_MESSAGES} parts and tool calls in all")
    return messages


class ConversationFields(Body):
    """All that a chat template is given."""

    messages: List[Message] = []
    tools: Annotated[List[ToolParam], Field(max_length=MAX_TOOLS)] = []
    documents: Annotated[List[dict[str, Any]], Field(max_length=MAX_MESSAGES)] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )

    def conversation(self) -> Conversation:
        effort = self.reasoning_effort
        variables: Json = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return Conversation(
            [message.decode() for message in self.messages],
            [tool.as_sent() for tool in self.tools],
            self.documents,
            self.add_generation_prompt,
            self.continue_final_message,
            (variables if effort else {}) | self.chat_template_kwargs,
            [url for message in self.messages for url in message.image_urls],
        )

    @field_validator("messages", mode="before")
    @classmethod
    def _is_not_too_long(cls, messages: Any) -> Any:
        return check_length(messages)


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[List[ToolParam], Field(max_length=MAX_TOOLS)]


class AllowedToolsChoice(Body):
    """The model sees all the tools, and may call only these."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatBody(GenerationBody, ConversationFields):
    messages: Annotated[List[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["none", "auto", "required"] | ToolParam | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    separate_reasoning: bool = True
    echo: bool = False  # begin with the last message, if that is the assistant's

    def decode(self) -> GenerationRequest:
        requires_call, names = self._callable()
        return self._request(
            "chatcmpl",
            [self.conversation()],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            tools=[own.function.decode() for own in self.tools if own.function.name in names],
            requires_tool_call=requires_call,
            parallel_tool_calls=self.parallel_tool_calls
            and not isinstance(self.tool_choice, ToolParam),
            separate_reasoning=self.separate_reasoning,
        )

    def _callable(self) -> tuple[bool, set[str]]:
        """By `tool_choice`: whether a call is required, and the tools that may be called."""
        if isinstance(choice := self.tool_choice, ToolParam):
            return True, {choice.function.name}
        if isinstance(choice, str):
            mode, tools = choice, [] if choice == "none" else self.tools
        else:
            mode, tools = choice.allowed_tools.mode, choice.allowed_tools.tools
        return mode == "required", {tool.function.name for tool in tools}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        requires_call, names = self._callable()
        if names - {tool.function.name for tool in self.tools} or (requires_call and not names):
            raise ValueError("tool_choice asks for a tool that is not in tools")
        return self


class TranslatedChatBody(ChatBody):
    """A chat that another dialect's body amounts to. Those allow several system messages."""

    def conversation(self) -> Conversation:
        return replace(super().conversation(), may_join_system=True)


class TokenizeBody(ConversationFields):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default, only to a prompt
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[List[Token], Field(max_length=MAX_TOKENIZED)]
