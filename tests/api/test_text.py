"""Text that is made a token at a time equals text that is made at once."""

import json
import random

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from cluster.text.detokenizer import Detokenizer, StopFilter, StopString
from cluster.text.tokenizer import Tokenizer
from lora.checkpoint.refusal import RefusedError
from tests.tiny import SMOLLM

WORDS = ["the", "a", " ", "  ", "\n", "é", "日本語", "🎉", "👩‍👩‍👧", "."]


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizers(request, tmp_path_factory):
    model = SMOLLM
    if request.param == "sentencepiece":  # Llama 2's kind: byte fallback, and a dropped first space
        model = tmp_path_factory.mktemp("sentencepiece")
        pieces = [
            "<unk>",
            "<s>",
            "</s>",
            *(f"<0x{byte:02X}>" for byte in range(256)),
            *"▁thea",
            "▁a",
        ]
        LlamaTokenizer({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")]).save_pretrained(
            model
        )
    return Tokenizer(str(model)), AutoTokenizer.from_pretrained(model)


@pytest.mark.parametrize("skip", [True, False])
def test_detokenizing(tokenizers, skip):
    ours, reference = tokenizers
    for seed in range(300):
        draw = random.Random(seed)
        text = "".join(draw.choices([*WORDS, reference.eos_token], k=16))
        tokens = reference.encode(text, add_special_tokens=False)
        cut = draw.choice(
            [i for i in range(len(tokens)) if "\ufffd" not in reference.decode(tokens[:i])]
        )
        prompt, output = tokens[:cut], tokens[cut:]
        detokenizer = Detokenizer(ours, prompt, skip)
        pieces = [*map(detokenizer.push, output), detokenizer.flush()]
        before, whole = (
            reference.decode(t, skip_special_tokens=skip) for t in (prompt, prompt + output)
        )
        assert before + "".join(pieces) == whole, seed


def test_any_tokens_at_all_decode_as_the_tokenizer_decodes_them(tokenizers):
    ours, reference = tokenizers
    parts = [t for t in range(ours.size) if "\ufffd" in reference.decode([t])]
    whole = reference.encode("the a é", add_special_tokens=False)
    for seed in range(500):
        draw = random.Random(seed)
        tokens = [draw.choice(draw.choice([parts, whole])) for _ in range(12)]
        detokenizer = Detokenizer(ours, [], False)
        text = "".join([*map(detokenizer.push, tokens), detokenizer.flush()])
        # SentencePiece's decoder takes back a whole character if a bad byte follows. We cannot.
        is_taken_back = ours.byte_tokens and text.count("\ufffd") < reference.decode(tokens).count(
            "\ufffd"
        )
        assert text == reference.decode(tokens) or is_taken_back, seed


def test_the_work_for_a_token_does_not_grow_with_the_text(tokenizers, monkeypatch):
    (ours, reference), decoded = tokenizers, []
    decode, tokens = ours.decode, reference.encode("\ufffd" * 4000, add_special_tokens=False)
    monkeypatch.setattr(ours, "decode", lambda some: decoded.append(len(some)) or decode(some))
    detokenizer = Detokenizer(ours, [], False)
    assert "".join(map(detokenizer.push, tokens)) == reference.decode(tokens)
    assert sum(decoded) < 100


def test_stop_strings_are_matched_step_by_step(monkeypatch):
    stops = [StopString("a" * 1023 + chr(256 + n)) for n in range(64)]
    steps = []
    after = StopString.advance
    monkeypatch.setattr(StopString, "advance", lambda *given: steps.append(1) or after(*given))
    stop_filter = StopFilter(stops, False)
    assert "".join(stop_filter.push("a") for _ in range(2000)) == "a" * 977
    assert len(steps) == 64 * 2000


def test_a_tokens_bytes_are_its_own(tokenizers):
    ours, reference = tokenizers
    tokens = reference.encode("a a 🎉é", add_special_tokens=False)
    assert b"".join(map(ours.piece_bytes, tokens)).decode().strip() == "a a 🎉é"


@pytest.mark.parametrize("keep", [False, True])
def test_stop_strings_however_the_text_is_cut(keep):
    for seed in range(500):
        draw = random.Random(seed)
        text = "".join(draw.choices("abc", k=30))
        stops = ["".join(draw.choices("abc", k=draw.randint(2, 5))) for _ in range(2)]
        prefixes = (text[:end] for end in range(31))
        hit = next((prefix for prefix in prefixes if prefix.endswith(tuple(stops))), None)
        expected = text if hit is None else hit
        if hit and not keep:
            expected = hit[: -max(len(stop) for stop in stops if hit.endswith(stop))]

        stop_filter, found, rest = StopFilter([*map(StopString, stops)], keep), "", text
        while rest and not stop_filter.matched:
            size = draw.randint(0, 4)
            found, rest = found + stop_filter.push(rest[:size]), rest[size:]
        assert (found + stop_filter.flush(), bool(stop_filter.matched)) == (
            expected,
            hit is not None,
        ), seed


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("tokenizer_config.json", {"chat_template": "own"}),
        ("tokenizer_config.json", {"chat_template": [{"name": "default", "template": "own"}]}),
        ("chat_template.json", {"chat_template": "{% generation %}own{% endgeneration %}"}),
    ],
)
def test_each_form_of_an_adapters_template(zoo, tmp_path, name, fields):
    (tmp_path / name).write_text(json.dumps(fields))
    base, messages = Tokenizer(str(zoo.model("llama")), "flag"), [{"role": "user", "content": "x"}]
    own = base.for_adapter(tmp_path)
    assert (own.render_chat(messages, {}), base.render_chat(messages, {})) == ("own", "flag")


def test_an_adapters_stop_tokens_and_broken_template(zoo, tmp_path):
    base = Tokenizer(str(zoo.model("llama")))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [9]}')
    assert (base.for_adapter(tmp_path).stop_tokens, base.stop_tokens) == ({0, 1, 9}, {1})
    (tmp_path / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(RefusedError, match="tokenizer files"):
        base.for_adapter(tmp_path)
