"""The body of `/v1/responses`. It is read as the chat completion that says the same."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from cluster.api.fields import Body, List, from_json_text, validated
from cluster.api.neutral_fields import DropsNeutralFields
from cluster.api.openai.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatBody,
    TranslatedChatBody,
    check_length,
)
from cluster.errors import InvalidRequestError
from cluster.types import Json

Parts = Annotated[List[dict[str, Any]], Field(max_length=MAX_MESSAGES)]
FUNCTION_FIELDS = "name", "description", "parameters", "strict"
HOSTED_TOOLS = (
    "web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search",
    "clock", "programmatic_tool_calling",
)  # fmt: skip
# Chat's fields that vLLM also takes here. `ChatBody` validates them.
CHAT_FIELDS = frozenset({
    "cache_salt", "chat_template_kwargs", "frequency_penalty", "ignore_eos", "logit_bias", "min_p",
    "presence_penalty", "priority", "repetition_penalty", "seed", "stop", "top_k",
})  # fmt: skip


class Item(BaseModel):
    """A message or an earlier answer's item. Its other fields, such as `id`, are dropped."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: str = "user"
    content: str | Parts | None = None
    summary: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: str | Parts | None = None


class Reasoning(BaseModel):
    effort: str | None = None


class TextOptions(Body, DropsNeutralFields):
    format: dict[str, Any] = {"type": "text"}


class ResponsesBody(Body, DropsNeutralFields):
    model_config = ConfigDict(extra="allow")

    model: str
    input: Annotated[str | List[Item], BeforeValidator(check_length)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False
    tools: Annotated[List[dict[str, Any]], Field(max_length=MAX_TOOLS)] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    top_logprobs: Literal[0] = 0
    previous_response_id: None = None
    conversation: None = None
    # These do not bear on the answer.
    include: Any = None
    client_metadata: Any = None
    max_tool_calls: int | None = None  # of hosted tools
    stream_options: Any = None

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _is_not_stored(cls, _: Any) -> None:
        raise ValueError("responses are not stored; send the whole history in input")

    def as_chat(self) -> ChatBody:
        """Raises `InvalidRequestError`."""
        extra = self.model_extra or {}
        if unknown := extra.keys() - CHAT_FIELDS:
            raise InvalidRequestError(
                f"{min(unknown):.200}: this field is not supported", min(unknown)[:200]
            )
        form = dict(self.text.format)
        kind = form.pop("type", None)
        fields = self.model_dump(include={"model", "temperature", "top_p", "stream"}) | {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "tools": _functions(self.tools),
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": {"type": kind, "json_schema": form or None},
        }
        return validated(TranslatedChatBody, extra | fields)

    def namespaces(self) -> dict[str, Any]:
        """By a function's name, which is all that the model sees. Raises `InvalidRequestError`."""
        found: dict[str, Any] = {}
        for tool, namespace in _flattened(self.tools):
            if found.setdefault(name := str(tool.get("name")), namespace) != namespace:
                raise InvalidRequestError(f"tools: two namespaces have {name!r:.80}", "tools")
        return found

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in [Item(content=self.input)] if isinstance(self.input, str) else self.input:
            if item.type == "function_call_output":
                result = {"tool_call_id": item.call_id, "content": _content(item.output)}
                messages.append({"role": "tool"} | result)
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": _content(item.content)})
            else:
                _add_to_turn(messages, item)
        return messages


def _add_to_turn(messages: list[Json], item: Item) -> None:
    """A thought, a text and the calls that follow one another are one message of a chat."""
    turn = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if turn is None or (item.type != "function_call" and turn["content"]):
        messages.append(turn := {"role": "assistant", "content": None})
    if item.type == "function_call":
        function = {"name": item.name, "arguments": item.arguments}
        try:
            from_json_text(item.arguments)
        except ValueError:  # a stream may have cut the call off, and its items come back as sent
            function["arguments"] = "{}"
        call = {"id": item.call_id, "type": "function", "function": function}
        turn.setdefault("tool_calls", []).append(call)
    elif item.type == "reasoning":
        thought = _text(item.content or item.summary)
        turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
    else:
        turn["content"] = _text(item.content)


def _text(content: str | list[Json] | None) -> str:
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text", part.get("refusal", ""))) for part in content or ())


def _content(content: str | list[Json] | None) -> Any:
    def part(own: Json) -> Json:
        if own.get("type") == "input_image":
            return {"type": "image_url", "image_url": own.get("image_url")}
        return {"type": "text", "text": own.get("text")}

    return list(map(part, content)) if isinstance(content, list) else content


def _functions(tools: Any) -> list[Json]:
    """The function tools in chat's form, with those of namespaces. Hosted ones are left out."""
    functions = []
    for tool, _ in _flattened(tools):
        if (kind := str(tool.get("type"))) == "function":
            function = {name: value for name, value in tool.items() if name in FUNCTION_FIELDS}
            functions.append({"type": "function", "function": function})
        elif not kind.startswith(HOSTED_TOOLS):
            raise InvalidRequestError(
                f"tools: {kind!r:.80} is not supported; use a function", "tools"
            )
    return functions


def _flattened(tools: Any) -> Iterator[tuple[Json, Any]]:
    """Each tool, with the name of its namespace if it is in one."""

    def objects(value: Any) -> Iterator[Json]:
        return (own for own in (value if isinstance(value, list) else ()) if isinstance(own, dict))

    for tool in objects(tools):
        if tool.get("type") == "namespace":
            yield from ((own, tool.get("name")) for own in objects(tool.get("tools")))
        else:
            yield tool, None


def _tool_choice(choice: str | Json) -> Any:
    if isinstance(choice, str):
        return choice
    if choice.get("type") == "allowed_tools":
        allowed = {"mode": choice.get("mode"), "tools": _functions(choice.get("tools"))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return next(iter(_functions([choice])), choice)
