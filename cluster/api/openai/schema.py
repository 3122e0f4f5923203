"""The bodies that the routes accept. A field that is not listed here is refused, never ignored.

Bodies are validated on the event loop. So each list and map stops at its first error, and those
whose items run Python code have a length limit.
"""

import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticSerializationError, to_json

from cluster.text.generation_config import Defaults

MAX_GRAMMAR = 256 << 10  # characters
MAX_CHOICES = 1024  # prompts times n
MAX_MIXED = 16
MAX_TOOLS = 512
MAX_MESSAGES = 16_384  # and as many tool calls and content parts in them
MAX_FIELDS = 256  # of one object
MAX_TOKENIZED = 4_000_000  # characters to tokenize, or tokens to detokenize
# vLLM's older names and SGLang's, for the fields of `structured_outputs`.
CONSTRAINTS = {
    "guided_json": "json", "guided_regex": "regex", "guided_choice": "choice",
    "guided_grammar": "grammar", "json_schema": "json", "regex": "regex", "ebnf": "grammar",
}  # fmt: skip

Model = TypeVar("Model", bound=BaseModel)
Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]
Token = Annotated[StrictInt, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Source = Annotated[str, Field(min_length=1, max_length=4096, pattern="^[^\\x00]*$")]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _decoded(value: Any) -> Any:
    """A JSON object may come as its text."""
    try:
        decoded = json.loads(value or "{}") if isinstance(value, str) else value
        to_json(decoded)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error!s:.200}") from error
    return decoded


JsonObject = Annotated[
    dict[str, Any], BeforeValidator(_decoded, json_schema_input_type=dict[str, Any] | str)
]


def validated(kind: type[Model], fields: Any) -> Model:
    """A body that did not come through FastAPI, with the same errors as one that did."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = [problem | {"loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise RequestValidationError(problems) from error


def _null_is_absent(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    if len(fields) > MAX_FIELDS:
        raise ValueError(f"an object may have at most {MAX_FIELDS} fields")
    return {name: value for name, value in fields.items() if value is not None}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _is_json(cls, fields: Any) -> Any:
        try:
            to_json(fields if isinstance(fields, dict) else None)
        except PydanticSerializationError as error:
            is_text = "UnicodeEncodeError" in str(error)
            cause = (
                "text that is not valid Unicode" if is_text else f"what is not JSON: {error!s:.200}"
            )
            raise ValueError(f"the body holds {cause}") from error
        return _null_is_absent(fields)


class Shown(BaseModel):
    """An object that a chat template is given. It may print one whole, so its order matters."""

    _sent: list[str] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        own = validate(fields := _null_is_absent(fields))
        if isinstance(fields, dict):
            own._sent = list(fields)
        return own

    def as_sent(self) -> dict[str, Any]:
        """Its fields that are not null, with any that a default supplies at the end."""

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(plain, value))
            return value.as_sent() if isinstance(value, Shown) else value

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


class Structure(Body):
    json_: JsonObject | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: Annotated[str, Field(max_length=MAX_GRAMMAR)] | None = None
    choice: Annotated[List[str], Field(min_length=1, max_length=MAX_GRAMMAR)] | None = None
    grammar: Annotated[str, Field(max_length=MAX_GRAMMAR)] | None = None

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("it takes one of json, json_object, regex, choice and grammar")
        return self


class Weighted(Body):
    name: str
    scale: Annotated[float, Field(ge=-100, le=100)] = 1


class GenerationBody(Body, Defaults):
    takes_model_defaults: ClassVar[bool] = True  # from generation_config.json

    model: str
    lora_path: str | List[str | None] | None = None
    lora: Annotated[List[Weighted], Field(max_length=MAX_MIXED)] = []
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]],
        Field(fail_fast=True),
        Field(max_length=1024),
    ] = {}
    stop: Annotated[
        List[Stop],
        Field(max_length=64),
        BeforeValidator(_listed, json_schema_input_type=str | list[str]),
    ] = []
    stop_token_ids: Annotated[List[Token], Field(max_length=1024)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = Field(
        default=False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    skip_special_tokens: bool = True
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: Structure | None = None
    # These do not bear on the answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False
    request_id: str | None = Field(default=None, validation_alias=AliasChoices("request_id", "rid"))
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    service_tier: str | None = None

    @property
    def is_constrained(self) -> bool:
        return self.structured_outputs is not None

    @model_validator(mode="before")
    @classmethod
    def _gather_constraints(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and fields.keys() & CONSTRAINTS.keys()):
            return fields
        given = [{own: fields[k]} for k, own in CONSTRAINTS.items() if fields.get(k) is not None]
        given += [own for own in [fields.get("structured_outputs")] if own is not None]
        if len(given) > 1:
            raise ValueError("a request takes only one constraint")
        others = {name: value for name, value in fields.items() if name not in CONSTRAINTS}
        return others | ({"structured_outputs": given[0]} if given else {})

    @model_validator(mode="after")
    def _take_response_format(self) -> Self:
        if self.response_format and self.response_format.type != "text":
            if self.structured_outputs:
                raise ValueError("a request takes only one constraint")
            named = self.response_format.json_schema
            self.structured_outputs = Structure(json=named.schema_ if named else {"type": "object"})
        return self


class CompletionBody(GenerationBody):
    prompt: Annotated[List[str] | List[List[Token]], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True
    best_of: Literal[1] = 1

    @field_validator(
        "prompt",
        mode="before",
        json_schema_input_type=str | list[str] | list[Token] | list[list[Token]],
    )
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        is_tokens = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        if isinstance(prompt, list) and not is_tokens and len(prompt) > MAX_CHOICES:
            raise ValueError(f"prompts times n may be at most {MAX_CHOICES}")
        return [prompt] if is_tokens else _listed(prompt)

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"prompts times n may be at most {MAX_CHOICES}")
        return self


class Function(Shown):
    model_config = ConfigDict(extra="allow")  # such as the `return` that transformers writes

    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """Their schema."""
        return {"type": "object"} | (self.parameters or {"additionalProperties": False})


class Tool(Shown):
    model_config = ConfigDict(extra="forbid")

    type: Literal["function"] = "function"
    function: Function


class Called(Shown):
    """Other fields are dropped: clients add their own, and some templates print this whole."""

    name: str
    arguments: dict[str, Any] | str = {}

    @field_validator("arguments")
    @classmethod
    def _is_an_object(cls, arguments: Any) -> Any:
        if not isinstance(_decoded(arguments), dict):
            raise ValueError("it must be a JSON object, or the text of one")
        return arguments


class ToolCall(Shown):
    """As an earlier answer had it."""

    model_config = ConfigDict(extra="allow")

    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class Message(Shown):
    model_config = ConfigDict(extra="allow")  # the template may read more, such as `name`

    role: Annotated[str, Field(min_length=1, max_length=64)]  # the template decides which it takes
    content: str | List[dict[str, Any]] | None = None
    tool_calls: List[ToolCall] | None = None

    @property
    def text(self) -> str:
        content = self.content or ""
        return content if isinstance(content, str) else "".join(part["text"] for part in content)

    @field_validator("content")
    @classmethod
    def _has_only_text(cls, content: Any) -> Any:
        if isinstance(content, list) and not all(isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts are supported")
        return content

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":  # which may only call tools
            raise ValueError("content is required")
        return self


class Conversation(Body):
    """All that a chat template is given."""

    messages: List[Message] = []
    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] = []
    documents: Annotated[List[dict[str, Any]], Field(max_length=MAX_MESSAGES)] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None

    @field_validator("messages", mode="before")
    @classmethod
    def _is_not_too_long(cls, messages: Any) -> Any:
        def count(value: Any) -> int:
            return len(value) if isinstance(value, list) else 0

        if count(messages) > MAX_MESSAGES:
            raise ValueError(f"there may be at most {MAX_MESSAGES} messages")
        given = [own for own in messages if isinstance(own, dict)] if count(messages) else []
        if sum(count(m.get("content")) + count(m.get("tool_calls")) for m in given) > MAX_MESSAGES:
            raise ValueError(f"there may be at most {MAX_MESSAGES} parts and tool calls in all")
        return messages


class ChatBody(GenerationBody, Conversation):
    messages: Annotated[List[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    separate_reasoning: bool = True

    @property
    def callable_tools(self) -> list[Function]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            return [own for own in functions if own.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def is_constrained(self) -> bool:
        is_strict = any(tool.strict for tool in self.callable_tools)
        return super().is_constrained or self.forces_call or is_strict

    @model_validator(mode="after")
    def _reconcile(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.forces_call and not self.callable_tools:
            raise ValueError("tool_choice asks for a tool that is not in tools")
        if self.max_completion_tokens:
            self.max_tokens = self.max_completion_tokens
        return self


class TokenizeBody(Conversation):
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


class UnloadBody(Body):
    lora_name: Annotated[str, Field(min_length=1)]


class LoadBody(UnloadBody):
    lora_path: Source
    load_inplace: bool = False
    pinned: bool | None = None


class SourceBody(Body):
    source: Source


class PinBody(Body):
    pinned: bool
