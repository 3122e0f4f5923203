"""From a conversation to a prompt, and to what its answer may hold."""

import inspect
import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from cluster.api.errors import ApiError
from cluster.api.openai.schema import ChatBody, Conversation, Message
from cluster.config import Parsers
from cluster.text.output_parser import THINK, THOUGHT, OutputFormat, Thinking
from cluster.text.tokenizer import Tokenizer
from cluster.text.tools import FORMATS, CallReader, detect_format

# Arguments of the renderer itself, which a request must not pass off as template variables.
RENDERER_ARGUMENTS = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    "conversations",
    "messages",
} - {"documents"}
DEVELOPER_ROLE = re.compile(r"""['"]developer['"]""")  # OpenAI's name for `system`, in a template


def render(body: Conversation, tokenizer: Tokenizer) -> str:
    if taken := RENDERER_ARGUMENTS & body.chat_template_kwargs.keys():
        raise ApiError(f"chat_template_kwargs may not set {min(taken)}", "chat_template_kwargs")
    variables: dict[str, Any] = {
        "tools": [tool.as_sent() for tool in body.tools] or None,
        "documents": body.documents or None,
        "add_generation_prompt": body.add_generation_prompt and not body.continue_final_message,
        "continue_final_message": body.continue_final_message,
    }
    if effort := body.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    template = tokenizer.template(with_tools=bool(body.tools))
    messages = [_for_template(message, template) for message in body.messages]
    try:
        return tokenizer.render_chat(messages, variables | body.chat_template_kwargs)
    except ValueError as error:
        raise ApiError(str(error), "messages") from error


def output_format(
    body: ChatBody, prompt: str, tokenizer: Tokenizer, parsers: Parsers
) -> OutputFormat:
    template = tokenizer.template(with_tools=bool(body.tools))
    thinking, calls = _thinking(body, prompt, template, parsers), _calls(body, template, parsers)
    return OutputFormat(thinking, calls, is_structured=body.structured_outputs is not None)


def _for_template(message: Message, template: str) -> dict[str, Any]:
    fields = message.as_sent()
    if message.role == "developer" and not DEVELOPER_ROLE.search(template):
        fields["role"] = "system"
    if not message.tool_calls:  # templates ask only whether the key is there
        fields.pop("tool_calls", None)
    if "reasoning" in fields:
        fields.setdefault("reasoning_content", fields["reasoning"])
    return fields


def _thinking(body: ChatBody, prompt: str, template: str, parsers: Parsers) -> Thinking:
    thinks = THOUGHT in template if parsers.reasoning == "auto" else parsers.reasoning == "think"
    if not (thinks and body.separate_reasoning) or prompt.rstrip().endswith(THOUGHT):
        return "never"
    begun = body.messages[-1].text if body.continue_final_message else ""
    is_open = prompt.rstrip().endswith(THINK) or begun.rfind(THINK) > begun.rfind(THOUGHT)
    return "begun" if is_open else "maybe"


def _calls(body: ChatBody, template: str, parsers: Parsers) -> CallReader | None:
    if not body.callable_tools:
        return None
    form = FORMATS.get(parsers.tool_calls) or detect_format(template)
    if body.tool_choice == "auto":  # a forced call needs no help from the model
        if "tools" not in template:
            message = "the chat template does not show tools to the model; give --chat-template"
            raise ApiError(message, "tools")
        if form is None:
            raise ApiError("the model's form of call is unknown; give --tool-call-parser", "tools")
    schemas = {function.name: function.arguments for function in body.callable_tools}
    return CallReader(form or FORMATS["llama3_json"], schemas, body.parallel_tool_calls)
