"""Each family's calls and thoughts: in pieces, through the official client, and under a grammar."""

import json
import random
from itertools import pairwise
from typing import get_args

import jsonschema
import pytest

from cluster.config import Parsers
from cluster.generation.events import collect
from cluster.generation.output_format import answer_format
from cluster.generation.request import GenerationRequest
from cluster.text import thought_formats, tool_formats
from cluster.text.chat import Conversation
from cluster.text.tools import Tool
from deploy.config.settings import ReasoningParser, ToolCallParser
from tests.api.dialects import CALL_BEGIN, CALLS_BEGIN, SEP, THINKERS, TOOLS, WEATHER, marked_up
from tests.api.engineless import ScriptedEngines
from tests.api.test_tools import ASK, TEXTS, ask, both_ways, summary

OSLO = ("weather", {"city": "Oslo"})
OPENINGS = [form.opening for form in tool_formats.FORMATS]
HARD_TEXTS = [*TEXTS, "it's", '"', "''", "a=(1), b:", "```", "<|end|>", "\x00\t\x7f\U000e0001", " "]


def parser_for(name, prompt="", flags=("auto", "auto")):
    family, chat = THINKERS.get(name), Conversation(ASK)
    template = "tools" + (family.mentioned + str(family.markers) if family else "")
    tools = [Tool("weather", WEATHER), Tool("clock.now", {})]
    request = GenerationRequest(id="", model="", prompts=[chat], tools=tools)
    return answer_format(request, chat, prompt, template, Parsers(*flags)).parser()


def parsed(parser, text, cuts=None, read=json.loads, finish="stop"):
    """The reasoning, content and calls of a whole answer, or of a stream if there are `cuts`."""
    events = []
    if cuts is not None:
        events = [e for a, b in pairwise([0, *cuts, None]) for e in parser.push(text[a:b], None)]
    found = collect(events + parser.push(text if cuts is None else "", finish))
    calls = [(own.name, read(found.call_arguments[i])) for i, own in found.call_starts.items()]
    return found.reasoning, found.text, calls


def every_way(name, text, **options):
    found = parsed(parser_for(name, **options), text)
    assert parsed(parser_for(name, **options), text, range(len(text))) == found
    return found


def written(name, thought, said, calls):
    family = THINKERS[name]
    words = (family.preamble if calls else family.answer).format(said) * bool(said)
    return (
        family.thought.format(thought) * bool(thought) + words + family.write(calls) * bool(calls)
    )


@pytest.mark.parametrize("name", THINKERS)
def test_where_the_output_is_cut_into_pieces_changes_nothing(name):
    for seed in range(80):
        draw = random.Random(seed)
        text = "".join(draw.choices(HARD_TEXTS, k=draw.randint(1, 3)))
        options = [
            ("weather", {"city": text, "days": 3}),
            ("weather", {"extra": {"a b": [-1.5e-9, None, False, {}, [text]]}, "city": "1"}),
            ("clock.now", {}),
        ]
        calls = draw.choices(options, k=draw.randint(0, 3))
        said = draw.choice(["", "I'll look <it> [up] (now). <|é"])
        thought = draw.choice(["", "Hm <"]) if calls else "So <|end|> ends it."
        output = written(name, thought, said, calls)
        cuts = sorted(draw.sample(range(len(output)), draw.randrange(len(output))))
        assert parsed(parser_for(name), output, cuts) == (thought, said, calls), seed
        assert parsed(parser_for(name), output) == (thought, said, calls), seed


@pytest.mark.parametrize("name", THINKERS)
def test_damaged_output_streams_the_same_however_it_is_cut(name):
    sound = written(name, "Hm", "So", [("weather", {"city": "a", "x": [1]}), OSLO])
    for seed in range(60):
        draw = random.Random(seed)
        a, b, c = (draw.randrange(len(sound)) for _ in range(3))
        text = sound[:a] + sound[b : b + 20] + sound[c:]
        cuts = sorted(draw.sample(range(len(text)), len(text) // 3))
        at_once = parsed(parser_for(name), text, [], str)
        assert parsed(parser_for(name), text, cuts, str) == at_once, seed
        parsed(parser_for(name), text)  # a whole answer has only calls whose arguments are JSON


@pytest.mark.parametrize("name", THINKERS)
def test_a_call_that_is_cut_off_has_been_streamed_or_is_text(name):
    arguments = {"city": "Llanfair " * 40}
    text = written(name, "", "", [("weather", arguments)])[:300]
    assert parsed(parser_for(name), text, finish="length") == ("", text, [])
    ((called, begun),) = parsed(parser_for(name), text, [99], str, "length")[2]
    assert (called, len(begun) > 200) == ("weather", True)
    assert json.dumps(arguments).startswith(begun)


@pytest.mark.parametrize("name", [name for name in THINKERS if "gpt-oss" not in name])
def test_words_may_follow_a_call_and_a_call_may_end_a_thought(name):
    family = THINKERS[name]
    assert every_way(name, family.write([OSLO]) + "Asked.") == ("", "Asked.", [OSLO])
    assert every_way(name, family.thought.format(family.write([OSLO])))[1:] == ("", [])
    opening = family.thought.partition("{}")[0]
    assert every_way(name, f"{opening}Ask.{family.write([OSLO])}") == ("Ask.", "", [OSLO])
    assert every_way(name, family.thought.format("Hm")[len(opening) :], prompt=opening)[0] == "Hm"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("olmo3", '<function_calls>weather("Oslo")</function_calls>'),
        ("olmo3", "<function_calls>weather(city=oslo)</function_calls>"),
        ("olmo3", "<function_calls>weather(days=len([1]))</function_calls>"),
        ("olmo3", "<function_calls>weather(days=[1)]</function_calls>"),
        ("olmo3", 'Call weather(city="Oslo").'),
        ("gemma4", "<|tool_call>call:weather{days:NaN}<tool_call|>"),
        ("gemma4", "<|tool_call>call:weather{days:" + "[" * 3000),
        ("glm4.7", "<tool_call>weather<arg_key>city</arg_key></tool_call>"),
        ("glm4.7", "<tool_call>is a tag</tool_call>"),
        ("deepseek-v3.1", f"{CALLS_BEGIN}{CALL_BEGIN}weather{SEP}[1]"),
        ("granite3.3", "<response>No thought came first.</response>"),
        ("gpt-oss", "<|channel|>commentary to=functions.weather<|message|>Oslo"),
        ("gpt-oss", '<|channel|>commentary to=functions.weather<|message|>{"city": NaN}'),
        ("gpt-oss", "Words with no header."),
    ],
    ids=lambda value: value[-20:],
)
def test_what_is_no_call_stays_text(name, text):
    assert parsed(parser_for(name), text) == ("", text, [])


def test_python_literals():
    text = '''<function_calls>f(a=(1, True,), b="""x"y\n""", c='\\x41\\d\\'', )</function_calls>'''
    assert every_way("olmo3", text)[2] == [("f", {"a": [1, True], "b": 'x"y\n', "c": "A\\d'"})]


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (("openai", "auto"), "gpt-oss"), (("auto", "openai_gptoss"), "gpt-oss"),
        (("gemma4", "gemma4"), "gemma4"), (("glm45", "think"), "glm4.5"),
        (("deepseek_v3", "think"), "deepseek-r1"), (("deepseek_v31", "think"), "deepseek-v3.1"),
        (("mistral", "mistral"), "ministral3"), (("olmo3", "think"), "olmo3"),
        (("granite", "granite"), "granite3.3"), (("nemotron_json", "think"), "nemotron"),
    ],
)  # fmt: skip
def test_the_flags_need_no_help_from_the_template(flags, name):
    assert every_way("", written(name, "Hm", "", [OSLO]), flags=flags) == ("Hm", "", [OSLO])


def test_every_format_has_a_flag():
    calls, thoughts = ({own.parser for own in m.FORMATS} for m in (tool_formats, thought_formats))
    assert set(get_args(ToolCallParser)) == calls | {"auto", "openai"}
    assert set(get_args(ReasoningParser)) == thoughts | {"auto", "none", "openai_gptoss"}


class GrammarEngines(ScriptedEngines):
    """They check that a grammar allows the script, and go on with any tokens that it allows."""

    draw, endings = random.Random(0), ()

    async def generate(self, request):
        if request.constraint:
            matcher, tokens = request.constraint.matcher(frozenset([1])), []
            while tokens[-1:] != [1]:
                mask = int.from_bytes(matcher.advance(tokens[-1:]), "little")
                allowed = [token for token in range(mask.bit_length()) if mask >> token & 1]
                if len(tokens) < len(self.script):
                    assert self.script[len(tokens)] in allowed, len(tokens)
                    allowed = [self.script[len(tokens)]]
                endings = [token for token in allowed if token in self.endings]
                tokens.append(1 if 1 in allowed else self.draw.choice(endings or allowed))
            self.script = tokens[:-1]
        async for output in super().generate(request):
            yield output


@pytest.fixture
def serve(application, zoo, tmp_path):
    def start(name, **markup):
        model, tokenizer = marked_up(zoo.model("llama"), name, tmp_path / name, **markup)
        client = application(model, engines := GrammarEngines())
        engines.draw, engines.endings = random.Random(0), tokenizer.encode('"]')

        def hear(text, is_streamed_too=False, **fields):
            engines.script = tokenizer.encode(text)
            if is_streamed_too:
                return both_ways(client, **fields)
            return summary(ask(client, **fields).choices[0])

        hear.tokenizer, hear.requests = tokenizer, engines.requests
        return hear

    return start


@pytest.mark.parametrize("name", [n for n in THINKERS if not n.endswith(("role", "repr", "4.7"))])
def test_through_the_api_free_and_under_a_grammar(serve, name):
    hear, family = serve(name), THINKERS[name]
    text = written(name, "Hm", "So", [OSLO])
    assert hear(text, True, tools=TOOLS) == ("Hm", "So", [OSLO], "tool_calls")

    thought = family.thought.format("Hm")
    reasoning, content, calls, finish = hear(thought, tools=TOOLS, tool_choice="required")
    assert (reasoning, content, finish) == ("Hm", "", "tool_calls")
    for called, arguments in calls:
        jsonschema.validate(arguments, {"weather": WEATHER, "clock.now": {"const": {}}}[called])

    strict = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    opening = next(own for own in (*OPENINGS, "to=") if own in text)
    _, content, calls, _ = hear("".join(text.partition(opening)[:2]), tools=strict)
    assert (content, calls[0][0]) == ("So", "weather")
    jsonschema.validate(calls[0][1], WEATHER)

    form = {"type": "json_schema", "json_schema": {"schema": {"const": {"answer": 1}}}}
    reasoning, content, *_ = hear(thought, response_format=form)
    assert (reasoning, json.loads(content)) == ("Hm", {"answer": 1})


def test_a_thought_left_in_the_text_keeps_its_special_tokens(serve):
    text = written("gemma4", "Hm", "So", [])
    assert serve("gemma4")(text, extra_body={"separate_reasoning": False})[:2] == ("", text)


def test_a_template_may_name_the_tools_and_print_arguments_in_its_own_way(serve):
    template = """{# MARKERS #}{{ xml_tools | length }}
    {%- for call in messages[1].tool_calls %}{% set own = call.function.arguments %}
    {{- "{" ~ (own if own is string else own.city) ~ "}" }}{% endfor %}"""
    call = {"function": {"name": "weather", "arguments": json.dumps(OSLO[1])}}
    hear = serve("gemma4", template=template)
    hear("", tools=TOOLS, messages=[*ASK, {"role": "assistant", "tool_calls": [call]}])
    assert hear.tokenizer.decode(hear.requests[-1].prompt) == "2{Oslo}"


@pytest.mark.parametrize("name", ["gemma4", "olmo3"])
def test_long_white_space_before_a_call_only_delays_it(name):
    assert every_way(name, " " * 3000 + THINKERS[name].write([OSLO])) == ("", "", [OSLO])
