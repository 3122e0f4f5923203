"""The body of `/v1/messages`. It is read as the chat completion that says the same."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from cluster.api.fields import Body, List, validated
from cluster.api.neutral_fields import DropsNeutralFields
from cluster.api.openai.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatBody,
    TranslatedChatBody,
    check_length,
)
from cluster.types import Json

# Claude Code begins with such a system block. It varies, and so would spoil the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header"
HOSTED_TOOLS = "web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset"
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class ImageSource(BaseModel):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class Part(BaseModel):
    """A block of text or an image. Other fields, such as `cache_control`, are dropped."""

    type: Literal["text", "image"]
    text: str = ""
    source: ImageSource | None = None

    def as_chat(self) -> Json:
        if self.type != "image":
            return {"type": "text", "text": self.text}
        url = self.source and (self.source.url or f"data:;base64,{self.source.data}")
        return {"type": "image_url", "image_url": url}


Parts = Annotated[List[Part], Field(max_length=MAX_MESSAGES)]


class ContentBlock(Part):
    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]  # type: ignore[assignment]
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = {}
    tool_use_id: str | None = None
    content: str | Parts | None = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | List[ContentBlock]

    def as_chat(self) -> list[Json]:
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        parts = [block for block in self.content if block.type in ("text", "image")]
        if self.role == "assistant":
            calls = [_call(block) for block in self.content if block.type == "tool_use"]
            text = "".join(part.text for part in parts)
            message = Json(
                role=self.role, content=text or (None if calls else ""), tool_calls=calls
            )
            thought = "".join(block.thinking for block in self.content)
            return [message | {"reasoning_content": thought or None}]
        results = [
            {"role": "tool", "tool_call_id": block.tool_use_id, "content": _content(block.content)}
            for block in self.content if block.type == "tool_result"
        ]  # fmt: skip
        return results + [{"role": self.role, "content": _content(parts)}] * bool(parts)


class ToolDefinition(BaseModel):
    """A tool that Anthropic hosts is left out."""

    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _is_defined(self) -> Self:
        if self.input_schema is None and not self.type.startswith(HOSTED_TOOLS):
            raise ValueError("a tool that the client runs needs an input_schema")
        return self

    def as_chat(self) -> Json:
        function = Json(name=self.name, description=self.description, parameters=self.input_schema)
        return {"type": "function", "function": function | {"strict": self.strict}}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body, DropsNeutralFields):
    model: str
    messages: Annotated[List[Turn], BeforeValidator(check_length)]
    system: str | Parts = ""
    tools: Annotated[List[ToolDefinition], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop_sequences: List[str] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    # These do not bear on the answer.
    cache_control: Any = None
    context_management: Any = None
    speed: Any = None

    def as_chat(self) -> ChatBody:
        """Raises `InvalidRequestError`."""
        system, choice, form = self.system, self.tool_choice, self.output_config.format
        if isinstance(system, list):
            system = [part for part in system if not part.text.startswith(BILLING_HEADER)]
        messages: list[Json] = [{"role": "system", "content": _content(system)}] * bool(system)
        messages += (message for turn in self.messages for message in turn.as_chat())
        thinks = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        same_name = {"model", "max_tokens", "temperature", "top_p", "top_k", "stream"}
        fields = {
            "messages": messages,
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self.tools if tool.input_schema is not None],
            "tool_choice": TOOL_CHOICES.get(choice.type, {"function": {"name": choice.name}}),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": thinks | self.chat_template_kwargs,
            "structured_outputs": form and {"json": form.schema_},
        }
        return validated(TranslatedChatBody, self.model_dump(include=same_name) | fields)


class MessagesBody(CountTokensBody):
    max_tokens: Annotated[int, Field(ge=1)]


def _content(content: str | Sequence[Part] | None) -> str | list[Json]:
    return content if isinstance(content, str) else [own.as_chat() for own in content or ()] or ""


def _call(block: ContentBlock) -> Json:
    function = {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}
    return {"id": block.id, "type": "function", "function": function}
