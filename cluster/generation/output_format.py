"""Choosing how a chat request's answer is read, by the chat template and the parser flags."""

from cluster.config import Parsers
from cluster.errors import InvalidRequestError
from cluster.generation.request import GenerationRequest
from cluster.text.chat import Conversation
from cluster.text.harmony import HarmonyFormat, is_harmony, open_channel
from cluster.text.output_parser import OutputFormat, Thinking
from cluster.text.thought_formats import ThoughtFormat, detect_thought_format
from cluster.text.tool_formats import LLAMA, detect_format
from cluster.text.tools import CallReader

AnswerFormat = OutputFormat | HarmonyFormat


def answer_format(
    request: GenerationRequest, chat: Conversation, prompt: str, template: str, parsers: Parsers
) -> AnswerFormat:
    """`prompt` is the rendered `chat`. Raises `InvalidRequestError`."""
    # A forced call needs no help from the model.
    if request.tools and not request.requires_tool_call and "tools" not in template:
        message = "the chat template does not show tools to the model; give --chat-template"
        raise InvalidRequestError(message, "tools")
    separates = request.separate_reasoning and parsers.reasoning != "none"
    is_structured = request.structured_output is not None and not request.requires_tool_call
    parallel = request.parallel_tool_calls
    by_template = parsers.tool_calls == "auto" and is_harmony(template)
    if by_template or {"openai", "openai_gptoss"} & set(parsers):
        names = frozenset(tool.name for tool in request.tools)
        return HarmonyFormat(open_channel(prompt), separates, names, parallel, is_structured)
    thought = detect_thought_format(template, parsers.reasoning)
    thinking = _thinking(thought, chat, prompt) if thought and separates else "never"
    calls = _call_reader(request, template, parsers.tool_calls) if request.tools else None
    return OutputFormat(thinking, calls, parallel, is_structured, thought)


def _thinking(form: ThoughtFormat, chat: Conversation, prompt: str) -> Thinking:
    start, prompt = form.start.rstrip(), prompt.rstrip()
    if prompt.endswith(form.end):
        return "never"
    is_prefilled = chat.prefill.rfind(start) > chat.prefill.rfind(form.end)
    return "begun" if is_prefilled or prompt.endswith(start) else "maybe"


def _call_reader(request: GenerationRequest, template: str, parser: str) -> CallReader:
    form = detect_format(template, parser)
    if form is None and not request.requires_tool_call:
        message = "the model's form of call is unknown; give --tool-call-parser"
        raise InvalidRequestError(message, "tools")
    return CallReader(form or LLAMA, request.tools)
