"""One request harms no other. Nothing is timed: a heavy request is held, or its work counted."""

import asyncio
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from pydantic import ValidationError

from cluster.api import uploads
from cluster.api.adapters import LoadBody
from cluster.api.anthropic.schema import MessagesBody
from cluster.api.openai import schema
from cluster.api.openai_responses.schema import ResponsesBody
from cluster.api.pooling import PoolingBody
from cluster.api.sglang import GenerateBody
from cluster.api.token_ids import TokenIdsBody
from cluster.generation.thread_pools import ThreadPools
from cluster.text import chat_template, grammar_check
from cluster.text.sandbox import Sandbox
from tests.api.asking import complete, error_of, upload
from tests.api.engineless import RecordingEngines, ScriptedEngines
from tests.api.rayless import with_ranks
from tests.e2e.live import assert_parity, eventually
from tests.tiny import random_prompt

PROMPT = random_prompt(20)
ASK = [{"role": "user", "content": "Hi"}]
MAX_NUM_SEQS = QUEUE = 8
LOOPS = (
    "{% if messages[0].content == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}"
    "{% endfor %}{% endfor %}{% endif %}{{ messages[0].content }}"
)


@pytest.fixture(scope="module")
def model(zoo):
    return zoo.model("llama")


@pytest.fixture(scope="module")
def client(model):
    with with_ranks(model, max_num_seqs=MAX_NUM_SEQS, max_queued_requests=QUEUE) as client:
        yield client


def check_small_requests(client, model):
    assert_parity(complete(client, "base", PROMPT), model, None, PROMPT)
    assert client.openai.chat.completions.create(model="base", messages=ASK, max_tokens=1).choices


@contextmanager
def held_in_their_sandboxes(monkeypatch, module, send, count):
    """Stops each heavy call's process before it starts its work, until the block ends."""
    stopped, take = [], Sandbox._take

    def take_and_stop(sandbox):
        child = take(sandbox)
        if sandbox._module == module.__name__ and len(stopped) < count:
            os.kill(child.pid, signal.SIGSTOP)
            stopped.append(child)
        return child

    monkeypatch.setattr(Sandbox, "_take", take_and_stop)
    with ThreadPoolExecutor(count) as pool:
        heavy = [pool.submit(send, index) for index in range(count)]
        try:
            eventually(lambda: len(stopped) == count)
            yield heavy
            assert not any(call.done() for call in heavy)
        finally:
            for child in stopped:
                os.kill(child.pid, signal.SIGCONT)


def test_slow_grammars_hold_up_no_request_and_no_other_grammar(client, model, monkeypatch):
    def send(index):
        rules = "".join(f"r{n} ::= r{n + 1}\n" for n in range(14_000))
        grammar = f'root ::= r0\n{rules}r14000 ::= "{index}"'
        return client.post(
            "/v1/completions", json={"model": "base", "prompt": "a", "ebnf": grammar}
        )

    with held_in_their_sandboxes(monkeypatch, grammar_check, send, 3) as heavy:
        check_small_requests(client, model)
        body = {"model": "base", "prompt": "a", "ebnf": 'root ::= "quick"'}
        assert client.post("/v1/completions", json=body).json()["choices"][0]["text"] == "quick"
    for status, message in (error_of(call.result()) for call in heavy):
        assert (status, "takes more than 1 s" in message) == (400, True), message


def test_a_template_that_loops_holds_up_no_other_and_is_ended(
    zoo, client, model, monkeypatch, tmp_path
):
    def send(_, text="loop"):
        body = {"model": "a", "messages": [{"role": "user", "content": text}], "max_tokens": 1}
        return client.post("/v1/chat/completions", json=body)

    adapter = shutil.copytree(zoo.adapter("llama", "o"), tmp_path / "a")
    (adapter / "chat_template.jinja").write_text(LOOPS)
    upload(client, "a", adapter)
    with held_in_their_sandboxes(monkeypatch, chat_template, send, 2) as heavy:
        check_small_requests(client, model)
    for status, message in (error_of(call.result()) for call in heavy):
        assert (status, "takes more than 2 s" in message) == (400, True), message
    assert send(0, "no loop").is_success


def test_work_waits_only_behind_work_of_a_like_size():
    async def beside_larger_work():
        pools, gate = ThreadPools(), threading.Event()
        larger = [pools.by_size(size, gate.wait) for size in (30_000, 200_000, 10**7) * 30]
        held = asyncio.gather(*larger)
        await asyncio.sleep(0)
        await asyncio.wait_for(pools.by_size(100, gate.set), 60)
        return await held

    assert asyncio.run(beside_larger_work()) == [True] * 90


def test_a_template_that_fills_memory_is_ended():
    before = psutil.Process().memory_info().rss
    with pytest.raises(ValueError, match="too much memory"):
        chat_template.render("{{ messages[0].content * 2**31 }}", ASK, {})
    assert psutil.Process().memory_info().rss < before + (100 << 20)


BODIES = [
    schema.CompletionBody, schema.ChatBody, schema.TokenizeBody, schema.DetokenizeBody,
    LoadBody, GenerateBody, PoolingBody, TokenIdsBody, ResponsesBody, MessagesBody,
]  # fmt: skip


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.__name__)
def test_every_list_and_map_stops_at_its_first_error(body):
    def unbounded(node):
        if isinstance(node, dict):
            items = node.get("items_schema") or node.get("values_schema") or {"type": "any"}
            if node.get("type") in ("list", "dict") and items["type"] != "any":
                yield from [] if node.get("fail_fast") else [node]
            node = [own for key, own in node.items() if key != "json_schema_input_schema"]
        for child in node:
            yield from unbounded(child) if isinstance(child, dict | list | tuple) else ()

    assert list(unbounded(body.__pydantic_core_schema__)) == []


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (schema.ChatBody, {"messages": [0] * 10_000}),
        (schema.ChatBody, {"messages": [0] * 1_000_000}),
        (schema.ChatBody, {"messages": ASK, "logit_bias": {f"x{n}": 1 for n in range(100_000)}}),
        (schema.ChatBody, {f"unknown{n}": 1 for n in range(100_000)}),
        (schema.CompletionBody, {"prompt": [-1] * 1_000_000}),
        (GenerateBody, {"input_ids": [-1] * 1_000_000}),
    ],
)
def test_a_million_bad_items_make_a_few_errors(body, fields):
    with pytest.raises(ValidationError) as refusal:
        body.model_validate(fields)
    assert refusal.value.error_count() < 10


@pytest.mark.parametrize("field", ["messages", "metadata"])
def test_a_body_of_too_many_values_is_not_parsed(client, field):
    values = [{}] * 600_000 if field == "messages" else dict.fromkeys(range(600_000), 0)
    body = {"model": "base", field: values}
    status, message = error_of(client.post("/v1/chat/completions", json=body))
    assert (status, "more than 500,000" in message) == (413, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [[3] * 400] * 8, "n": 128, "prompt_logprobs": 20},
        {"prompt": ["a"] * 8, "n": 128, "logprobs": 20, "max_tokens": 400, "ignore_eos": True},
    ],
)
def test_an_answer_that_is_sure_to_be_too_large_is_refused_before_it_runs(
    application, model, fields
):
    client = application(model, engines := RecordingEngines())
    status, message = error_of(client.post("/v1/completions", json={"model": "base"} | fields))
    assert (status, "--max-response-size" in message, engines.requests) == (400, True, [])


def test_an_answer_that_grows_too_large_is_ended(application, model):
    client = application(model, engines := ScriptedEngines(), max_response_size="10KiB")
    engines.script = [5] * 4000
    body = {"model": "base", "prompt": "a", "max_tokens": 4000}
    assert "--max-response-size" in error_of(client.post("/v1/completions", json=body))[1]
    assert (
        "--max-response-size" in client.post("/v1/completions", json=body | {"stream": True}).text
    )


def test_a_generate_stream_that_repeats_its_scores_stays_within_the_limit(
    application, model, monkeypatch
):
    # Tokens pile up while a thread encodes, so with threads the number of chunks depends on timing.
    monkeypatch.setattr("cluster.api.responses.LARGE_BYTES", 1 << 40)
    client = application(model, engines := ScriptedEngines(), max_response_size=(limit := 4 << 20))
    engines.script = [5] * 3000
    body = {"input_ids": [3] * 4000, "sampling_params": {"max_new_tokens": 3000}, "stream": True}
    response = client.post(
        "/generate", json=body | {"return_logprob": True, "logprob_start_len": 0}
    )
    *events, _ = response.text.split("\n\n")[:-1]
    last = json.loads(events[-1].removeprefix("data: "))
    assert (len(last["output_ids"]), len(last["meta_info"]["input_token_logprobs"])) == (3000, 4000)
    assert len(events) > 5
    assert len(response.content) < limit


def test_a_thousand_choices_take_half_of_the_seats_and_fill_no_queue(application, model):
    class Counting(RecordingEngines):
        running = most = 0

        async def generate(self, request):
            self.running += 1
            self.most = max(self.most, self.running)
            await asyncio.sleep(0)
            self.running -= 1
            async for progress in super().generate(request):
                yield progress

    client = application(
        model, engines := Counting(), max_num_seqs=MAX_NUM_SEQS, max_queued_requests=QUEUE
    )
    response = client.openai.completions.create(model="base", prompt=["a"] * 8, n=128)
    assert (len(response.choices), engines.most) == (1024, MAX_NUM_SEQS // 2)


def test_beside_a_thousand_choices_a_small_request_is_right(client, model):
    with ThreadPoolExecutor(1) as pool:
        heavy = pool.submit(
            client.openai.completions.create, model="base", prompt=["a"] * 8, n=128, max_tokens=2
        )
        while not heavy.done():
            check_small_requests(client, model)
    assert len(heavy.result().choices) == 1024


def test_uploads_that_outrun_the_disk_are_bounded_together(zoo, model, monkeypatch):
    gate, write = threading.Event(), uploads._FormWriter.write
    monkeypatch.setattr(
        uploads._FormWriter, "write", lambda *given: gate.wait(60) and write(*given)
    )
    monkeypatch.setattr(uploads, "BUFFERED_BYTES", 1 << 20)
    adapter = zoo.adapter("llama", "r512")  # of 0.8 MB
    with with_ranks(model) as client, ThreadPoolExecutor(2) as pool:
        both = [pool.submit(upload, client, name, adapter) for name in "ab"]
        status, message = error_of(eventually(lambda: [u for u in both if u.done()])[0].result())
        assert (status, "1,048,576 bytes" in message) == (429, True)
        check_small_requests(client, model)
        gate.set()
        assert sorted(own.result().status_code for own in both) == [201, 429]
        assert upload(client, "c", adapter).status_code == 201
