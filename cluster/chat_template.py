"""Chat templates: each is a program, so it is rendered in a sandbox."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jinja2 import Environment
from transformers.utils.chat_template_utils import render_jinja_template

from cluster.sandbox import LimitError, Sandbox, answer_calls

GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")  # transformers' own extension
MARK = re.compile(r"polyrank-mark-\d+\.")  # stands for a part's text, to see where that goes
PRINTED_MARK = re.compile(r"'text': 'polyrank-mark-")
CPU_S = 2
LONGEST_PROMPT = 64 << 20  # characters

RENDERERS = Sandbox("cluster.chat_template")

Message = dict[str, Any]


def check_template(template: str) -> None:
    """Raises `jinja2.TemplateSyntaxError`."""
    Environment(extensions=["jinja2.ext.loopcontrols"]).parse(GENERATION_TAG.sub("", template))


def render(template: str, messages: list[Message], variables: Mapping[str, Any]) -> str:
    """What `apply_chat_template` gives. Raises `ValueError` if the template fails."""
    try:
        return str(RENDERERS.call("_render", template, messages, variables))
    except LimitError:
        raise ValueError(
            f"the chat template takes more than {CPU_S} s, or too much memory, on these messages"
        ) from None


# The rest runs in the sandbox.


def _render(template: str, messages: list[Message], variables: dict[str, Any]) -> str:
    """A template gets the messages as they were sent, unless it can read only plain text."""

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

    if (plain := list(map(_plain, messages))) == messages:
        return apply(messages)
    with suppress(ValueError):
        # A template that expects text may also print a list as Python does, or leave it out.
        probe = [_marked(message, index) for index, message in enumerate(messages)]
        shown, expected = apply(probe), list[str]()
        with suppress(ValueError):
            expected = MARK.findall(apply(list(map(_plain, probe))))
        if not PRINTED_MARK.search(shown) and set(MARK.findall(shown)) >= set(expected):
            return apply(messages)
    return apply(plain)


def _marked(message: Message, index: int) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": [part | {"text": f"polyrank-mark-{index}."} for part in parts]}


def _plain(message: Message) -> Message:
    content = message.get("content", "")
    text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    return message | {"content": text}


if __name__ == "__main__":
    answer_calls(CPU_S, _render)
