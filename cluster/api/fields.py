"""What all request bodies share. A field that a body does not list is refused, never ignored.

Bodies are validated on the event loop. So each list and map stops at its first error, and those
whose items run Python code have a length limit.
"""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticSerializationError, to_json

from cluster.api.errors import first_problem
from cluster.api.neutral_fields import DropsNeutralFields
from cluster.config import MAX_LOGPROBS
from cluster.errors import InvalidRequestError
from cluster.generation.constraints import MAX_GRAMMAR
from cluster.generation.request import StructuredOutput
from cluster.text.generation_config import SamplingDefaults
from cluster.types import Json

MAX_CHOICES = 1024  # prompts times n
MAX_FIELDS = 256  # of one object
# vLLM's older names and SGLang's, for the fields of `structured_outputs`.
CONSTRAINTS = {
    "guided_json": "json", "guided_regex": "regex", "guided_choice": "choice",
    "guided_grammar": "grammar", "json_schema": "json", "regex": "regex", "ebnf": "grammar",
}  # fmt: skip

Model = TypeVar("Model", bound=BaseModel)
Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]
Token = Annotated[StrictInt, Field(ge=0)]
TokenCount = Annotated[int, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Truncation = Annotated[int, Field(ge=1)] | Literal[-1]
CacheSalt = Annotated[str, Field(max_length=1024)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
BadWord = Annotated[str, Field(max_length=128, pattern=r"\S")]
Source = Annotated[str, Field(min_length=1, max_length=4096, pattern="^[^\\x00]*$")]
LoraPath = str | List[str | None] | None


def for_each(lora_path: LoraPath, prompts: list[Any]) -> list[str | None] | None:
    return [lora_path] * len(prompts) if isinstance(lora_path, str) else lora_path


def as_batch(prompt: Any) -> Any:
    """A text, token ids, or a list of either, as a list of prompts."""
    is_tokens = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    if isinstance(prompt, list) and not is_tokens and len(prompt) > MAX_CHOICES:
        raise ValueError(f"prompts times n may be at most {MAX_CHOICES}")
    return [prompt] if is_tokens else listed(prompt)


Prompts = Annotated[
    List[str] | List[List[Token]],
    Field(min_length=1),
    BeforeValidator(
        as_batch, json_schema_input_type=str | list[str] | list[Token] | list[list[Token]]
    ),
]


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def from_json_text(value: Any) -> Any:
    """A JSON object may come as its text."""
    try:
        decoded = json.loads(value or "{}") if isinstance(value, str) else value
        to_json(decoded)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error!s:.200}") from error
    return decoded


JsonObject = Annotated[
    dict[str, Any], BeforeValidator(from_json_text, json_schema_input_type=dict[str, Any] | str)
]


def validated(kind: type[Model], fields: Any) -> Model:
    """A body that did not come through FastAPI. Raises `InvalidRequestError`."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise first_problem(error.errors()) from error


def without_nulls(fields: Any) -> Any:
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
            if "UnicodeEncodeError" in str(error):
                raise ValueError("the body holds text that is not valid Unicode") from error
            raise ValueError(f"the body holds what is not JSON: {error!s:.200}") from error
        return without_nulls(fields)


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

    def decode(self) -> StructuredOutput:
        if self.regex is not None:
            return StructuredOutput("regex", self.regex)
        if self.choice is not None:
            return StructuredOutput("choice", self.choice)
        if self.grammar is not None:
            return StructuredOutput("grammar", self.grammar)
        return StructuredOutput("json", {"type": "object"} if self.json_ is None else self.json_)


class SamplingFields(Body, DropsNeutralFields, SamplingDefaults):
    """The fields that OpenAI's bodies and SGLang's `sampling_params` spell alike."""

    n: Annotated[int, Field(ge=1, le=128)] = 1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]],
        Field(fail_fast=True, max_length=1024),
    ] = {}
    stop: Annotated[
        List[Stop],
        Field(max_length=64),
        BeforeValidator(listed, json_schema_input_type=str | list[str]),
    ] = []
    stop_token_ids: Annotated[List[Token], Field(max_length=1024)] = []
    allowed_token_ids: Annotated[List[Token], Field(min_length=1, max_length=1 << 18)] | None = None
    bad_words: Annotated[List[BadWord], Field(max_length=128)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = Field(
        default=False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    skip_special_tokens: bool = True
    structured_outputs: Structure | None = None

    def request_fields(self, prompts: list[Any], lora_path: LoraPath) -> Json:
        """These fields as arguments of `GenerationRequest`, with the prompts and their adapters."""
        if len(prompts) * self.n > MAX_CHOICES:
            raise InvalidRequestError(f"prompts times n may be at most {MAX_CHOICES}")
        fields = {name: getattr(self, name) for name in SamplingFields.model_fields}
        structure = fields.pop("structured_outputs")
        return fields | {
            "prompts": prompts,
            "lora_paths": for_each(lora_path, prompts),
            "structured_output": structure and structure.decode(),
        }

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
