"""The routes of a real server, mostly through the official client."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
import torch
from transformers import AutoTokenizer

from lora.checkpoint.files import checked_digest
from lora.checkpoint.folder import CONFIG, WEIGHTS
from tests.api.rayless import serving_without_ray
from tests.e2e.live import assert_parity, eventually
from tests.tiny import TOLERANCE, random_prompt, reference_logprobs, save_adapter

PROMPT = random_prompt(40)
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "héllo 🌟"}]
LONG = 2500  # tokens; enough to outlast a few other calls


@pytest.fixture(scope="module")
def model(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long") / "model"
    shutil.copytree(zoo.model("qwen3"), folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32768}))
    return folder


@pytest.fixture(scope="module")
def adapters(zoo):
    return {name: zoo.adapter("qwen3", name) for name in ("all-r3", "q", "o")}


@pytest.fixture(scope="module")
def start_server():
    """`tests/e2e/test_api_on_ray.py` runs these tests again with another one."""
    return serving_without_ray


@pytest.fixture(scope="module")
def live(start_server, model, adapters, tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    settings = {
        "served_model_name": "org/base", "dtype": "float32", "state_dir": str(state),
        "lora_modules": {"a": str(adapters["all-r3"]), "b": str(adapters["q"])}, "max_num_seqs": 6,
        "cache_memory": "8MiB", "max_model_len": 30_000, "state_grace": 2,
    }  # fmt: skip
    with start_server(model, **settings) as live:
        live.stored = lambda: len(list(state.glob("files/*")))
        yield live


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


def chat(live, extra=(), **fields):
    fields = {"model": "a", "messages": MESSAGES, "max_tokens": 20, "temperature": 0} | fields
    return live.client.chat.completions.create(
        extra_body={"return_token_ids": True} | dict(extra), **fields
    )


def test_models(live):
    cards = live.client.models.list().data
    assert [(card.id, card.parent) for card in cards] == [
        ("org/base", None),
        ("a", "org/base"),
        ("b", "org/base"),
    ]
    assert live.client.models.retrieve("org/base").max_model_len == 30_000
    assert live.metric("polyrank_arena_pages") * 4096 == 8 << 20


def test_each_name_gets_its_own_adapter(live, model, adapters):
    names = {
        "org/base": None,
        "a": adapters["all-r3"],
        "b": adapters["q"],
        "org/base:b": adapters["q"],
    }
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda name: live.complete(name, PROMPT), names))
    for response, (name, adapter) in zip(responses, names.items(), strict=True):
        assert response.model == name
        assert_parity(response, model, adapter, PROMPT)


def test_headers_name_the_replica_and_the_version(live, adapters):
    raw = live.client.completions.with_raw_response.create(model="a", prompt="x")
    assert raw.headers["x-polyrank-adapter"] == checked_digest(adapters["all-r3"])
    assert raw.headers["x-polyrank-replica"]


@pytest.mark.parametrize("name", ["A", "", "org/base:", "org/base:c", "other:a"])
def test_an_unknown_name_is_never_the_base(live, name):
    with pytest.raises(openai.NotFoundError, match="no model or adapter named"):
        live.complete(name, PROMPT)


def test_chat(live, model, adapters, tokenizer):
    response = chat(live, {"chat_template_kwargs": {"mood": "!"}}, logprobs=True, top_logprobs=3)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, mood="!").input_ids
    (choice,) = response.choices
    assert response.prompt_token_ids == prompt
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(prompt), 20)
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    expected = reference_logprobs(model, adapters["all-r3"], prompt + choice.token_ids)[-20:]
    found = torch.tensor(
        [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
    )
    assert (found - expected.topk(3).values).abs().max() < TOLERANCE
    raw = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert raw.decode(errors="replace") == tokenizer.decode(choice.token_ids)


def test_chat_content_may_come_in_parts(live):
    parts = [
        MESSAGES[0] | {"role": "developer"},
        {"role": "user", "content": [{"type": "text", "text": "héllo 🌟"}]},
    ]
    assert chat(live, messages=parts).prompt_token_ids == chat(live).prompt_token_ids


def test_a_stream_equals_the_whole_answer(live):
    fields = {
        "n": 3,
        "seed": 5,
        "temperature": 1.0,
        "max_completion_tokens": 60,
        "stop": ["a", "zz"],
    }
    whole = chat(live, **fields)
    *chunks, last = chat(live, **fields, stream=True, stream_options={"include_usage": True})
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]
        assert parts[0].delta.role == "assistant"


def test_without_a_seed_answers_differ(live):
    response = live.complete("a", [PROMPT, PROMPT], 20, temperature=1.0, n=2)
    assert [choice.index for choice in response.choices] == [0, 1, 2, 3]
    assert len({tuple(choice.token_ids) for choice in response.choices}) == 4
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (80, 80)


def test_echo_scores_the_prompt(live, model, adapters, tokenizer):
    text, extra = "naïve text", {"return_tokens_as_token_ids": True, "prompt_logprobs": 1}
    prompt = tokenizer(text).input_ids
    (choice,) = live.complete("a", text, 0, extra, echo=True, logprobs=2).choices
    expected = reference_logprobs(model, adapters["all-r3"], prompt)
    assert choice.text == text
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in prompt]
    assert choice.logprobs.text_offset == [0, 1, 2, 2, 3, 4, 5, 6, 7, 8, 9]
    assert choice.logprobs.token_logprobs[0] is choice.prompt_logprobs[0] is None
    for row, token, value, ranked in zip(
        expected,
        prompt[1:],
        choice.logprobs.token_logprobs[1:],
        choice.prompt_logprobs[1:],
        strict=True,
    ):
        assert (
            value
            == ranked[str(token)]["logprob"]
            == pytest.approx(row[token].item(), abs=TOLERANCE)
        )
        assert ranked[str(row.argmax().item())]["rank"] == 1


def test_the_ways_to_stop(live, tokenizer):
    def forced(token, **extra):
        (choice,) = live.complete(
            "a", "hi", 5, {"ignore_eos": False} | extra, logit_bias={token: 100}
        ).choices
        return choice.text, len(choice.token_ids), choice.finish_reason

    (x,), eos = tokenizer("x").input_ids, tokenizer.eos_token_id
    assert forced(eos) == ("", 1, "stop")
    assert forced(eos, min_tokens=2)[1:] == (3, "stop")
    assert forced(eos, ignore_eos=True) == ("", 5, "length")
    assert forced(eos, ignore_eos=True, skip_special_tokens=False) == ("</s>" * 5, 5, "length")
    assert forced(x, stop_token_ids=[x]) == ("", 1, "stop")
    assert forced(x, stop="xx") == ("", 2, "stop")
    assert forced(x, stop="xx", include_stop_str_in_output=True) == ("xx", 2, "stop")
    assert forced(x, stop="xx", min_tokens=4) == ("xx", 4, "stop")
    assert forced(x, stop="xy") == ("xxxxx", 5, "length")


def test_defaults_and_cached_tokens(live):
    def usage(**extra):
        extra["ignore_eos"] = True
        return live.client.completions.create(
            model="b", prompt=random_prompt(50), extra_body=extra
        ).usage

    assert usage().completion_tokens == 16
    assert usage().prompt_tokens_details.cached_tokens == 48
    assert usage(cache_salt="mine").prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ""}, "empty"), ({"prompt": []}, "prompt"), ({"prompt": [[]]}, "empty"),
        ({"prompt": [301]}, "outside the vocabulary"), ({"prompt": [-1]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"), ({"prompt": "\ud800"}, "Unicode"),
        ({"prompt": "x" * 30_000}, "30000"), ({"prompt": "x" * 3_000_000}, "30000"),
        ({"prompt": ["x"] * 9, "n": 128}, "1024"), ({"model": None}, "model"),
        ({"max_tokens": -1}, "max_tokens"), ({"max_tokens": 30_000}, "30000"),
        ({"min_tokens": 17}, "min_tokens"), ({"n": 0}, "n:"), ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"), ({"top_p": 2}, "top_p"),
        ({"top_k": -2}, "top_k"), ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logprobs": 21}, "logprobs"), ({"logit_bias": {"301": 1}}, "logit_bias"),
        ({"logit_bias": {"x": 1}}, "logit_bias"), ({"stop_token_ids": [999]}, "stop_token_ids"),
        ({"stop": [""]}, "stop"), ({"seed": 2**70}, "seed"), ({"suffix": "x"}, "suffix"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"lora_path": "b"}, "different adapters"), ({"lora": [{"name": "b"}]}, "base model's"),
        ({"messages": []}, "messages"), ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "needs a url"),
        ({"messages": MESSAGES, "tools": [{"type": "function"}]}, "tools.0.function"),
        ({"messages": MESSAGES, "top_logprobs": 2}, "logprobs"),
        ({"messages": MESSAGES, "chat_template_kwargs": {"chat_template": "x"}}, "may not set"),
    ],
    ids=lambda value: str(value)[:40],
)  # fmt: skip
def test_a_bad_request_gets_a_400_that_names_the_cause(live, fields, cause):
    route, good = ("chat/", {}) if "messages" in fields else ("", {"prompt": "x"})
    status, text = live.call(
        f"/v1/{route}completions", {"model": "a", "stream": True} | good | fields
    )
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400), ("/v1/completions", b"[1]", 400),
        ("/v1/completions", b"\xff\xfe\xfd", 400), ("/v1/completions", None, 405),
        ("/v1/nothing", None, 404),
    ],
)  # fmt: skip
def test_every_error_has_the_same_shape(live, path, body, status):
    found, text = live.call(path, body)
    assert (found, set(json.loads(text)["error"])) == (status, {"message", "type", "param", "code"})


def test_a_running_request_keeps_the_version_that_it_started_with(live, zoo, model, tmp_path):
    old, new = (zoo.adapter("qwen3", "all-r24", seed) for seed in (0, 1))
    shutil.copytree(old, tmp_path, dirs_exist_ok=True)
    assert live.load("hot/é", tmp_path)[0] == 200
    stream = live.complete("hot/é", PROMPT, LONG, stream=True)
    chunks = [next(stream)]

    shutil.copytree(new, tmp_path, dirs_exist_ok=True)
    assert live.load("hot/é", tmp_path)[0] == 400
    assert live.load("hot/é", tmp_path, load_inplace=True)[0] == 200
    shutil.rmtree(tmp_path)
    replaced = live.complete("hot/é", PROMPT)
    assert [live.unload("hot/é")[0] for _ in range(2)] == [200, 404]
    assert live.metric("vllm:num_requests_running") == 1

    assert_parity([*chunks, *stream], model, old, PROMPT)
    assert_parity(replaced, model, new, PROMPT)
    with pytest.raises(openai.NotFoundError):
        live.complete("hot/é", PROMPT)
    eventually(lambda: live.stored() == 2)  # only a and b are left on disk


def test_refused_loads_harm_no_stream_and_no_adapter(live, model, adapters, tmp_path):
    def variant(name, file, text):
        shutil.copytree(adapters["o"], tmp_path / name)
        (tmp_path / name / file).write_text(text)
        return tmp_path / name

    huge = save_adapter(tmp_path / "huge", model, r=512)
    refusals = [
        ("", adapters["o"], 400, "lora_name"),
        ("c", "", 400, "lora_path"),
        ("c\nd", adapters["o"], 400, "printable"),
        ("org/base", adapters["o"], 400, "base model's name"),
        ("a", tmp_path / "nowhere", 404, "nowhere"),
        ("a", "x" * 300, 400, "too long"),
        ("a", tmp_path, 400, CONFIG),
        ("a", variant("ia3", CONFIG, '{"peft_type": "IA3"}'), 400, "IA3"),
        ("a", variant("cut", WEIGHTS, "x"), 400, "cut off"),
        ("a", variant("tokens", "added_tokens.json", '{"<new>": 7}'), 400, "<new>"),
        ("a", variant("tokenizer", "tokenizer.json", "{}"), 400, "tokenizer files"),
    ]
    stream = live.complete("a", PROMPT, 1000, stream=True)
    for name, path, status, cause in refusals:
        found, text = live.load(name, path, load_inplace=True)
        assert found == status, text
        assert cause in json.loads(text)["error"]["message"]
    assert_parity(list(stream), model, adapters["all-r3"], PROMPT)
    assert_parity(live.complete("a", PROMPT), model, adapters["all-r3"], PROMPT)

    # This one fits, and leaves less room for KV than the longest request needs.
    assert live.load("huge", huge)[0] == 200
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        live.complete("huge", PROMPT, 29_000)
    assert_parity(live.complete("huge", PROMPT), model, huge, PROMPT)
    assert live.unload("huge")[0] == 200


def test_an_adapter_brings_its_tokens_template_and_stop_tokens(live, zoo, model, tmp_path):
    tokenizer, adapter = AutoTokenizer.from_pretrained(model), zoo.adapter("qwen3", "added-saved")
    tokenizer.add_tokens([f"<pad{i}>" for i in range(301 - len(tokenizer))] + ["<sql>", "<end>"])
    tokenizer.eos_token, tokenizer.chat_template = "<end>", "<sql>{{ messages[-1].content }}"
    for name, source in ("own", adapter), ("rowless", zoo.adapter("qwen3", "o")):
        tokenizer.save_pretrained(shutil.copytree(source, tmp_path / name))
    status, text = live.load("rowless", tmp_path / "rowless")
    assert (status, "no row for that token" in text) == (200, True)
    with pytest.raises(openai.BadRequestError, match="'<sql>', is outside the vocabulary"):
        live.complete("rowless", "a<sql>b")
    assert live.unload("rowless")[0] == 200
    assert live.load("own", tmp_path / "own")[0] == 200

    prompt = tokenizer("a<sql>b").input_ids
    assert prompt[1] == 301
    assert_parity(live.complete("own", "a<sql>b"), model, adapter, prompt)
    assert live.complete("a", "a<sql>b").usage.prompt_tokens == 7
    assert live.complete("own", "x", 2, logit_bias={301: 100}).choices[0].text == "<sql><sql>"
    response = chat(live, model="own", logit_bias={302: 100})
    assert (response.prompt_token_ids[0], response.choices[0].finish_reason) == (301, "stop")
    with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
        live.complete("a", prompt)
    assert live.unload("own")[0] == 200


def test_a_copy_of_the_base_tokenizer_adds_nothing(live, model, adapters, tokenizer, tmp_path):
    shutil.copytree(adapters["o"], tmp_path, dirs_exist_ok=True)
    tokenizer.save_pretrained(tmp_path)
    assert live.load("trained", tmp_path)[0] == 200
    assert_parity(live.complete("trained", PROMPT), model, adapters["o"], PROMPT)
    assert chat(live, model="trained").prompt_token_ids == chat(live).prompt_token_ids
    assert live.unload("trained")[0] == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_running_and_queued_sequences(live, adapters, stream):
    def load():
        return live.metric("vllm:num_requests_running"), live.metric("vllm:num_requests_waiting")

    if not (stream or live.process):
        pytest.skip("it is Serve that cancels a whole answer when its client leaves")
    assert live.load("brief", adapters["o"])[0] == 200
    body = {
        "model": "brief",
        "prompt": "x",
        "n": 2,
        "max_tokens": 29_000,
        "ignore_eos": True,
        "stream": stream,
    }
    with ExitStack() as requests:
        for _ in range(4):
            requests.enter_context(live.abandoned("/v1/completions", body))
        eventually(lambda: load() == (6, 2))
        assert live.unload("brief")[0] == 200
    eventually(lambda: load() == (0, 0), seconds=30)  # left alone, they would run for minutes
    assert live.metric("vllm:kv_cache_usage_perc") == 0
    eventually(lambda: live.stored() == 2)


def test_a_stop_string_frees_its_sequence(live, tokenizer):
    response = live.complete(
        "a", "hi", 29_000, logit_bias={tokenizer("x").input_ids[0]: 100}, stop="xxx"
    )
    assert response.usage.completion_tokens == 3
    eventually(lambda: live.metric("vllm:num_requests_running") == 0, seconds=10)
