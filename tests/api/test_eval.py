"""`polyrank eval` against the losses of transformers + PEFT."""

import json
import shutil

import pytest
import torch

import polyrank
from deploy.offline.examples import read_examples
from tests.tiny import TOLERANCE, byte_tokenizer, reference_model

CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Ho"},
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "Because."},
]
LINES = [
    {"text": "Plain text, é and all. " * 9, "id": 7},
    {"prompt": "Two and two: ", "completion": "four"},
    {"messages": CHAT},
    {"prompt": CHAT[:1], "completion": CHAT[1:2]},
    {"prompt": "Nothing follows", "completion": ""},
]


def labelled(line):
    """A line's tokens, and its labels as a trainer gives them to the model."""
    tokenizer = byte_tokenizer()
    if "text" in line:
        prompt, whole = [], tokenizer(line["text"]).input_ids
    elif isinstance(line.get("prompt"), str):
        prompt, whole = tokenizer([line["prompt"], line["prompt"] + line["completion"]]).input_ids
    else:
        messages = line.get("messages") or line["prompt"] + line["completion"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True).input_ids
        whole = tokenizer.apply_chat_template(messages).input_ids
    return torch.tensor([whole]), torch.tensor([[-100] * len(prompt) + whole[len(prompt) :]])


@torch.no_grad()
def reference(model, adapter):
    peft, total, tokens = reference_model(model, adapter), 0, 0
    for ids, labels in map(labelled, LINES):
        if count := int((labels[0, 1:] != -100).sum()):
            total += count * peft(input_ids=ids, labels=labels).loss.item()
            tokens += count
    return {"loss": pytest.approx(total / tokens, abs=TOLERANCE), "tokens": tokens}


@pytest.fixture
def evaluate(zoo, tmp_path):
    def run(lines, *words):
        (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
        flags = "--dtype", "float32", "--cache-memory", "8MiB", "--device", "cpu"
        command = "eval", zoo.model("llama"), *words, "--data", data, *flags
        return polyrank.main([*map(str, command)])

    return run


def test_a_runs_checkpoints_are_ranked_by_the_losses_that_peft_gives(
    evaluate, zoo, tmp_path, capsys
):
    model, folders = zoo.model("llama"), [zoo.adapter("llama", "saved-head")]
    for step, kind in (50, "all-r3"), (100, "dora"), (1000, "all-r24"):
        folders.append(tmp_path / "run" / f"checkpoint-{step}")
        shutil.copytree(zoo.adapter("llama", kind), folders[-1])
    assert evaluate(LINES, tmp_path / "run", folders[0], "--json") == 0
    printed = capsys.readouterr()
    rows = json.loads(printed.out)
    expected = {str(own or model): reference(model, own) for own in [None, *folders]}
    assert {row.pop("name"): row for row in rows} == expected
    assert (losses := [row["loss"] for row in rows]) == sorted(losses)
    assert "25/25" in printed.err


def test_a_line_that_is_too_long_is_named(evaluate, capsys):
    assert evaluate([{"text": "short"}, {"text": "long" * 999}]) == 1
    assert "line 2, with " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not valid JSON"), (b'{"text": "\xe9"}', "not UTF-8"),
        (b'{"input": "a"}', "it needs text"), (b'["a"]', "it needs text"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "end with the assistant's"),
        (b'{"messages": [{"role": "user"}, 7, {"role": "assistant"}]}', "messages"),
    ],
)  # fmt: skip
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    (data := tmp_path / "data").write_bytes(b'\xef\xbb\xbf{"text": "a"}\r\n\r\n' + line)
    with pytest.raises(ValueError, match=f"line 3 .*{cause}"):
        read_examples(data)
