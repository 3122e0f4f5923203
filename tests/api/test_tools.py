"""Tool calls and reasoning through the official client: first read from a script, then forced."""

import json
import random
from itertools import pairwise

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from cluster.generation.events import collect
from cluster.text.output_parser import OutputFormat, OutputParser
from cluster.text.tool_formats import detect_format
from cluster.text.tools import CallReader, Tool
from tests.api.dialects import FAMILIES, TOOLS, WEATHER, marked_up
from tests.api.engineless import ScriptedEngines
from tests.api.rayless import with_ranks

ASK = [{"role": "user", "content": "Hi"}]
TEXTS = ["Oslo", "1", "true", "", 'a "b" \\', "東京 🌟", "two\nlines", "{}", "; ]", "<b>"]


def ask(client, **fields):
    return client.openai.chat.completions.create(
        **{"model": "base", "messages": ASK, "seed": 1} | fields
    )


def summary(choice, read=json.loads):
    """A choice's reasoning, content, calls and finish."""
    message, calls = choice.message, choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    return (
        getattr(message, "reasoning_content", ""),
        message.content or "",
        [(call.function.name, read(call.function.arguments)) for call in calls],
        choice.finish_reason,
    )


def joined(chunks):
    """The choice that the official client makes of a stream."""
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def both_ways(client, **fields):
    found = summary(ask(client, **fields).choices[0])
    assert summary(joined(ask(client, stream=True, **fields))) == found
    return found


@pytest.fixture
def scripted(application, zoo, tmp_path):
    def start(family, **settings):
        model, tokenizer = marked_up(zoo.model("llama"), family, tmp_path / family)
        client = application(model, engines := ScriptedEngines(), **settings)

        def hear(text, way=both_ways, **fields):
            engines.script = tokenizer.encode(text)
            return way(client, **fields)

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
        ("qwen3", '<tool_call>\n{"name": "weather", "argum'),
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
    ("family", "text", "arguments"),
    [
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"ci', '{"ci'),
        ("qwen3", CALL.replace("Oslo", "\\ud800"), '{"city": "\\ud800"}'),
        ("qwen3", CALL.replace('"Oslo"', "NaN"), '{"city": NaN}'),
        ("qwen3.5", "<tool_call>\n<function=weather>\n<parameter=city>\nOs", '{"city": "'),
        ("qwen3", f"Maybe {CALL}?</think>No.", '{"city": "Oslo"}'),
    ],
)
def test_a_call_that_goes_wrong_after_its_name(scripted, family, text, arguments):
    """A whole answer gives it as text. A stream has sent its name, and cannot take that back."""
    hear = scripted(family)
    assert summary(hear(text, ask, tools=TOOLS).choices[0]) == ("", text, [], "stop")
    streamed = joined(hear(text, ask, tools=TOOLS, stream=True))
    assert summary(streamed, read=str)[2] == [("weather", arguments)]


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_are_sent_before_the_call_ends(scripted, family):
    calls = [("weather", {"city": "Llanfair " * 40})]
    text = FAMILIES[family].write(calls)
    chunks = list((hear := scripted(family))(text, ask, tools=TOOLS, stream=True))
    first, *others = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert (first.index, first.type, first.function.name) == (0, "function", "weather")
    assert {(call.index, call.id, call.function.name) for call in others} <= {(0, None, None)}
    assert summary(joined(chunks)) == ("", "", calls, "tool_calls")
    cut = joined(hear(text, ask, tools=TOOLS, stream=True, max_tokens=200))
    ((name, arguments),) = summary(cut, read=str)[2]
    assert (name, cut.finish_reason) == ("weather", "length")
    assert len(arguments) > 100
    assert json.dumps(calls[0][1]).startswith(arguments)


@pytest.mark.parametrize("family", FAMILIES)
def test_where_the_output_is_cut_into_pieces_changes_nothing(family):
    form = detect_format(FAMILIES[family].mentioned + str(FAMILIES[family].markers))
    reader = CallReader(form, [Tool("weather", WEATHER), Tool("clock.now", {})])
    for seed in range(300):
        draw = random.Random(seed)
        options = [
            ("weather", {"city": draw.choice(TEXTS) * draw.randint(1, 4), "days": 3}),
            ("weather", {"extra": {"list": [1.5, None, "}"]}, "city": draw.choice(TEXTS)}),
            ("clock.now", {}),
        ]
        calls = draw.choices(options, k=draw.randint(1, 3))
        thought = draw.choice(["", "Hm <"])
        said = "" if family == "llama3" else draw.choice(["", "I'll look <it> [up]. é"])
        text = f"<think>{thought}</think>\n" * bool(thought) + said + FAMILIES[family].write(calls)
        cuts = sorted(draw.sample(range(len(text)), draw.randrange(len(text))))
        parser = OutputParser(OutputFormat("maybe", reader))
        events = [e for a, b in pairwise([0, *cuts, None]) for e in parser.push(text[a:b], None)]
        found = collect(events + parser.push("", "stop"))
        arguments = map(json.loads, found.call_arguments.values())
        names = (start.name for start in found.call_starts.values())
        assert list(zip(names, arguments, strict=True)) == calls, seed
        assert (found.reasoning, found.text) == (thought, said), seed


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
