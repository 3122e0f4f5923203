"""Stops, log-probabilities and `generation_config.json`, against transformers' `generate`."""

import json
import shutil

import pytest
import torch
from tokenizers import AddedToken
from transformers import GenerationConfig

from tests.api.asking import upload
from tests.api.engineless import RecordingEngines, ScriptedEngines
from tests.api.rayless import with_ranks
from tests.tiny import TOLERANCE, byte_tokenizer, random_prompt, reference_logprobs, reference_model

PROMPT = [token % 258 for token in random_prompt(12)]


def with_fields(source, folder, **fields):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1} | fields))
    return folder


@pytest.fixture(scope="module")
def client(zoo, tmp_path_factory):
    model = with_fields(zoo.model("llama"), tmp_path_factory.mktemp("base") / "a", do_sample=False)
    with with_ranks(model) as client:
        yield client


def generated(zoo, adapter, **fields):
    reference = reference_model(zoo.model("llama"), adapter)
    config = GenerationConfig(
        **{"do_sample": False, "max_new_tokens": 16, "eos_token_id": 1} | fields
    )
    options = {"generation_config": config, "tokenizer": byte_tokenizer()}
    return reference.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()


def asked(client, model):
    body = {"model": model, "prompt": PROMPT, "return_token_ids": True}
    return client.post("/v1/completions", json=body).json()["choices"][0]["token_ids"]


def test_do_sample_false_makes_a_request_greedy(zoo, client):
    assert asked(client, "base") == generated(zoo, None)


@pytest.mark.parametrize(
    "fields_for",
    [
        lambda usual: {"suppress_tokens": usual[2:4]},
        lambda usual: {"begin_suppress_tokens": usual[:1]},
        lambda usual: {"bad_words_ids": [[usual[1]]]},
        lambda usual: {"max_new_tokens": 5},
        lambda usual: {"max_new_tokens": None, "max_length": len(PROMPT) + 3},
        lambda usual: {"eos_token_id": [1, usual[4]]},
        lambda usual: {"eos_token_id": [1, usual[1]], "min_new_tokens": 6},
        lambda usual: {"eos_token_id": [1, usual[1]], "min_length": len(PROMPT) + 6},
        lambda usual: {"repetition_penalty": 0.5},
    ],
)
def test_a_field_is_obeyed_as_generate_obeys_it(zoo, client, tmp_path, fields_for):
    usual = generated(zoo, original := zoo.adapter("llama", "all-r3"))
    upload(client, "a", with_fields(original, tmp_path / "a", **(fields := fields_for(usual))))
    assert asked(client, "a") == generated(zoo, original, **fields) != usual


@pytest.mark.parametrize(
    "fields", [{"num_beams": 4}, {"no_repeat_ngram_size": 2}, {"bad_words_ids": [[3, 4]]}], ids=str
)
def test_a_field_that_cannot_be_obeyed_refuses_a_base_and_gives_an_adapter_notice(
    application, zoo, tmp_path, fields
):
    model = with_fields(zoo.model("llama"), tmp_path / "model", **fields)
    with pytest.raises(ValueError, match=f"sets {next(iter(fields))}"):
        application(model)
    assert application(model, generation_config="vllm").get("/health").is_success
    adapter = with_fields(zoo.adapter("llama", "o"), tmp_path / "a", **fields)
    (notice,) = upload(application(zoo.model("llama")), "a", adapter).json()["notices"]
    assert next(iter(fields)) in notice


def test_max_new_tokens_is_a_chats_default_too(application, zoo, tmp_path):
    model = with_fields(zoo.model("llama"), tmp_path / "model", max_new_tokens=5)
    chat = application(model, engines := RecordingEngines()).openai.chat.completions
    for fields in {}, {"max_tokens": 7}, {"max_completion_tokens": 9}:
        chat.create(model="base", messages=[{"role": "user", "content": "a"}], **fields)
    assert [request.sampling.max_tokens for request in engines.requests] == [5, 7, 9]


def test_generate_has_sglangs_defaults(application, zoo, tmp_path):
    model = with_fields(zoo.model("llama"), tmp_path / "model", temperature=0.6, top_k=20)
    application(model, engines := RecordingEngines()).post("/generate", json={"text": "a"})
    sampling = engines.requests[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.stop_tokens) == (1, 0, {1})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("in_file", "fields", "text", "expected"),
    [
        ({}, {"stop": ["<|turn|>"]}, "Yes<|turn|>No", "Yes"),
        ({}, {"stop": ["s<|turn|>N"]}, "Yes<|turn|>No", "Ye"),
        ({}, {"stop": ["sN"]}, "Yes<|turn|>No", "YesNo"),
        ({"stop_strings": ["###"]}, {}, "Yes #, ###No", "Yes #, "),
        ({"stop_strings": "###"}, {"stop": ","}, "Yes #, ###No", "Yes #"),
    ],
)
def test_a_stop_matches_the_text_that_the_model_wrote(
    application, zoo, tmp_path, stream, in_file, fields, text, expected
):
    adapter = with_fields(zoo.adapter("llama", "o"), tmp_path / "a", **in_file)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken("<|turn|>", special=True)])
    tokenizer.save_pretrained(adapter)
    client = application(
        zoo.model("llama"), engines := ScriptedEngines(), lora_modules=[f"a={adapter}"]
    )
    engines.script = tokenizer.encode(text)
    answer = client.openai.completions.create(model="a", prompt="x", stream=stream, **fields)
    assert "".join(part.choices[0].text for part in (answer if stream else [answer])) == expected


def test_tokens_that_are_parts_of_characters_each_have_their_own_key(zoo, client):
    body = {"model": "base", "prompt": PROMPT, "logprobs": 5, "return_token_ids": True}
    (choice,) = client.post("/v1/completions", json=body | {"max_tokens": 40}).json()["choices"]
    tokens, scores = choice["token_ids"], choice["logprobs"]
    rows = reference_logprobs(zoo.model("llama"), None, PROMPT + tokens)[-len(tokens) :]
    assert sum(key.startswith("bytes:\\x") for top in scores["top_logprobs"] for key in top) > 20
    for row, top, key in zip(rows, scores["top_logprobs"], scores["tokens"], strict=True):
        assert list(top.values()) == pytest.approx(row.topk(5).values, abs=TOLERANCE)
        assert top[key] == pytest.approx(row.max().item(), abs=TOLERANCE)
