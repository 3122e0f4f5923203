"""What only gpt-oss's format has: messages with headers, and a template that takes few shapes."""

import json

import openai
import pytest

from tests.api.dialects import TOOLS
from tests.api.test_formats import OSLO, every_way, parsed, parser_for, written
from tests.api.test_formats import serve as serve
from tests.api.test_tools import ASK

NEXT = "<|end|><|start|>assistant"
ARGUMENTS = json.dumps(OSLO[1])
# Like gpt-oss's, it shows one instruction and one call a message, and names results by position.
TEMPLATE = """{# MARKERS #}{{ reasoning_effort }};
{%- for tool in tools or [] %}{{ tool.function.description + tool.function.name }};{% endfor %}
{%- if messages[0].role in ["system", "developer"] %}{{ messages[0].content }};{% endif %}
{%- set last = namespace() %}
{%- for m in messages %}
{%- if m.tool_calls %}
{%- if m.content and m.thinking %}{{ raise_exception("not both") }}{% endif %}
{%- set last.name = m.tool_calls[0].function.name %}
{{- m.thinking }}>{{ last.name }}{{ m.tool_calls[0].function.arguments | tojson }};
{%- elif m.role == "tool" %}{{ last.name }}={{ m.content }};
{%- elif m.role == "assistant" %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
{%- elif m.role == "user" %}{{ m.content }};{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<|channel|>analysis to=functions.weather code<|message|> {ARGUMENTS}<|call|>",
         ("", "", [OSLO])),
        (f"<|channel|>commentary to=weather<|constrain|>json<|message|>{ARGUMENTS}\n",
         ("", "", [OSLO])),
        ("<|channel|>analysis to=python<|message|>{1}<|call|>", ("{1}", "", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", ("", "{}", [])),
        (f"<|channel|>analysis<|message|>a{NEXT}<|channel|>analysis<|message|>b<|end|>"
         f"<|channel|>commentary<|message|>c{NEXT}<|channel|>final<|message|>d<|end|>",
         ("a\nb", "c\nd", [])),
        (f"<|channel|>analysis<|message|>a{NEXT}", ("a", "", [])),
    ],
)  # fmt: skip
def test_messages_go_by_their_headers(text, expected):
    assert every_way("gpt-oss", text) == expected


def test_a_header_that_is_cut_off_is_not_content():
    text = f"<|channel|>analysis<|message|>a{NEXT}<|channel|>fin"
    assert parsed(parser_for("gpt-oss"), text, finish="length") == ("a", "", [])


def test_a_template_may_open_the_first_message():
    prompt = "<|start|>assistant<|channel|>analysis<|message|>"
    text = f"Hm{NEXT}<|channel|>final<|message|>So"
    assert every_way("gpt-oss", text, prompt=prompt) == ("Hm", "So", [])


def test_a_call_ends_the_turn_and_the_end_of_a_message_does_not(serve):
    hear = serve("gpt-oss", eos_token="<|end|>")
    assert hear(written("gpt-oss", "Hm", "So", [])) == ("Hm", "So", [], "stop")
    assert hear.requests[-1].sampling.stop_tokens == {*hear.tokenizer.encode("</s><|call|>")}
    hear("", extra_body={"ignore_eos": True, "stop_token_ids": [7]})
    assert hear.requests[-1].sampling.stop_tokens == {7}


def test_request_options(serve):
    hear, text = serve("gpt-oss", template=TEMPLATE), written("gpt-oss", "Hm", "So", [])
    assert hear(text, extra_body={"separate_reasoning": False})[:2] == ("", "<think>Hm</think>So")
    call = written("gpt-oss", "", "", [OSLO])
    assert hear(call, tools=TOOLS, tool_choice="none") == ("", call, [], "stop")
    call = written("gpt-oss-role", "Hm", "", [OSLO])
    assert hear(call, tools=TOOLS, tool_choice="required") == ("Hm", "", [OSLO], "tool_calls")
    with pytest.raises(openai.BadRequestError, match="a tool named 'a b'"):
        hear("", tools=[{"function": {"name": "a b"}}], tool_choice="required")

    prefilled = {"messages": [*ASK, {"role": "assistant", "content": "It is"}]}
    prefilled["extra_body"] = {"continue_final_message": True}
    assert hear("to=be", **prefilled)[:2] == ("", "to=be")
    assert hear("", tools=TOOLS[1:], tool_choice="required", **prefilled)[2] == [("clock.now", {})]
    prefilled["extra_body"]["guided_choice"] = [" so"]
    assert hear("", **prefilled)[:2] == ("", " so")
    opening = [{"role": "user", "content": "<|start|>assistant<|channel|>analysis<|message|>"}]
    assert hear(text, messages=opening)[:2] == ("Hm", "So")


def test_the_template_is_shown_all_of_the_conversation(serve):
    calls = [
        {"id": "a", "function": {"name": "weather", "arguments": ARGUMENTS}},
        {"id": "b", "function": {"name": "clock.now", "arguments": "{}"}},
    ]
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        *ASK,
        {"role": "assistant", "reasoning": "Hm", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "Noon"},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    hear = serve("gpt-oss", template=TEMPLATE)
    hear("", tools=TOOLS, messages=messages, reasoning_effort="minimal")
    assert hear.tokenizer.decode(hear.requests[-1].prompt).split(";") == [
        "low", "weather", "clock.now", "Be kind.\n\nBe brief.", "Hi",
        f"Hm\nWait.>weather{ARGUMENTS}", "weather=Rain", ">clock.now{}", "clock.now=Noon",
        "<|start|>assistant",
    ]  # fmt: skip
