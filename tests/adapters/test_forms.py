"""Forms that trainers write, some of which PEFT would misread. Each is served as it was meant."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lora.checkpoint.files import read_plan
from lora.checkpoint.folder import CONFIG, PICKLED_WEIGHTS, WEIGHTS
from lora.checkpoint.refusal import RefusedError
from tests.harness import Local, describe
from tests.tiny import TOLERANCE, random_prompt, reference_model, save_adapter
from worker.models.families import read_spec

PROMPT = random_prompt(30)
LAYER = "base_model.model.model.layers.0"


def rewritten(source, folder, change=dict, **config):
    shutil.copytree(source, folder)
    tensors = change(load_file(folder / WEIGHTS))
    save_file(
        {key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / WEIGHTS
    )
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | config))
    return folder


def assert_answers_as(model, adapter, reference, prompt=PROMPT):
    (answer,) = (driver := Local(model)).finish(driver.ask(adapter, prompt))
    with torch.no_grad():
        expected = (
            reference(torch.tensor([prompt + answer.tokens])).logits[0, -7:-1].log_softmax(-1)
        )
    for update, row in zip(answer.updates, expected.tolist(), strict=True):
        assert max(abs(value - row[token]) for token, value in update.logprobs.top) < TOLERANCE


@pytest.mark.parametrize(
    ("model", "old", "new"),
    [
        ("qwen3.5-vision", "model.language_model.", "model."),
        ("qwen3.5-vision", "model.language_model.", "language_model.model."),
        ("qwen3.5", "model.layers.", "model.language_model.layers."),
    ],
)
def test_keys_of_the_familys_other_class(zoo, tmp_path, model, old, new):
    original = zoo.adapter(model, "in_proj_qkv+in_proj_z")
    renamed = rewritten(
        original, tmp_path / "a", lambda ts: {k.replace(old, new): t for k, t in ts.items()}
    )
    assert load_file(renamed / WEIGHTS).keys() != load_file(original / WEIGHTS).keys()
    assert_answers_as(zoo.model(model), renamed, reference_model(zoo.model(model), original))


def test_a_trainers_checkpoint_with_a_regex_and_vision_keys(zoo, tmp_path):
    model, folder = zoo.model("qwen3.5-vision"), tmp_path / "checkpoint-1640"
    targets = r"^model\.(language_model.*\.in_proj_(qkv|z)|visual.*\.(qkv|linear_fc1))$"
    save_adapter(
        folder, model, target_modules=targets, rank_pattern={r"^model\.language_model\..*_z": 3}
    )
    for name in ("optimizer.pt", "trainer_state.json", "additional_config.json"):
        (folder / name).write_text("{}")
    lora_targets = read_spec(model).lora_targets
    text_only = replace(lora_targets, tower=None)  # as with --language-model-only
    assert len(read_plan(folder, text_only).inert) == 6
    assert len(read_plan(folder, lora_targets).tower.updates) == 3
    assert_answers_as(model, folder, reference_model(model, folder))
    with pytest.raises(RefusedError, match="such as checkpoint-1640"):
        read_plan(tmp_path, lora_targets)
    with pytest.raises(RefusedError, match="do not affect text"):
        read_plan(save_adapter(tmp_path / "vision", model, target_modules=["qkv"]), text_only)


def test_the_older_vision_layout_with_the_head_named_in_full(zoo, tmp_path):
    def older(tensors):
        moves = (
            ("model.language_model.", "language_model.model."),
            ("lm_head", "language_model.lm_head"),
        )
        return {key.replace(*moves[0]).replace(*moves[1]): t for key, t in tensors.items()}

    model, original = zoo.model("gemma3-vision"), zoo.adapter("gemma3-vision", "saved-head")
    adapter = rewritten(original, tmp_path / "a", older, modules_to_save=["language_model.lm_head"])
    assert_answers_as(model, adapter, reference_model(model, original))


@pytest.mark.parametrize("name", ["tables", "token-rows"])
def test_a_tied_config_over_two_different_tables(zoo, tmp_path, name):
    model = shutil.copytree(zoo.model("llama"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    driver = Local(model)
    driver.verify(driver.ask(zoo.adapter("llama", "o"), PROMPT))
    with pytest.raises(RefusedError, match="set tie_word_embeddings to false"):
        driver.ask(zoo.adapter("llama", name), PROMPT)


def test_a_pickled_file(zoo, tmp_path):
    model, original = zoo.model("llama"), zoo.adapter("llama", "dora")
    reference_model(model, original).save_pretrained(tmp_path, safe_serialization=False)
    assert not (tmp_path / WEIGHTS).exists()
    assert_answers_as(model, tmp_path, reference_model(model, original))

    data = (path := tmp_path / PICKLED_WEIGHTS).read_bytes()
    for save, cause in [
        (lambda: path.write_bytes(data[:-200]), "cut off"),
        (lambda: path.write_bytes(b""), "cut off"),
        (lambda: torch.save({"key": tmp_path}, path), "more than tensors"),
        (lambda: torch.save([torch.ones(1)], path), "more than tensors"),
    ]:
        save()
        with pytest.raises(RefusedError, match=cause):
            read_plan(tmp_path, read_spec(model).lora_targets)


def test_a_plain_base_key_applies_to_its_own_adapter_alone(zoo, tmp_path):
    model, extra = zoo.model("qwen2"), {"base_model.model.model.norm.weight": torch.rand(40) + 0.5}
    extra["base_model.model.lm_head.weight"] = (
        torch.randn(301, 40) / 6
    )  # tied, so the embedding too
    adapter = rewritten(zoo.adapter("qwen2", "o"), tmp_path / "a", lambda tensors: tensors | extra)
    driver = Local(model)
    driver.verify(driver.ask(adapter, PROMPT), driver.ask(None, PROMPT))


def test_saved_tables_cost_pages_only_where_they_differ_from_the_base(zoo, tmp_path):
    def nudge(tensors):
        return {
            key: t + 0.1 * key.endswith("lm_head.base_layer.weight") * t.flip(0)
            for key, t in tensors.items()
        }

    driver, original = Local(zoo.model("llama")), zoo.adapter("llama", "tables-dora")
    changed = rewritten(original, tmp_path / "a", nudge)
    same, other = describe(original, driver.rank_plan), describe(changed, driver.rank_plan)
    assert (len(same.copies), len(other.copies)) == (2, 1)
    assert other.pages - same.pages == 15  # 301 rows of 48, at 21 to a page
    driver.verify(driver.ask(changed, PROMPT))


@pytest.mark.parametrize("rslora", [False, True])
def test_experts_one_by_one_as_transformers_4_saved_them(zoo, tmp_path, rslora):
    """Judged by merging by hand, since PEFT's conversion misses the rsLoRA scale."""
    model, tensors = zoo.model("qwen3-moe"), {}
    merged = reference_model(model)
    mlp = merged.model.layers[0].mlp
    weights = {"gate": mlp.gate.weight.data}
    for expert in range(4):  # the fifth is left alone
        gate, up = mlp.experts.gate_up_proj.data[expert].chunk(2)
        parts = {"gate": gate, "up": up, "down": mlp.experts.down_proj.data[expert]}
        weights |= {f"experts.{expert}.{name}_proj": weight for name, weight in parts.items()}
    for name, weight in weights.items():
        a, b = torch.randn(4, weight.shape[1]) / 8, torch.randn(weight.shape[0], 4) / 8
        tensors |= {f"{LAYER}.mlp.{name}.lora_A.weight": a, f"{LAYER}.mlp.{name}.lora_B.weight": b}
        weight += (4 if rslora else 2) * b @ a
    config = {
        "r": 4,
        "lora_alpha": 8,
        "use_rslora": rslora,
        "target_modules": ["gate", "gate_proj", "up_proj", "down_proj"],
    }
    adapter = rewritten(zoo.adapter("qwen3-moe", "o"), tmp_path / "a", lambda _: tensors, **config)
    assert_answers_as(model, adapter, merged)


@pytest.mark.parametrize(
    ("model", "name", "config", "drop", "cause"),
    [
        ("llama", "dora", {"use_dora": False}, None, "use_dora is not set"),
        (
            "llama",
            "dora",
            {},
            "0.mlp.up_proj.lora_magnitude",
            "up_proj has no lora_magnitude_vector",
        ),
        ("llama", "lora-bias", {"lora_bias": False}, None, "lora_bias is not set"),
        ("llama", "saved", {}, "model.norm", "modules_to_save names model.norm"),
        ("llama", "token-rows", {}, "tokens_delta", "no rows for it"),
        ("llama", "token-rows", {"trainable_token_indices": None}, None, "tokens_delta has no use"),
        ("llama", "token-rows", {"trainable_token_indices": [1, 2]}, None, r"expected \[2, 40\]"),
        (
            "llama",
            "token-rows",
            {"trainable_token_indices": [1, 2, 301]},
            None,
            "within the vocabulary",
        ),
        (
            "llama",
            "shrunk",
            {},
            "lm_head",
            "resized to 258, but the file has no weight for lm_head",
        ),
        ("llama", "added-lora", {}, "base_layer.weight", r"expected \[8, 301\]"),
        ("llama", "activated", {"alora_invocation_tokens": [301]}, None, "outside the vocabulary"),
        ("llama", "activated", {"task_type": None}, None, "needs task_type"),
        ("llama", "saved", {"alora_invocation_tokens": [3]}, None, "only with LoRA on linear"),
        ("qwen2", "token-rows", {"modules_to_save": ["lm_head"]}, None, "cannot be mixed"),
        (
            "qwen3-moe",
            "down",
            {"target_parameters": ["gate_up_proj"]},
            None,
            r"expected \[40, 40\]",
        ),
        ("qwen3-moe", "down", {"use_dora": True}, None, "not supported on experts"),
        ("qwen3-moe", "down", {"lora_bias": True}, None, "not supported on experts"),
        ("qwen3-moe", "down", {"target_parameters": None}, None, "experts.lora_A.weight"),
    ],
)
def test_a_file_that_contradicts_its_config_is_refused(
    zoo, tmp_path, model, name, config, drop, cause
):
    def without(tensors):
        return {key: tensor for key, tensor in tensors.items() if not (drop and drop in key)}

    adapter = rewritten(zoo.adapter(model, name), tmp_path / "a", without, **config)
    with pytest.raises(RefusedError, match=cause):
        read_plan(adapter, read_spec(zoo.model(model)).lora_targets)
