"""`/v1/responses` and `/v1/messages` through the official clients, against a chat's answers."""

import asyncio
import json

import agents
import anthropic
import httpx2
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.api.dialects import FAMILIES, TOOLS, WEATHER, marked_up
from tests.api.engineless import ScriptedEngines
from tests.api.rayless import with_ranks
from tests.vision import chat, data_url, picture, save_vision_model
from worker.messages import EngineCoreOutput

# It shows every field of a message, so that equal prompts mean equal conversations.
TEMPLATE = """{# MARKERS #}{{ tools | tojson }}{{ enable_thinking }}{{ reasoning_effort }}
{%- for m in messages %}<s>{{ m.role }}|{{ m.reasoning_content }}|{{ m.content or '' }}|
{{- m.tool_call_id }}{% for c in m.tool_calls or [] %}{{ c.id }}
{{- c.function | tojson }}{% endfor %}</s>
{%- endfor %}{% if add_generation_prompt %}<s>assistant{% endif %}"""
CALLS = [("weather", {"city": "東京", "days": 2}), ("clock.now", {})]
SCRIPT = "<think>Hm.</think>Let me see." + FAMILIES["qwen3"].write(CALLS)
FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in TOOLS]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": WEATHER}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
SCHEMA |= {"additionalProperties": False}


def anthropic_for(client, key="none"):
    return anthropic.Anthropic(
        base_url=str(client.base_url), api_key=key, http_client=client, max_retries=0
    )


@pytest.fixture
def client(application, zoo, tmp_path):
    model, tokenizer = marked_up(zoo.model("llama"), "qwen3", tmp_path / "model", TEMPLATE)
    client = application(model, engines := ScriptedEngines(), api_key="none")
    client.anthropic = anthropic_for(client)
    client.headers["Authorization"] = "Bearer none"
    client.write = lambda text: setattr(engines, "script", tokenizer.encode(text))
    client.write(SCRIPT)
    return client


def last_prompt(client):
    return client.engines.requests[-1].prompt


def chat_prompt(client, call_ids, tools, **fields):
    calls = [
        {"id": own, "function": {"name": name, "arguments": json.dumps(arguments)}}
        for own, (name, arguments) in zip(call_ids, CALLS, strict=True)
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning": "Hm.", "content": "Let me see.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": own, "content": "Sun"} for own in call_ids),
        {"role": "user", "content": [{"type": "text", "text": "And?"}]},
    ]
    client.openai.chat.completions.create(model="base", messages=messages, tools=tools, **fields)
    return last_prompt(client)


def test_responses_whole_and_streamed_and_sent_back(client):
    def summary(response):
        thought, message, *calls = response.output
        assert len({item.id for item in response.output}) == 4
        assert response.usage.output_tokens == len(client.engines.script) + 1
        assert response.usage.output_tokens_details.reasoning_tokens == 3
        found = [(call.name, json.loads(call.arguments)) for call in calls]
        return thought.content[0].text, message.content[0].text, found, response.status

    ask = {"model": "base", "tools": [*FLAT_TOOLS, {"type": "web_search"}]}
    whole = client.openai.responses.create(input="Hi", store=False, include=[], **ask)
    with client.openai.responses.stream(input="Hi", **ask) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert summary(whole) == summary(streamed) == ("Hm.", "Let me see.", CALLS, "completed")
    deltas = (event.delta for event in events if event.type == "response.output_text.delta")
    assert "".join(deltas) == whole.output_text

    ids = [item.call_id for item in whole.output[2:]]
    history = [{"role": "user", "content": "Hi"}, *whole.output]
    history += [{"type": "function_call_output", "call_id": own, "output": "Sun"} for own in ids]
    history += [{"role": "user", "content": [{"type": "input_text", "text": "And?"}]}]
    client.openai.responses.create(
        input=history,
        instructions="Be brief.",
        reasoning={"effort": "low", "summary": "auto"},
        **ask,
    )
    assert last_prompt(client) == chat_prompt(client, ids, TOOLS, reasoning_effort="low")


def test_responses_are_valid_by_openais_own_types(client):
    body = {"model": "base", "input": "Hi", "tools": [FLAT_TOOLS[0] | {"strict": False}]}
    Response.model_validate(client.post("/v1/responses", json=body).json())
    frames = client.post("/v1/responses", json=body | {"stream": True}).text.split("\n\n")[:-1]
    for number, frame in enumerate(frames):
        name, data = (line.partition(": ")[2] for line in frame.splitlines())
        event = pydantic.TypeAdapter(ResponseStreamEvent).validate_json(data)
        assert (event.type, event.sequence_number) == (name, number)
    cut = client.openai.responses.create(model="base", input="Hi", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "not stored"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "custom", "name": "apply_patch"}]}, "'custom' is not supported"),
        ({"n": 2}, "n: this field"),
        ({"input": [{"type": "item_reference"}]}, "input"),
        ({"input": [{"content": [{"type": "input_file"}]}]}, "only text and image"),
        ({"tool_choice": {"type": "function", "name": "lost"}}, "not in tools"),
        ({"max_output_tokens": 9000}, "maximum context length"),
    ],
)
def test_responses_that_are_refused(client, fields, cause):
    answer = client.post("/v1/responses", json={"model": "base", "input": "Hi"} | fields)
    assert (answer.status_code, cause in answer.text) == (400, True), answer.text


def test_a_tool_loop_of_openai_agents(client):
    @agents.function_tool(strict_mode=False)
    def weather(city: str, days: int) -> str:
        client.write("It is sunny.")
        return f"Sun in {city} for {days}"

    async def run():
        http = httpx2.AsyncClient(transport=httpx2.ASGITransport(client.app))
        own = openai.AsyncOpenAI(base_url="http://localhost/v1", api_key="none", http_client=http)
        model = agents.OpenAIResponsesModel("base", own)
        return await agents.Runner.run(agents.Agent("a", tools=[weather], model=model), "Hi")

    agents.set_tracing_disabled(True)  # or it would send the run to OpenAI
    client.write(FAMILIES["qwen3"].write(CALLS[:1]))
    assert client.portal.call(run).final_output == "It is sunny."
    assert (
        "Sun in 東京 for 2" in client.post("/detokenize", json={"tokens": last_prompt(client)}).text
    )


def test_messages_whole_and_streamed_and_sent_back(client):
    def summary(message):
        thought, text, *calls = message.content
        assert message.usage.output_tokens == len(client.engines.script) + 1
        found = [(call.name, call.input) for call in calls]
        return thought.thinking, text.text, found, message.stop_reason

    hosted = {"type": "web_search_20250305", "name": "web_search"}
    clock = {"name": "clock.now", "input_schema": {"type": "object"}}
    ask = {"model": "base", "tools": [*ANTHROPIC_TOOLS, clock, hosted]}
    history, messages = [{"role": "user", "content": "Hi"}], client.anthropic.messages
    whole = messages.create(messages=history, max_tokens=500, **ask)
    with messages.stream(messages=history, max_tokens=500, **ask) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    assert summary(whole) == summary(streamed) == ("Hm.", text, CALLS, "tool_use")
    assert messages.count_tokens(messages=history, **ask).input_tokens == whole.usage.input_tokens

    ids = [block.id for block in whole.content[2:]]
    blocks = [{"type": "tool_result", "tool_use_id": own, "content": "Sun"} for own in ids]
    blocks += [{"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}}]
    history += [
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": blocks},
    ]
    system = [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: 1", "Be brief.")]
    client.anthropic.beta.messages.create(
        messages=history, system=system, max_tokens=9, thinking={"type": "disabled"},
        metadata={"user_id": "u"}, context_management={"edits": []}, **ask,
    )  # fmt: skip
    clock = {
        "type": "function",
        "function": {"name": "clock.now", "parameters": {"type": "object"}},
    }
    variables = {"chat_template_kwargs": {"enable_thinking": False}}
    assert last_prompt(client) == chat_prompt(client, ids, [TOOLS[0], clock], extra_body=variables)


def test_how_a_message_ends(client):
    def ending(**fields):
        ask = {"model": "base", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}
        message = client.anthropic.messages.create(**ask | fields)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    client.write("One, two.")
    assert ending() == ("One, two.", "end_turn", None)
    assert ending(max_tokens=2) == ("On", "max_tokens", None)
    assert ending(stop_sequences=[","]) == ("One", "stop_sequence", ",")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ending(max_tokens=9000)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        ending(model="lost")
    del client.headers["Authorization"]
    assert ending()[0] == "One, two."
    client.anthropic = anthropic_for(client, "wrong")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        ending()


def test_a_failure_in_a_stream_reaches_each_client(client):
    async def generate(request):
        yield "replica", EngineCoreOutput(request.id, 70)
        await asyncio.sleep(0.05)
        yield "replica", EngineCoreOutput(request.id, finish="error", error="it broke")

    client.engines.generate = generate
    *_, last = client.openai.responses.create(model="base", input="Hi", stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "it broke")
    ask = {"model": "base", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(anthropic.APIError, match="it broke"):
        list(client.anthropic.messages.create(stream=True, **ask))


@pytest.mark.slow
def test_an_image_and_a_schema_give_what_they_give_in_a_chat(tmp_path):
    url, before, after = data_url(picture(0)), "See:\n", "What is it?"
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    with with_ranks(save_vision_model(tmp_path, "qwen3-vl")) as client:
        for schema in None, SCHEMA:
            named = {"name": "a", "schema": schema}
            expected = client.openai.chat.completions.create(
                model="base", messages=chat(url), temperature=0, max_tokens=20,
                response_format=schema and {"type": "json_schema", "json_schema": named},
            ).choices[0].message.content  # fmt: skip
            parts = [{"type": "input_text", "text": text} for text in (before, after)]
            parts.insert(1, {"type": "input_image", "image_url": url, "detail": "auto"})
            response = client.openai.responses.create(
                model="base", input=[{"role": "user", "content": parts}], temperature=0,
                max_output_tokens=20, text=schema and {"format": {"type": "json_schema"} | named},
            )  # fmt: skip
            blocks = [{"type": "text", "text": text} for text in (before, after)]
            blocks.insert(1, {"type": "image", "source": source})
            message = anthropic_for(client).messages.create(
                model="base", messages=[{"role": "user", "content": blocks}], max_tokens=20,
                output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
                extra_body={"temperature": 0},
            )  # fmt: skip
            assert response.output_text == message.content[0].text == expected != ""
    assert json.loads(expected) in ({"a": 1}, {"a": 2})


def test_agents_system_messages_reach_templates_that_take_only_one(application, zoo, tmp_path):
    def prompt(template, route, **body):
        folder = tmp_path / str(len(template))
        model, tokenizer = marked_up(zoo.model("llama"), "qwen3", folder, template)
        answer = (client := application(model)).post(route, json={"model": "base"} | body)
        assert answer.status_code == 200, answer.text
        return tokenizer.decode(last_prompt(client))

    as_qwen = """{% for m in messages %}{% if m.role == 'system' and not loop.first %}
        {{- raise_exception('System message must be at the beginning.') }}{% endif %}
        {{- m.content }}|{% endfor %}"""
    items = [{"role": "developer", "content": "Two"}, {"role": "user", "content": "Hi"}]
    assert prompt(as_qwen, "/v1/responses", instructions="One", input=items) == "One\n\nTwo|Hi|"
    as_gemma = (
        "{% for m in messages %}{{ m.content if m.content is string else m.content[0].text }}"
    )
    system = [{"type": "text", "text": text} for text in ("One", "Two")]
    body = {"system": system, "messages": items[1:], "max_tokens": 5}
    assert prompt(as_gemma + "|{% endfor %}", "/v1/messages", **body) == "One\nTwo|Hi|"


def test_a_namespaces_call_names_it_and_a_cut_off_call_can_be_sent_back(client):
    ask = {"model": "base", "tools": [{"type": "namespace", "name": "sky", "tools": FLAT_TOOLS}]}
    assert client.openai.responses.create(input="Hi", **ask).output[2].namespace == "sky"
    client.write(SCRIPT.partition("days")[0])
    cut = len(client.engines.script)
    *_, last = client.openai.responses.create(input="Hi", stream=True, max_output_tokens=cut, **ask)
    assert (last.response.status, last.response.output[-1].type) == ("incomplete", "function_call")
    assert client.openai.responses.create(input=last.response.output, **ask).output


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "needs an input_schema"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "content.0.type"),
    ],
)
def test_messages_that_are_refused(client, fields, cause):
    body = {"model": "base", "max_tokens": 5, "messages": [{"role": "user", "content": "Hi"}]}
    answer = client.post("/v1/messages", json=body | fields)
    assert (answer.status_code, cause in answer.text) == (400, True), answer.text
