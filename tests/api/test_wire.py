"""The ways to choose and to mix adapters, and the routes of SGLang's and vLLM's own."""

import json
import random
import shutil

import openai
import pytest
import torch
from peft import PeftModel

from tests.api.rayless import with_ranks
from tests.e2e.live import assert_parity
from tests.tiny import TOLERANCE, byte_tokenizer, random_prompt, reference_logprobs, reference_model

PROMPT = random_prompt(20)
PLAIN = ["all-r3", "all-r24", "v-r1", "k-up", "patterns", "r512"]
UNMIXABLE = {
    "dora": "uses DoRA", "lora-bias": "biases", "saved-head": "token rows",
    "added-rows": "vocabulary", "activated": "activated",
}  # fmt: skip
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(zoo):
    return zoo.model("llama")


@pytest.fixture(scope="module")
def adapters(zoo):
    return {name: zoo.adapter("llama", name) for name in [*PLAIN, *UNMIXABLE, "tables"]}


@pytest.fixture(scope="module")
def client(model, adapters):
    sharding = {"tensor_parallel_size": 2, "fully_sharded_loras": True}
    with with_ranks(model, lora_modules=adapters, **sharding) as client:
        yield client


def complete(client, model="base", prompt=PROMPT, **extra):
    extra |= {"ignore_eos": True, "return_token_ids": True}
    return client.openai.completions.create(
        model=model, prompt=prompt, max_tokens=6, temperature=0, logprobs=0, extra_body=extra
    )


def mixed(client, weights):
    return complete(client, lora=[{"name": name, "scale": s} for name, s in weights.items()])


def test_lora_path_chooses_for_all_prompts_or_for_each(client, model, adapters):
    assert_parity(complete(client, lora_path="v-r1"), model, adapters["v-r1"], PROMPT)
    names = ["all-r3", None, "dora"]
    response = complete(client, prompt=[PROMPT] * 3, lora_path=names)
    for name, choice in zip(names, list(response.choices), strict=True):
        response.choices = [choice]
        assert_parity(response, model, adapters.get(name), PROMPT)
    with pytest.raises(openai.NotFoundError):
        complete(client, lora_path="lost")
    with pytest.raises(openai.BadRequestError, match="2 names for 1 prompts"):
        complete(client, lora_path=[None, None])


@pytest.mark.parametrize(
    "mixture", ["all-r3", "all-r24+all-r3", "v-r1+k-up", "all-r3+patterns+k-up", "tables+v-r1"]
)
def test_a_mixture_equals_pefts_cat(client, model, adapters, mixture):
    draw, names = random.Random(mixture), mixture.split("+")
    weights = {name: round(draw.uniform(-1.5, 1.5), 2) for name in names}
    (choice,) = mixed(client, weights).choices

    reference = PeftModel.from_pretrained(reference_model(model), adapters[names[0]], names[0])
    for name in names[1:]:
        reference.load_adapter(adapters[name], name)
    reference.add_weighted_adapter(names, list(weights.values()), "sum", combination_type="cat")
    reference.set_adapter("sum")
    with torch.no_grad():
        rows = reference(torch.tensor([PROMPT + choice.token_ids])).logits[0, -7:-1].log_softmax(1)
    assert choice.token_ids == rows.argmax(1).tolist()
    assert choice.logprobs.token_logprobs == pytest.approx(rows.max(1).values, abs=TOLERANCE)


def test_mixtures_of_other_weights_share_no_prefix(client, model):
    def cached(weights):
        return mixed(client, weights).usage.prompt_tokens_details.cached_tokens

    assert cached({"all-r3": 0.25, "k-up": 2}) == cached({"all-r3": 0.26, "k-up": 2}) == 0
    assert cached({"k-up": 2, "all-r3": 0.25}) == 16
    assert_parity(mixed(client, {"all-r3": 0}), model, None, PROMPT)


@pytest.mark.parametrize(("name", "cause"), [*UNMIXABLE.items(), ("r512", "add up to 515")])
def test_a_mixture_with_no_meaning_is_refused(client, name, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        mixed(client, {"all-r3": 1, name: 0.5})


def test_generate(client, model, adapters):
    fields = {"sampling_params": GREEDY, "return_logprob": True, "logprob_start_len": 0}
    body = fields | {"input_ids": [PROMPT, PROMPT], "lora_path": ["all-r3", None]}
    answers = client.post("/generate", json=body).json()
    for answer, adapter in zip(answers, [adapters["all-r3"], None], strict=True):
        meta, tokens = answer["meta_info"], PROMPT + answer["output_ids"]
        first, *scored = meta["input_token_logprobs"] + meta["output_token_logprobs"]
        expected = reference_logprobs(model, adapter, tokens)[range(25), tokens[1:]]
        assert [token for _, token, _ in [first, *scored]] == tokens
        assert [value for value, _, _ in scored] == pytest.approx(expected, abs=TOLERANCE)
        assert (meta["finish_reason"], meta["prompt_tokens"]) == (
            {"type": "length", "length": 6},
            20,
        )


def test_generate_streams_all_of_the_text_so_far(client):
    body = {"text": "héllo", "sampling_params": GREEDY | {"max_new_tokens": 40}}
    *events, done = client.post("/generate", json=body | {"stream": True}).text.split("\n\n")[:-1]
    texts = [json.loads(event.removeprefix("data: "))["text"] for event in events]
    assert (texts[-1], done) == (client.post("/generate", json=body).json()["text"], "data: [DONE]")
    assert all(map(str.startswith, texts[1:], texts))


@pytest.mark.parametrize(
    "body",
    [
        {}, {"text": "a", "input_ids": [1]}, {"text": []}, {"input_ids": []},
        {"text": "a", "sampling_params": {"custom_params": 1}}, {"text": "a", "image_data": "x"},
        {"text": "a", "sampling_params": {"max_new_tokens": 600}},
    ],
)  # fmt: skip
def test_generate_refuses_what_it_cannot_honour(client, body):
    assert client.post("/generate", json=body).status_code == 400


def test_sglangs_routes_load_and_unload(client, model, adapters):
    def call(verb, **body):
        response = client.post(f"/{verb}_lora_adapter", json={"lora_name": "new"} | body)
        answer = response.json()
        assert answer["success"] == (response.status_code == 200) == (not answer["error_message"])
        return response.status_code, answer["loaded_adapters"].get("new")

    path = str(adapters["k-up"])
    assert call("load", lora_path="/no/such/folder") == (400, None)
    assert call("load", lora_path=path, pinned=True) == (200, path)
    assert client.get("/v1/adapters/new").json()["pinned"]
    assert_parity(complete(client, "base:new"), model, path, PROMPT)
    assert (call("unload"), call("unload")) == ((200, None), (400, None))


def test_tokenize_uses_an_adapters_own_tokenizer(client, adapters, tmp_path):
    own, text = byte_tokenizer(), "é <new></s>"
    own.add_tokens(["<new>"])
    own.save_pretrained(shutil.copytree(adapters["v-r1"], tmp_path / "a"))
    assert client.put("/v1/adapters/own", json={"source": str(tmp_path / "a")}).is_success
    for name, tokenizer in ("base", byte_tokenizer()), ("own", own):
        tokens = tokenizer.encode(text)
        answer = client.post("/tokenize", json={"model": name, "prompt": text}).json()
        assert [answer[k] for k in ("tokens", "count", "max_model_len")] == [
            tokens,
            len(tokens),
            512,
        ]
        back = client.post("/detokenize", json={"model": name, "tokens": tokens})
        assert back.json() == {"prompt": text}
    messages = [{"role": "user", "content": text}]
    expected = byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert client.post("/tokenize", json={"messages": messages}).json()["tokens"] == expected
    assert client.post("/detokenize", json={"tokens": [301]}).status_code == 400
