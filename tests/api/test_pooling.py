"""Classifiers and embedders on the generating base, against transformers + PEFT."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers.processors import TemplateProcessing
from torch.nn.functional import normalize
from transformers import AutoTokenizer

from lora.checkpoint.files import checked_digest, read_plan
from lora.checkpoint.folder import CONFIG, WEIGHTS
from lora.checkpoint.refusal import RefusedError
from tests.api.rayless import with_ranks
from tests.e2e.live import assert_parity
from tests.engine.test_families import with_tensors
from tests.heads import base_for, outputs, save_head
from tests.tiny import TOLERANCE, byte_tokenizer, random_prompt, reference_model
from worker.models.families import read_spec

PROMPT = random_prompt(45)
EMBED = "FEATURE_EXTRACTION"
TASKS = {"class": "SEQ_CLS", "token": "TOKEN_CLS", "embed": EMBED}
ST = "sentence_transformers.models."


def assert_close(found, expected):
    torch.testing.assert_close(torch.tensor(found), expected, atol=TOLERANCE, rtol=0)


def with_files(source, folder, **files):
    shutil.copytree(source, folder)
    for name, fields in files.items():
        path = folder / {"pooling": "1_Pooling/config.json"}.get(name, f"{name}.json")
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(fields))
    return folder


def modules(*kinds):
    return [{"type": ST + kind} for kind in ("Transformer", "Pooling", *kinds)]


def pool(client, model, tokens=PROMPT, route="/pooling", **fields):
    answer = client.post(route, json={"model": model, "input": tokens} | fields)
    assert answer.status_code == 200, answer.text
    item = answer.json()["data"][0]
    return item["data"] if route == "/pooling" else item


def check_each_task_beside_a_stream(client, model, adapters, generator):
    stream = client.openai.completions.create(
        model="chat", prompt=PROMPT, temperature=0, max_tokens=60, logprobs=0, stream=True,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )  # fmt: skip
    raw = {"use_activation": False}
    asked = [("class", raw), ("token", raw), ("embed", raw | {"task": "token_embed"})] * 2
    with ThreadPoolExecutor(3) as threads:  # the second round meets the prefix cache
        found = list(threads.map(lambda own: pool(client, own[0], **own[1]), asked))
    for (name, _), values in zip(asked, found, strict=True):
        assert_close(values, outputs(model, adapters[name], TASKS[name], PROMPT))
    assert_parity(list(stream), model, generator, PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks"), [("qwen3", 2), ("qwen3.5-vision", 1)])
def test_on_two_ranks_and_with_recurrent_state(zoo, tmp_path, family, ranks):
    model, generator = zoo.model(family), zoo.adapter(family, "all-r3")
    adapters = {name: save_head(tmp_path / name, model, task) for name, task in TASKS.items()}
    with with_ranks(
        model, lora_modules=adapters | {"chat": generator}, tensor_parallel_size=ranks,
        fully_sharded_loras=True, max_num_batched_tokens=16,
    ) as client:  # fmt: skip
        check_each_task_beside_a_stream(client, model, adapters, generator)


@pytest.fixture(scope="module")
def model(zoo):
    return zoo.model("llama")


@pytest.fixture(scope="module")
def adapters(zoo, model, tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    made = {name: save_head(root / name, model, task) for name, task in TASKS.items()}
    made["reward"] = save_head(root / "reward", model, "SEQ_CLS", 1, 304, use_dora=True)
    config = {"id2label": {"0": "no", "1": "yes", "2": "é"}, "pad_token_id": 1}
    as_trl = json.loads((made["class"] / CONFIG).read_text()) | {"task_type": None}
    made["labelled"] = with_files(
        made["class"], root / "labelled", config=config, adapter_config=as_trl
    )
    mean = {"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}
    made["mean"] = with_files(made["embed"], root / "mean", modules=modules(), pooling=mean)
    (tokenizer := byte_tokenizer()).backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    made["ends"] = with_files(made["embed"], root / "ends")
    tokenizer.save_pretrained(made["ends"])
    return made | {"chat": zoo.adapter("llama", "all-r3")}


@pytest.fixture(scope="module")
def client(model, adapters):
    with with_ranks(model, lora_modules=adapters, max_num_batched_tokens=13) as client:
        yield client


def test_each_task_in_small_chunks(client, model, adapters):
    check_each_task_beside_a_stream(client, model, adapters, adapters["chat"])


def test_classify_gives_probabilities_and_labels(client, model, adapters):
    padded = [*PROMPT, 1, 1]
    for name, config, labels in [
        ("class", {}, ["LABEL_0", "LABEL_1", "LABEL_2"]),
        ("labelled", {"pad_token_id": 1}, ["no", "yes", "é"]),
    ]:
        logits = outputs(model, adapters[name], "SEQ_CLS", padded, **config)
        for route in "/classify", "/v1/classify":
            item = pool(client, name, padded, route)
            assert_close(item["probs"], logits.softmax(0))
            assert (item["label"], item["num_classes"]) == (labels[logits.argmax()], 3)


def test_a_reward_with_added_tokens_in_vllms_and_sglangs_forms(client, model, adapters):
    tokens = [*PROMPT, 303]
    reward = outputs(model, adapters["reward"], "SEQ_CLS", tokens, 1, vocabulary=304)
    assert_close(pool(client, "reward", tokens, "/classify")["probs"], reward.sigmoid())
    for route in "/classify", "/encode":
        body = {"input_ids": tokens, "lora_path": "reward"}
        assert_close(client.post(route, json=body).json()["embedding"], reward)
        (answer,) = client.post(route, json=body | {"input_ids": [tokens]}).json()
        assert answer["meta_info"]["prompt_tokens"] == len(tokens)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    chat = byte_tokenizer().apply_chat_template(messages).input_ids
    assert pool(client, "reward", None, messages=messages) == pool(client, "reward", chat)


def test_embeddings_through_the_official_client(client, model, adapters):
    def embed(name, texts, **fields):
        answer = client.openai.embeddings.create(model=name, input=texts, **fields)
        return [item.embedding for item in answer.data]

    def states(tokens):
        return outputs(model, adapters["embed"], EMBED, tokens)

    texts, full = ["Hello there", "é"], random_prompt(512)
    last = torch.stack([states(byte_tokenizer().encode(text))[-1] for text in texts])
    assert_close(embed("embed", texts), normalize(last))
    assert_close(
        embed("embed", texts, dimensions=7, encoding_format="float"), normalize(last[:, :7])
    )
    assert_close(embed("embed", full), normalize(states(full)[-1:]))
    for _ in "ab":  # a prefix hit may skip none of a mean's tokens
        assert_close(embed("mean", PROMPT)[0], states(PROMPT).mean(0))
    tokenizer = AutoTokenizer.from_pretrained(adapters["ends"])
    for most in None, 6:
        tokens = tokenizer.encode(texts[0], truncation=bool(most), max_length=most)
        assert tokens[-1] == 1
        found = embed("ends", texts[0], extra_body={"truncate_prompt_tokens": most})
        assert_close(found, normalize(states(tokens)[-1:]))


def test_an_upload_keeps_the_files_that_say_how_to_pool(client, adapters):
    for name in "mean", "labelled":
        paths = filter(Path.is_file, adapters[name].rglob("*"))
        files = [("file", (path.name, path.read_bytes())) for path in paths]
        card = client.put(f"/v1/adapters/{name}2", files=files).json()
        assert card["digest"] == checked_digest(adapters[name])
    assert (
        "twice"
        in client.put("/v1/adapters/x", files=[*files, ("file", ("config.json", b"{}"))]).text
    )


def test_a_classifier_whose_trainer_may_have_changed_the_pad_token_gets_a_notice(
    client, adapters, tmp_path
):
    (tokenizer := byte_tokenizer()).pad_token = "</s>"
    for name, count in ("class", 1), ("labelled", 0):
        tokenizer.save_pretrained(folder := with_files(adapters[name], tmp_path / name))
        notices = client.put("/v1/adapters/padded", json={"source": str(folder)}).json()["notices"]
        assert sum("pads with EOS" in notice for notice in notices) == count


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/completions", {"model": "class", "prompt": "a"}, "its task is classify"),
        ("/v1/embeddings", {"model": "class", "input": "a"}, "its task is classify"),
        ("/classify", {"model": "token", "input": "a"}, "its task is token_classify"),
        ("/classify", {"model": "embed", "input": "a"}, "its task is embed"),
        ("/pooling", {"model": "chat", "input": "a"}, "its task is generate"),
        ("/v1/embeddings", {"input": "a"}, "--runner pooling"),
        ("/v1/embeddings", {"model": "embed", "input": "a", "dimensions": 41}, "has 40 values"),
        ("/v1/embeddings", {"model": "embed", "input": [3] * 513}, "maximum context length is 512"),
        ("/v1/embeddings", {"model": "embed", "input": ["a", ""]}, "empty"),
        ("/v1/embeddings", {"model": "embed"}, "give one of"),
        ("/pooling", {"model": "embed", "input": [[3] * 500] * 400, "task": "token_embed"}, "size"),
        ("/v1/completions", {"model": "base", "prompt": "a", "lora": [{"name": "class"}]}, "task"),
    ],
)
def test_what_a_model_cannot_do_is_a_400(client, route, body, cause):
    answer = client.post(route, json=body)
    assert (answer.status_code, cause in answer.text) == (400, True), answer.text


def test_adapters_that_are_refused(client, model, adapters, tmp_path):
    tensors = {k: v for k, v in load_file(adapters["class"] / WEIGHTS).items() if "score" not in k}
    maximum = {"pooling_mode_max_tokens": True}
    for cause, folder in {
        "random one": with_tensors(adapters["class"], tmp_path / "a", tensors),
        "Dense": with_files(adapters["mean"], tmp_path / "b", modules=modules("Dense")),
        "max_tokens": with_files(adapters["mean"], tmp_path / "c", pooling=maximum),
        "cannot be read": with_files(adapters["class"], tmp_path / "d", config={"id2label": [1]}),
    }.items():
        answer = client.put("/v1/adapters/x", json={"source": str(folder)})
        assert (answer.status_code, cause in answer.text) == (400, True), answer.text


def test_the_tensors_decide_where_task_type_is_null(model, adapters, tmp_path):
    targets = read_spec(model).lora_targets
    for name, task in [("class", "classify"), ("token", "token_classify"), ("embed", "embed")]:
        config = json.loads((adapters[name] / CONFIG).read_text()) | {"task_type": None}
        folder = with_files(adapters[name], tmp_path / name, adapter_config=config)
        assert read_plan(folder, targets).task == task
    config = json.loads((adapters["class"] / CONFIG).read_text()) | {"task_type": "CAUSAL_LM"}
    with pytest.raises(RefusedError, match="score"):
        read_plan(with_files(adapters["class"], tmp_path / "x", adapter_config=config), targets)


def test_a_generating_adapters_digest_ignores_a_models_config(adapters, tmp_path):
    folder = with_files(adapters["chat"], tmp_path / "a", config={"model_type": "llama"})
    assert checked_digest(folder) == checked_digest(adapters["chat"])


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS.values())
def test_a_base_that_was_saved_with_no_lm_head(model, tmp_path, task):
    base = shutil.copytree(model, tmp_path / "base", ignore=shutil.ignore_patterns("model*"))
    base_for(model, task, num_labels=3).save_pretrained(base)
    adapter = save_head(tmp_path / "full", base, task)
    tensors = {k: v for k, v in load_file(adapter / WEIGHTS).items() if "score" not in k}
    headless = with_tensors(adapter, tmp_path / "headless", tensors)
    config = json.loads((adapter / CONFIG).read_text())
    fields = {"use_activation": False, "task": "token_embed" if task == EMBED else None}
    with with_ranks(base, lora_modules={"a": headless}) as client:
        assert_close(pool(client, "base", **fields), outputs(base, None, task, PROMPT))
        # With a task_type, PEFT insists on a head in the adapter.
        (headless / CONFIG).write_text(
            json.dumps(config | {"task_type": None, "modules_to_save": None})
        )
        assert_close(pool(client, "a", **fields), outputs(base, headless, task, PROMPT))
        refused = client.post("/v1/completions", json={"model": "base", "prompt": "a"})
        assert (refused.status_code, "cannot generate" in refused.text) == (400, True)


@pytest.mark.slow
def test_a_pooling_runner_embeds_with_the_base_and_its_generating_adapters(model, adapters):
    settings = {"runner": "pooling", "pooler_config": '{"pooling_type": "MEAN"}'}
    with with_ranks(model, lora_modules={"chat": adapters["chat"]}, **settings) as client:
        for name in "base", "chat":
            reference = reference_model(model, adapters.get(name))
            with torch.no_grad():
                states = reference(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
            assert_close(pool(client, name), normalize(states[-1].mean(1))[0])
