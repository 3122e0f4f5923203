"""Tiny models that are marked up as each family is, and how each family writes a call."""

import json
import shutil
from typing import NamedTuple

from tokenizers import AddedToken

from tests.tiny import byte_tokenizer

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock.now"}},
]
TEMPLATE = """{# MARKERS #}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}<s>{{ m.role }} {{ m.content }}
{%- for call in m.tool_calls or [] %} {{ call.function.arguments.city }}{% endfor %}</s>
{%- endfor %}<s>assistant{{ opening }}"""


def _dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _hermes(calls):
    bodies = [_dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def _xml(calls):
    def parameters(arguments):
        texts = {key: v if isinstance(v, str) else _dumps(v) for key, v in arguments.items()}
        return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())

    return "\n".join(
        f"<tool_call>\n<function={name}>\n{parameters(arguments)}</function>\n</tool_call>"
        for name, arguments in calls
    )


def _llama(calls):
    return "; ".join(_dumps({"name": name, "parameters": arguments}) for name, arguments in calls)


def _mistral_list(calls):
    return "[TOOL_CALLS] " + _dumps([{"name": name, "arguments": own} for name, own in calls])


def _mistral(calls):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{_dumps(arguments)}" for name, arguments in calls)


class Family(NamedTuple):
    write: object
    markers: tuple  # those that are tokens
    special: bool = False
    mentioned: str = ""  # in the template alone


THINKING = ("<think>", "</think>")
FAMILIES = {
    "hermes": Family(_hermes, (), mentioned="<tool_call>"),
    "qwen3": Family(_hermes, ("<tool_call>", "</tool_call>", *THINKING)),
    "qwen3.5": Family(_xml, ("<tool_call>", "</tool_call>", *THINKING)),
    "llama3": Family(_llama, ("<|python_tag|>",), special=True),
    "llama3-tagged": Family(lambda c: "<|python_tag|>" + _llama(c), ("<|python_tag|>",), True),
    "mistral-list": Family(_mistral_list, ("[TOOL_CALLS]",), special=True),
    "mistral": Family(_mistral, ("[TOOL_CALLS]", "[ARGS]"), special=True),
}


def marked_up(model, name, folder):
    """A copy of a model with a family's tokens and template, and its tokenizer."""
    family, tokenizer = FAMILIES[name], byte_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=family.special) for text in family.markers])
    tokenizer.chat_template = TEMPLATE.replace("MARKERS", family.mentioned + str(family.markers))
    shutil.copytree(model, folder)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    return folder, tokenizer
