"""Structured output, judged by jsonschema, by `re` and by transformers + PEFT."""

import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field
from tokenizers import AddedToken

from tests.api.dialects import WEATHER
from tests.api.rayless import with_ranks
from tests.model_configs import VOCABULARY
from tests.tiny import EXAMPLES, SMOLLM, byte_tokenizer, reference_logprobs

PROMPT = [5, 6, 7]
ADDED = "forty-two"
CHAIN = {  # enough to overflow llguidance's stack
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)} | {"4000": {}},
}


@pytest.fixture(scope="module")
def adapters(zoo, tmp_path_factory):
    grown = shutil.copytree(zoo.adapter("llama", "added-saved"), tmp_path_factory.mktemp("a") / "a")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<unused{n}>" for n in range(VOCABULARY - len(tokenizer))])
    tokenizer.add_tokens([AddedToken(ADDED)])
    tokenizer.save_pretrained(grown)
    return {"plain": zoo.adapter("llama", "all-r3"), "grown": grown}


@pytest.fixture(scope="module")
def client(zoo, adapters):
    with with_ranks(zoo.model("llama"), lora_modules=adapters, tensor_parallel_size=2) as client:
        yield client


def complete(client, model="plain", extra=(), **fields):
    fields = {"prompt": PROMPT, "max_tokens": 200, "seed": 0} | fields
    extra = {"return_token_ids": True} | dict(extra)
    return client.openai.completions.create(model=model, extra_body=extra, **fields).choices


def test_every_kind_holds_in_one_batch_beside_a_free_request(client):
    def is_weather(text):
        return jsonschema.Draft202012Validator(WEATHER).is_valid(json.loads(text))

    pattern, words = r"\d{3}-[a-cé🌟]{2,4}/\w", ["yes", "yes, 東京", 'a "b"\n']
    form = {"type": "json_schema", "json_schema": {"schema": WEATHER}}
    cases = [
        ({"response_format": form}, is_weather),
        ({"guided_json": json.dumps(WEATHER)}, is_weather),
        ({"structured_outputs": {"regex": pattern}}, lambda text: re.fullmatch(pattern, text)),
        ({"structured_outputs": {"choice": words}}, words.__contains__),
        ({"ebnf": 'root ::= "a" ("b" | "c")'}, ["ab", "ac"].__contains__),
    ]  # fmt: skip
    asked = [(model, *case) for model in ("base", "plain", "grown") for case in cases]
    alone = complete(client, temperature=0)[0].token_ids
    with ThreadPoolExecutor(len(asked) + 1) as pool:
        free = pool.submit(complete, client, temperature=0)
        answers = list(pool.map(lambda own: complete(client, *own[:2], n=4), asked))
    assert free.result()[0].token_ids == alone
    for (model, extra, holds), choices in zip(asked, answers, strict=True):
        for choice in choices:
            assert (choice.finish_reason, bool(holds(choice.text))) == ("stop", True), (
                model,
                extra,
            )


def test_a_json_object(client):
    closing = dict.fromkeys(byte_tokenizer().encode('"}]'), 6)
    extra = {"response_format": {"type": "json_object"}}
    choices = complete(client, extra=extra, n=8, logit_bias=closing)
    assert {type(json.loads(choice.text)) for choice in choices} == {dict}


def test_greedy_takes_the_likeliest_token_that_is_allowed(client, zoo, adapters):
    (choice,) = complete(client, extra={"regex": "[a-m]{12}"}, temperature=0, logprobs=0)
    tokens, allowed = choice.token_ids, byte_tokenizer().encode("abcdefghijklm")
    rows = reference_logprobs(zoo.model("llama"), adapters["plain"], PROMPT + tokens)[-13:]
    assert tokens == [allowed[row[allowed].argmax()] for row in rows[:12]] + [1]
    assert choice.logprobs.token_logprobs == pytest.approx(rows[range(13), tokens], abs=1e-3)


def test_an_adapters_added_token_may_be_part_of_the_answer(client):
    fields = {"extra": {"guided_choice": [f"{ADDED}!"]}, "temperature": 0}
    (choice,) = complete(client, "grown", logit_bias={VOCABULARY: 100}, **fields)
    assert (choice.text, choice.token_ids[0]) == (f"{ADDED}!", VOCABULARY)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"guided_json": "{"}, "not valid JSON"), ({"guided_json": {"type": "lamp"}}, "lamp"),
        ({"guided_json": {"$ref": "#/lost"}}, "lost"), ({"regex": "(a"}, "cannot be used"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"guided_json": {"const": "x" * 300_000}}, "longer than"),
        ({"guided_json": CHAIN}, "too deeply"), ({"regex": "a?" * 60_000}, "to compile"),
        ({"regex": "(" + " " * 200_000}, "cannot be used"),
        ({"guided_choice": []}, "choice"), ({"ebnf": "root ::= ("}, "cannot be"),
        ({"regex": "a", "guided_choice": ["a"]}, "one constraint"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_a_bad_constraint_is_a_400(client, extra, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(client, extra=extra)
    assert complete(client, extra={"guided_choice": [cause]})[0].text == cause


def random_schema(draw, depth=0):
    leaves = [
        {"type": "string", "maxLength": 20}, {"type": "integer", "minimum": -5, "maximum": 120},
        {"type": "boolean"}, {"enum": ["red", "grün", 3, None]},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$", "maxLength": 8},
    ]  # fmt: skip
    if depth == 2 or (depth and draw.random() < 0.6):
        return draw.choice(leaves)
    if depth and draw.random() < 0.5:
        return {"type": "array", "items": random_schema(draw, 2), "minItems": 1, "maxItems": 3}
    names = draw.sample(["name", "age", "städte", "a b", "ok"], 3)
    properties = {name: random_schema(draw, depth + 1) for name in names}
    return {"properties": properties, "required": names[:2], "additionalProperties": False}


class City(BaseModel):
    name: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


def test_on_smollm_every_answer_that_finishes_validates():
    def ask(seed):
        schema = {"type": "object"} | random_schema(random.Random(seed))
        form = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
        model = ["base", "json", "emoji", "pirate"][seed % 4]
        return schema, chat.create(model=model, response_format=form, seed=seed, **fields).choices[
            0
        ]

    fields = {"messages": [{"role": "user", "content": "Describe a city."}], "max_tokens": 80}
    with with_ranks(SMOLLM, lora_dir=EXAMPLES, dtype="auto", cache_memory="256MiB") as client:
        chat = client.openai.chat.completions
        with ThreadPoolExecutor(24) as pool:
            answers = list(pool.map(ask, range(24)))
        parsed = chat.parse(model="pirate", response_format=City, temperature=0, **fields)
    finished = [(schema, own) for schema, own in answers if own.finish_reason == "stop"]
    assert len(finished) >= 20
    for schema, choice in finished:
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert isinstance(parsed.choices[0].message.parsed, City)
