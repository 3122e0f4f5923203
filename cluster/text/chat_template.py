"""Renders Jinja chat templates in a sandbox process, with limits on CPU time and memory.

A template is a program, and can come from an uploaded adapter. Templates also differ in the message
formats that they accept, so trial renderings with marker strings find out which format to pass.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from jinja2 import Environment
from transformers.utils.chat_template_utils import render_jinja_template

from cluster.text.sandbox import LimitError, Sandbox, run_fork_server

# transformers' `{% generation %}` tag, which plain Jinja cannot parse.
GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")
MARK = re.compile(r"polyrank-mark-\d+-\d+\.")  # replaces a content part's text in a trial rendering
# Matches when a template printed the Python repr of a list of parts instead of their text.
PRINTED_MARK = re.compile(r"'text': 'polyrank-mark-")
ARGUMENTS_MARK = '{"polyrank-mark":0}'  # replaces a tool call's JSON arguments in a trial rendering
CPU_S = 2  # CPU seconds allowed for one call of `render`
LONGEST_PROMPT = 64 << 20  # characters

RENDERERS = Sandbox("cluster.text.chat_template")

Message = dict[str, Any]
Render = Callable[[list[Message]], str]


def check_template(template: str) -> None:
    """Parse the template without running it. Raises `jinja2.TemplateSyntaxError`."""
    Environment(extensions=["jinja2.ext.loopcontrols"]).parse(GENERATION_TAG.sub("", template))


def render(template: str, messages: list[Message], variables: Mapping[str, Any]) -> str:
    """Render the prompt text, as `apply_chat_template` does. Blocks until the sandbox answers.

    Raises `ValueError` if the template fails or exceeds a limit.
    """
    try:
        return str(RENDERERS.call("_render", template, messages, variables))
    except LimitError:
        raise ValueError(
            f"the chat template takes more than {CPU_S} s, or too much memory, on these messages"
        ) from None


# The functions below run in the sandbox process.


def _render(template: str, messages: list[Message], variables: dict[str, Any]) -> str:
    """Render the messages, converting them only where the template cannot read them as sent."""

    def apply(conversation: list[Message]) -> str:
        try:
            text = render_jinja_template([conversation], chat_template=template, **variables)[0][0]
        except MemoryError:
            raise
        except Exception as error:  # a template can fail in any way
            raise ValueError(f"the chat template rejected the request: {error!s:.1000}") from error
        if len(text) > LONGEST_PROMPT:
            raise ValueError(f"the chat template wrote more than {LONGEST_PROMPT:,} characters")
        return str(text)

    if any(message.get("tool_calls") for message in messages):
        messages = _with_readable_arguments(messages, apply)
    return apply(_with_readable_content(messages, apply))


def _with_readable_arguments(messages: list[Message], apply: Render) -> list[Message]:
    """Parse tool calls' arguments into objects, unless the template prints JSON text unchanged.

    OpenAI's API sends the arguments as JSON text, but most templates expect an object.
    """
    with suppress(ValueError):
        probe = [plain_message(_with_arguments(m, lambda _: ARGUMENTS_MARK)) for m in messages]
        shown = apply(probe)
        # Gemma 4's template prints text inside braces of its own, which doubles them.
        if ARGUMENTS_MARK in shown and "{" + ARGUMENTS_MARK not in shown:
            return messages
    return [_with_arguments(m, lambda text: json.loads(text or "{}")) for m in messages]


def _with_arguments(message: Message, change: Callable[[str], Any]) -> Message:
    """A copy of the message, with `change` applied to each tool call's arguments that are text."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(arguments := call["function"]["arguments"], str):
            return call
        return call | {"function": call["function"] | {"arguments": change(arguments)}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(changed, calls))} if calls else message


def _with_readable_content(messages: list[Message], apply: Render) -> list[Message]:
    """Join each list of content parts into one string, unless the template handles such lists.

    A template does not handle them if it fails, prints the list's repr, or leaves out their text.
    """
    if (plain := list(map(_joined, messages))) == messages:
        return messages
    with suppress(ValueError):
        probe = [_marked(message, index) for index, message in enumerate(messages)]
        shown, expected = apply(probe), list[str]()
        with suppress(ValueError):
            expected = MARK.findall(apply(list(map(_joined, probe))))
        if not PRINTED_MARK.search(shown) and set(MARK.findall(shown)) >= set(expected):
            return messages
    return plain


def _joined(message: Message) -> Message:
    """Like `plain_message`, but a message with an image keeps its parts."""
    content = message.get("content")
    has_image = isinstance(content, list) and any("text" not in part for part in content)
    return message if has_image else plain_message(message)


def _marked(message: Message, index: int) -> Message:
    """A copy of the message in which each part's text is a marker of its own."""
    if not isinstance(parts := message.get("content"), list):
        return message
    marked = [
        part | {"text": f"polyrank-mark-{index}-{place}."} if "text" in part else part
        for place, part in enumerate(parts)
    ]
    return message | {"content": marked}


def plain_message(message: Message) -> Message:
    """A copy of the message whose content is one string, with parts joined by newlines."""
    content = message.get("content", "")
    text = (
        content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
    )
    return message | {"content": text}


if __name__ == "__main__":
    run_fork_server(CPU_S, _render)
