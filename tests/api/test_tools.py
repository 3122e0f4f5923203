"""Tool calls and reasoning through the official client: first read from a script, then forced."""

import json
import random

import jsonschema
import openai
import pytest

from tests.api.dialects import FAMILIES, TOOLS, WEATHER, marked_up
from tests.api.engineless import ScriptedEngines
from tests.api.rayless import with_ranks

ASK = [{"role": "user", "content": "Hi"}]
TEXTS = ["Oslo", "1", "true", "", 'a "b" \\', "東京 🌟", "two\nlines", "{}", "; ]", "<b>"]


def both_ways(client, **fields):
    """A choice's reasoning, content, calls and finish, which a stream must give too."""
    fields = {"model": "base", "messages": ASK, "seed": 1} | fields
    (whole,) = client.openai.chat.completions.create(**fields).choices
    chunks = client.openai.chat.completions.create(**fields, stream=True)
    choices = [chunk.choices[0] for chunk in chunks]

    def joined(messages, finish):
        calls = [call for message in messages for call in message.tool_calls or []]
        assert len({call.id for call in calls}) == len(calls)
        return (
            "".join(getattr(message, "reasoning_content", "") for message in messages),
            "".join(message.content or "" for message in messages),
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            finish,
        )

    found = joined([whole.message], whole.finish_reason)
    assert joined([choice.delta for choice in choices], choices[-1].finish_reason) == found
    return found


@pytest.fixture
def scripted(application, zoo, tmp_path):
    def start(family, **settings):
        model, tokenizer = marked_up(zoo.model("llama"), family, tmp_path / family)
        client = application(model, engines := ScriptedEngines(), **settings)

        def hear(text, **fields):
            engines.script = tokenizer.encode(text)
            return both_ways(client, **fields)

        hear.prompt = lambda: tokenizer.decode(engines.requests[-1].prompt)
        return hear

    return start


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_are_read_as_they_were_written(scripted, family):
    hear = scripted(family)
    for seed in range(12):
        draw = random.Random(seed)
        options = [
            ("weather", {"city": draw.choice(TEXTS), "days": draw.randrange(9)}),
            ("weather", {"city": draw.choice(TEXTS), "extra": {"list": [1.5, None, False]}}),
            ("clock.now", {}),
        ]
        calls = draw.choices(options, k=draw.randint(1, 3))
        said = "" if family == "llama3" else draw.choice(["", "I'll look <it> [up]. é"])
        text = said + FAMILIES[family].write(calls)
        assert hear(text, tools=TOOLS) == ("", said, calls, "tool_calls"), seed
    assert hear(text, tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]
    assert hear(text, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"ci'),
        ("qwen3", '<tool_call>{"name": "weather", "arguments": {"city": "\\ud800"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
        ("qwen3.5", "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
        ("qwen3", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
        ("qwen3", "<function=unknown>\n</function>"),
        ("hermes", '<think><tool_call>{"name": "clock.now"}</tool_call>?</think>No.'),
        ("hermes", "  a <tool and <tool_ca"),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"answer": 42}'),
        ("llama3", "[" * 3000),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_call_stays_text(scripted, family, text):
    assert scripted(family)(text, tools=TOOLS) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"enum": ["1", "2"]}, "1"), ({"enum": [1, 2]}, 1), ({"$ref": "#/$defs/zip"}, "1"),
        ({"oneOf": [{"const": "1"}]}, "1"), ({"type": ["string", "null"]}, None),
        ({"$ref": "#/properties/z"}, 1),
    ],
)  # fmt: skip
def test_the_schema_types_an_unquoted_argument(scripted, schema, value):
    parameters = {"properties": {"z": schema}, "$defs": {"zip": {"type": "string"}}}
    tools, calls = [{"function": {"name": "f", "parameters": parameters}}], [("f", {"z": value})]
    assert scripted("qwen3.5")(FAMILIES["qwen3.5"].write(calls), tools=tools)[2] == calls


def test_the_template_is_given_the_tools_and_earlier_calls(scripted):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        *ASK,
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    (hear := scripted("qwen3"))("Wet.", tools=TOOLS, messages=messages)
    turns = "<s>user Hi</s><s>assistant  Oslo</s><s>tool Rain</s><s>assistant"
    assert hear.prompt() == json.dumps(TOOLS) + turns


def test_reasoning_is_split_from_the_answer(scripted):
    hear, begun = scripted("qwen3"), {"chat_template_kwargs": {"opening": "<think>\n"}}
    assert hear("<think>é < 2</think>\n\nYes") == ("é < 2", "Yes", [], "stop")
    assert hear("So</think>\nYes </think>", extra_body=begun)[:2] == ("So", "Yes </think>")
    prefilled = {"messages": [*ASK, {"role": "assistant", "content": "<think>First,"}]}
    prefilled["extra_body"] = {"continue_final_message": True}
    assert hear(" so</think>Yes", **prefilled)[:2] == (" so", "Yes")
    assert hear("<think>cut sho")[:2] == ("cut sho", "")
    assert hear("Plain <think>")[:2] == ("", "Plain <think>")
    text = f"<think>{FAMILIES['qwen3'].write([('weather', {})])}</think>"
    assert hear(text, tools=TOOLS)[2] == []  # it only thought of calling
    assert hear(text, extra_body={"separate_reasoning": False})[:2] == ("", text)
    calls = [("clock.now", {})]
    text = "<think>Hm</think>\n\n" + FAMILIES["qwen3"].write(calls)
    assert hear(text, tools=TOOLS) == ("Hm", "", calls, "tool_calls")


CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
OSLO = ("weather", {"city": "Oslo"})
XML = "<function=weather>\n<parameter=city>\nOslo\n<parameter=days>\n3\n</parameter>\n</function>"
AS_TEXT = json.dumps({"name": "weather", "arguments": json.dumps(OSLO[1])})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<think>Ask.{CALL}", ("Ask.", "", [OSLO])),
        (f"<think>Maybe {CALL}?</think>No.", (f"Maybe {CALL}?", "No.", [])),
        (f"<think>Maybe {CALL}?</think>{CALL}", (f"Maybe {CALL}?", "", [OSLO])),
        (f"{CALL}Asked.", ("", "Asked.", [OSLO])),
        (f"One.{CALL}<think>More.</think>Two.{CALL}", ("More.", "One.Two.", [OSLO] * 2)),
        (f"<tool_call>{AS_TEXT}</tool_call>", ("", "", [OSLO])),
        (f"<think>Use <tool_call> tags.{CALL}", ("Use <tool_call> tags.", "", [OSLO])),
        (f"Maybe {CALL}?</think>No.", ("", f"Maybe {CALL}?</think>No.", [])),
        (CALL + '{"name": "Bob"}', ("", '{"name": "Bob"}', [OSLO])),
        (CALL.replace('"', "'"), ("", "", [OSLO])),
        (CALL.replace("arguments", "args"), ("", "", [OSLO])),
        (CALL.replace("Oslo", "a\nb"), ("", "", [("weather", {"city": "a\nb"})])),
        (CALL.replace('{"city": "Oslo"}', "null"), ("", "", [("weather", {})])),
        (f"So.{XML}", ("", "So.", [("weather", {"city": "Oslo", "days": 3})])),
    ],
)
def test_calls_thoughts_and_words_in_any_order(scripted, text, expected):
    assert scripted("qwen3")(text, tools=TOOLS)[:3] == expected


@pytest.mark.parametrize(
    ("written", "value"),
    [("['a']", ["a"]), ("{'b': None}", {"b": None}), ("True", True), ("[a]", "[a]")],
)
def test_an_unquoted_argument_as_a_template_prints_it(scripted, written, value):
    text = f"<tool_call>\n<function=f>\n<parameter=z>\n{written}\n</parameter>\n</function>"
    tools = [{"function": {"name": "f", "parameters": {"properties": {"z": {}}}}}]
    assert scripted("qwen3.5")(text + "\n</tool_call>", tools=tools)[2] == [("f", {"z": value})]


def test_the_flags_win_over_the_template(scripted):
    hear = scripted("hermes", tool_call_parser="llama3_json", reasoning_parser="qwen3")
    calls = [("clock.now", {})]
    text = "<think>a</think>" + FAMILIES["llama3"].write(calls)
    assert hear(text, tools=TOOLS) == ("a", "", calls, "tool_calls")


def test_tools_that_the_model_would_never_see_are_refused(application, zoo):
    with pytest.raises(openai.BadRequestError, match="does not show tools"):
        both_ways(application(zoo.model("llama")), tools=TOOLS)


@pytest.mark.parametrize("family", ["hermes", "qwen3.5", "llama3", "mistral"])
def test_a_random_model_can_be_made_to_call(zoo, tmp_path, family):
    model, tokenizer = marked_up(zoo.model("llama"), family, tmp_path / "model")
    # Left alone, a random model would think or call until its tokens ran out.
    ending = dict.fromkeys(tokenizer.encode("</s>]"), 8)
    thinking = dict.fromkeys(tokenizer.encode("</think>"), 8) if family == "qwen3.5" else {}
    fields = {"tools": TOOLS, "max_tokens": 600, "logit_bias": ending | thinking}
    named = {"type": "function", "function": {"name": "weather"}}
    with with_ranks(model) as client:
        for seed, choice in enumerate(["required", "required", "required", named]):
            extra = {"chat_template_kwargs": {"opening": "<think>" * (seed % 2)}}
            _, content, calls, finish = both_ways(
                client, tool_choice=choice, seed=seed, extra_body=extra, **fields
            )
            assert (content, finish) == ("", "tool_calls")
            for name, arguments in calls:
                schema = {"weather": WEATHER, "clock.now": {"const": {}}}[name]
                jsonschema.validate(arguments, schema)
        assert [name for name, _ in calls] == ["weather"]
        # With a format beside its tools, it is still free to answer.
        form = {"type": "json_schema", "json_schema": {"schema": {"const": {"answer": 1}}}}
        fields["logit_bias"] = dict.fromkeys(tokenizer.encode("{"), 100)
        assert json.loads(both_ways(client, response_format=form, **fields)[1]) == {"answer": 1}
