"""Tokenizer files and chat templates as trainers leave them, against transformers."""

import io
import json
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
from transformers import AutoTokenizer

from cluster.text.tokenizer import Tokenizer
from tests.api.asking import error_of, upload
from tests.api.dialects import TOOLS
from tests.api.engineless import ScriptedEngines
from tests.model_configs import VOCABULARY
from tests.tiny import byte_tokenizer


@pytest.fixture
def adapter(zoo, tmp_path):
    return shutil.copytree(zoo.adapter("llama", "o"), tmp_path / "adapter")


@pytest.fixture(scope="module")
def sentencepiece_model(zoo, tmp_path_factory):
    """A base with Llama 2's kind of tokenizer, and only the file that SentencePiece wrote."""
    folder, draw = tmp_path_factory.mktemp("sentencepiece") / "model", random.Random(0)
    shutil.copytree(zoo.model("llama"), folder, ignore=shutil.ignore_patterns("tokenizer*"))
    lines = (" ".join(draw.choices(["the", "rain", "in", "spain", "a"], k=9)) for _ in range(200))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=(file := io.BytesIO()), model_type="bpe",
        vocab_size=285, byte_fallback=True, minloglevel=2,
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tokens_of(client, **body):
    response = client.post("/tokenize", json={"model": "a"} | body)
    assert response.is_success, response.text
    return response.json()["tokens"]


@pytest.mark.parametrize("alone", [False, True], ids=["tokenizer.json", "added_tokens.json"])
def test_a_pad_token_with_no_row_spoils_only_the_prompts_that_hold_it(
    application, zoo, adapter, alone
):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<unused{n}>" for n in range(VOCABULARY - len(tokenizer))])
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    if alone:
        (adapter / "added_tokens.json").write_text(json.dumps({"[PAD]": VOCABULARY}))
    else:
        tokenizer.save_pretrained(adapter)
    client = application(zoo.model("llama"))
    assert "adds '[PAD]'" in upload(client, "a", adapter).text
    assert tokens_of(client, prompt="a[PAD]") == tokenizer.encode("a[PAD]")
    assert client.post("/v1/completions", json={"model": "a", "prompt": "a"}).is_success
    status, message = error_of(
        client.post("/v1/completions", json={"model": "a", "prompt": "a[PAD]"})
    )
    assert (status, "'[PAD]'" in message) == (400, True)


def test_an_upload_that_leaves_its_tokenizer_behind_is_told_so(application, zoo):
    client = application(zoo.model("llama"))
    (notice,) = upload(client, "a", zoo.adapter("llama", "added-saved")).json()["notices"]
    assert "those tokens decode to nothing" in notice
    assert upload(client, "b", zoo.adapter("llama", "saved")).json()["notices"] == []


@pytest.mark.parametrize("add_eos_token", [False, True])
@pytest.mark.parametrize("as_json", [False, True], ids=["tokenizer.model", "tokenizer.json"])
def test_a_trainers_sentencepiece_tokenizer_ends_no_prompt(
    application, sentencepiece_model, adapter, add_eos_token, as_json
):
    reference, text = AutoTokenizer.from_pretrained(sentencepiece_model), "the rain é"
    trained = AutoTokenizer.from_pretrained(sentencepiece_model, add_eos_token=add_eos_token)
    assert (trained.encode(text)[-1] == trained.eos_token_id) == add_eos_token
    if as_json:
        trained.save_pretrained(adapter)
    else:
        shutil.copy(sentencepiece_model / "tokenizer.model", adapter)
        settings = json.loads((sentencepiece_model / "tokenizer_config.json").read_text())
        settings["add_eos_token"] = add_eos_token
        (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    client = application(sentencepiece_model, lora_modules=[f"a={adapter}"])
    assert tokens_of(client, prompt=text) == reference.encode(text)
    assert tokens_of(client, prompt=f"{text}</s>") == reference.encode(f"{text}</s>")


def test_a_continued_message_and_its_answer_join_as_the_tokenizer_joins_them(
    application, sentencepiece_model
):
    reference, engines = AutoTokenizer.from_pretrained(sentencepiece_model), ScriptedEngines()
    engines.script = reference.encode("in spain", add_special_tokens=False)
    client = application(sentencepiece_model, engines)
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the rain"}]
    for continues, expected in (True, " in spain"), (False, "in spain"):
        (choice,) = client.openai.chat.completions.create(
            model="base", messages=messages[: 1 + continues],
            extra_body={"continue_final_message": continues},
        ).choices  # fmt: skip
        assert choice.message.content == expected


@pytest.mark.parametrize("as_tokens", [False, True])
def test_each_offset_points_at_its_token(application, sentencepiece_model, as_tokens):
    reference, engines = AutoTokenizer.from_pretrained(sentencepiece_model), ScriptedEngines()
    client, prompt = application(sentencepiece_model, engines), "the rain in"
    engines.script = reference.encode("spain a rain", add_special_tokens=False)
    prompt = reference.encode(prompt, add_special_tokens=False) if as_tokens else prompt
    body = {"model": "base", "prompt": prompt, "echo": True, "logprobs": 0}
    (choice,) = client.post("/v1/completions", json=body).json()["choices"]
    assert choice["text"] == "the rain in spain a rain"
    scores = choice["logprobs"]
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        shown = "" if token in ("<s>", "</s>") else token if offset else token.lstrip()
        assert choice["text"][offset:].startswith(shown), (token, offset)


def test_another_installed_package_does_not_choose_the_backend(zoo, monkeypatch):
    """With mistral-common installed, transformers takes its backend unless it is told not to."""
    seen, load = [], AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        AutoTokenizer, "from_pretrained", lambda *a, **k: seen.append(k) or load(*a, **k)
    )
    Tokenizer(str(zoo.model("mistral")))
    assert [options["mistral_format"] for options in seen] == [False]


PARTS = [
    {"type": "text", "text": "one", "lang": "en"},
    {"type": "text", "text": "two", "lang": "fr"},
]
BY_PART = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}[{{ p.lang }}]{{ p.text }}{% endfor %}{% endif %}{% endfor %}"
)
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a":true}'}, "n": 1}
CALLED = [{"role": "assistant", "content": "", "tool_calls": [CALL]}]
RETURNS = {"type": "function", "function": {"name": "f", "return": {"type": "string"}}}
DOCUMENTS = [{"title": "Rain", "text": "It falls."}]


@pytest.mark.parametrize(
    ("template", "messages", "fields"),
    [
        (BY_PART, [{"role": "user", "content": PARTS}], {}),
        ("{{ messages | tojson }}", [{"content": PARTS, "role": "user", "name": "é"}], {}),
        ("{{ messages[0].role }}", [{"role": "ipython", "content": "4"}], {}),
        ("{{ messages[0].role == 'developer' }}", [{"role": "developer", "content": "4"}], {}),
        ("{{ documents | tojson }}", [{"role": "user", "content": "a"}], {"documents": DOCUMENTS}),
        (
            "{{ tools | tojson }}{{ bos_token }}",
            [{"role": "user", "content": "a"}],
            {"tools": TOOLS},
        ),
        ("{{ tools | tojson }}", CALLED, {"tools": [RETURNS]}),
        (
            "{% for c in messages[0].tool_calls %}{{ c.n }}{{ c.function.arguments }}{% endfor %}",
            CALLED,
            {},
        ),
        ("{{ '' + messages[0].tool_calls[0].function.arguments }}", CALLED, {}),
    ],
)
def test_a_template_sees_what_transformers_shows_it(
    application, zoo, adapter, template, messages, fields
):
    (adapter / "chat_template.jinja").write_text(template)
    client = application(zoo.model("llama"), lora_modules=[f"a={adapter}"])
    expected = byte_tokenizer().apply_chat_template(messages, chat_template=template, **fields)
    assert tokens_of(client, messages=messages, **fields) == expected.input_ids


@pytest.mark.parametrize(
    "template", ["{{ messages[0].content }}", "{{ '' + messages[0].content }}"]
)
def test_a_template_that_reads_only_text_gets_the_parts_joined(application, zoo, adapter, template):
    (adapter / "chat_template.jinja").write_text(template)
    client = application(zoo.model("llama"), lora_modules=[f"a={adapter}"])
    messages = [{"role": "user", "content": PARTS}]
    assert tokens_of(client, messages=messages) == byte_tokenizer().encode("one\ntwo")


@pytest.mark.parametrize(
    ("template", "messages", "text"),
    [
        ("{{ messages[0].tool_calls[0].function.arguments | tojson }}", CALLED, '{"a": true}'),
        (
            "A developer is a {{ messages[0].role }}",
            [{"role": "developer", "content": ""}],
            "A developer is a system",
        ),
    ],
)
def test_the_apis_own_forms_become_those_that_a_template_reads(
    application, zoo, adapter, template, messages, text
):
    (adapter / "chat_template.jinja").write_text(template)
    client = application(zoo.model("llama"), lora_modules=[f"a={adapter}"])
    assert tokens_of(client, messages=messages) == byte_tokenizer().encode(text)


def test_a_lone_copy_of_the_vocabulary_changes_nothing(
    application, zoo, sentencepiece_model, adapter
):
    template, messages = "{{ bos_token }}a{{ eos_token }}", [{"role": "user", "content": ""}]
    (adapter / "chat_template.jinja").write_text(template)
    for model, name in (
        (sentencepiece_model, "tokenizer.model"),
        (zoo.model("llama"), "tokenizer.json"),
    ):
        copy = Path(shutil.copy(model / name, adapter))
        reference = AutoTokenizer.from_pretrained(model)
        client = application(model, lora_modules=[f"a={adapter}"])
        assert tokens_of(client, prompt="a") == reference.encode("a")
        expected = reference.apply_chat_template(messages, chat_template=template).input_ids
        assert tokens_of(client, messages=messages) == expected
        copy.unlink()


def test_an_older_special_tokens_map_wins_over_the_config(application, zoo, adapter):
    (tokenizer := byte_tokenizer()).add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template, messages = "a{{ eos_token }}", [{"role": "user", "content": ""}]
    tokenizer.save_pretrained(adapter)
    (adapter / "special_tokens_map.json").write_text('{"eos_token": "<|end|>"}')
    client = application(zoo.model("llama"), lora_modules=[f"a={adapter}"])
    expected = AutoTokenizer.from_pretrained(adapter).apply_chat_template(messages).input_ids
    assert tokens_of(client, messages=messages) == expected


def test_a_tool_use_template_in_a_folder_of_its_own(application, zoo, adapter):
    tokenizer, messages = byte_tokenizer(), [{"role": "user", "content": "a"}]
    tokenizer.chat_template = {"default": "plain", "tool_use": "{{ tools | length }} tools"}
    tokenizer.save_pretrained(adapter)
    assert (adapter / "additional_chat_templates" / "tool_use.jinja").exists()
    upload(client := application(zoo.model("llama")), "a", adapter)
    for fields in {}, {"tools": TOOLS}:
        expected = AutoTokenizer.from_pretrained(adapter).apply_chat_template(messages, **fields)
        assert tokens_of(client, messages=messages, **fields) == expected.input_ids
