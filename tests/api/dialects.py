"""Tiny models that are marked up as each family is, and how each family writes a call."""

import json
import shutil
from functools import partial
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
DEEPSEEK = CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END = tuple(
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)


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


def _harmony(calls, header="<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"):
    return "<|call|><|start|>assistant".join(header.format(n) + _dumps(own) for n, own in calls)


def _gemma(calls):
    def literal(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{literal(own)}" for key, own in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(literal, value)) + "]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else _dumps(value)

    return "".join(f"<|tool_call>call:{name}{literal(own)}<tool_call|>" for name, own in calls)


def _glm(calls, gap=""):
    def elements(arguments):
        for key, value in arguments.items():
            yield f"<arg_key>{key}</arg_key>"
            yield f"<arg_value>{value if isinstance(value, str) else _dumps(value)}</arg_value>"

    return gap.join(gap.join([f"<tool_call>{n}", *elements(a), "</tool_call>"]) for n, a in calls)


def _deepseek(calls, body="{}" + SEP + "{}", gap=""):
    bodies = gap.join(CALL_BEGIN + body.format(n, _dumps(own)) + CALL_END for n, own in calls)
    return CALLS_BEGIN + bodies + CALLS_END


def _python(calls, literal=_dumps):
    lines = (f"{n}({', '.join(f'{k}={literal(v)}' for k, v in own.items())})" for n, own in calls)
    return "<function_calls>" + "\n".join(lines) + "</function_calls>"


def _listed(calls, around):
    return around.format(_dumps([{"name": name, "arguments": own} for name, own in calls]))


class Family(NamedTuple):
    write: object
    markers: tuple  # those that are tokens
    special: bool = False
    mentioned: str = ""  # in the template alone
    thought: str = "<think>{}</think>"
    answer: str = "{}"  # the words after a thought, if no call follows
    preamble: str = "{}"  # the words before a call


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
HARMONY = Family(
    _harmony,
    tuple(f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end", "call")),
    special=True,
    thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    answer="<|channel|>final<|message|>{}",
    preamble="<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
)
GLM = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
OLMO = ("<function_calls>", "</function_calls>")
# Each of these is tested with its own form of thought.
THINKERS = {
    "gpt-oss": HARMONY,
    "gpt-oss-role": HARMONY._replace(
        write=partial(_harmony, header=" to=functions.{}<|channel|>commentary json<|message|>")
    ),
    "gemma4": Family(
        _gemma,
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        special=True,
        thought="<|channel>thought\n{}<channel|>",
    ),
    "glm4.5": Family(partial(_glm, gap="\n"), GLM + THINKING, thought="\n<think>{}</think>\n"),
    "glm4.7": Family(_glm, GLM + THINKING),
    "deepseek-r1": Family(
        partial(_deepseek, body="function" + SEP + "{}\n```json\n{}\n```", gap="\n"),
        DEEPSEEK + THINKING,
        mentioned=f"call['type'] + '{SEP}'",
    ),
    "deepseek-v3.1": Family(_deepseek, DEEPSEEK + THINKING),
    "ministral3": Family(
        _mistral, ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"), True, "", "[THINK]{}[/THINK]"
    ),
    "olmo3": Family(_python, OLMO, mentioned="<think>"),
    "olmo3-repr": Family(partial(_python, literal=repr), OLMO, mentioned="<think>"),
    "granite3.3": Family(
        partial(_listed, around="<|tool_call|>{}"),
        ("<|tool_call|>",),
        special=True,
        mentioned="<think></think> <response></response>",
        answer="<response>{}</response>",
    ),
    "granite3.2": Family(
        partial(_listed, around="<|tool_call|>{}"),
        ("<|tool_call|>",),
        special=True,
        mentioned="Here is my response:",
        thought="Here is my thought process:{}Here is my response:",
    ),
    "smollm3": FAMILIES["qwen3"],  # and Granite 4, and Qwen3-Next
    "nemotron3": FAMILIES["qwen3.5"],  # and Qwen3.5-MoE
    "nemotron": Family(
        partial(_listed, around="<TOOLCALL>{}</TOOLCALL>"), (), mentioned="<TOOLCALL> </think>"
    ),
}


def marked_up(model, name, folder, template=TEMPLATE, eos_token=None):
    """A copy of a model with a family's tokens and template, and its tokenizer."""
    family, tokenizer = (FAMILIES | THINKERS)[name], byte_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=family.special) for text in family.markers])
    tokenizer.chat_template = template.replace("MARKERS", family.mentioned + str(family.markers))
    tokenizer.eos_token = eos_token or tokenizer.eos_token
    shutil.copytree(model, folder)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    return folder, tokenizer
