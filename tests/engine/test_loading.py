"""Which base models and settings are taken, and how much of a checkpoint a rank reads."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from benchmarks.gpu import peft_decode_seconds
from benchmarks.workload_g import LLAMA_8B, QUANTIZED, Row, Workload, figures, measure
from lora.group import TPGroup
from lora.layout import Shard
from tests.harness import Local, engine_config, parallel
from tests.tiny import random_prompt, reference_model, save_model
from worker.backend import Backend
from worker.layers.builder import LayerBuilder
from worker.layers.decoder import Decoder
from worker.models.families import read_spec, spec_of
from worker.models.files import INDEX, SINGLE
from worker.rank_plan import RankPlan
from worker.weights.checkpoint import Checkpoint, fingerprint


def edited(zoo, tmp_path, **fields):
    shutil.copytree(zoo.model("llama"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    return tmp_path


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        (
            {"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}},
            "model_type is 'novel'",
        ),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ({"hidden_size": "40"}, "rejects the model's config.json"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}}, "rope_type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal is False"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(zoo, tmp_path, fields, cause):
    with pytest.raises(ValueError, match=cause):
        RankPlan(engine_config(edited(zoo, tmp_path, **fields)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel_size": 3}, "3 does not divide the model's 8 attention heads"),
        ({"tensor_parallel_size": 8}, "8 does not divide the model's 100 feed-forward"),
        ({"max_model_len": 513}, "context of 512"),
        ({"max_model_len": 512, "cache_memory": 100_000}, "needs 131,072 bytes"),
        ({"cache_memory": 100}, "raise --cache-memory"),
    ],
)
def test_settings_that_cannot_work_are_refused(zoo, settings, cause):
    config = engine_config(zoo.model("llama"), **settings)
    with pytest.raises(ValueError, match=cause):
        RankPlan(config).capacity(config.cache_memory)


def test_a_checkpoint_that_contradicts_its_config_is_refused(zoo, tmp_path):
    with pytest.raises(ValueError, match=r"gate_proj.weight has shape \[100, 40\]"):
        Local(edited(zoo, tmp_path, intermediate_size=96))


def test_a_config_in_the_older_form_and_a_single_file(zoo, tmp_path):
    reference_model(zoo.model("llama")).to(torch.bfloat16).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta") / 10, "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(zoo.model("llama") / INDEX, tmp_path)  # as an earlier, sharded save leaves it
    driver = Local(tmp_path)
    driver.verify(driver.ask(None, random_prompt(150)))


def rewritten(model, folder, change):
    reference_model(model).save_pretrained(folder)
    save_file(change(load_file(folder / SINGLE)), folder / SINGLE, {"format": "pt"})
    return folder


Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{Q}.weight": torch.ones(64, 40).to(torch.float8_e4m3fn)}, "F8_E4M3, but config"),
        ({f"{Q}.weight": torch.ones(64, 40, dtype=torch.int8)}, "I8, but config"),
        ({f"{Q}.weight_scale": torch.ones(1)}, "weight_scale, which config.json gives no use"),
        ({f"{Q}.bias": torch.ones(64)}, "q_proj.bias, which config.json gives no use"),
    ],
)
def test_each_base_tensor_is_used_or_the_cause_of_a_refusal(zoo, tmp_path, changes, cause):
    model = rewritten(zoo.model("llama"), tmp_path, lambda tensors: tensors | changes)
    with pytest.raises(ValueError, match=cause):
        Checkpoint.checked(str(model), read_spec(model))


def test_tensors_that_transformers_skips_are_skipped(zoo, tmp_path):
    inert = {f"{Q[:-6]}rotary_emb.inv_freq": torch.ones(4), "v_head.summary.weight": torch.ones(40)}
    inert["model.rotary_emb.cos_cached"] = torch.ones(9, 8)
    driver = Local(rewritten(zoo.model("llama"), tmp_path, lambda tensors: tensors | inert))
    driver.verify(driver.ask(None, random_prompt(20)))


def test_mistral_with_layer_types_as_ministral_8b_has_it(tmp_path):
    save_model(tmp_path, "mistral", sliding_window=9)
    config = json.loads((tmp_path / "config.json").read_text())
    config["layer_types"] = ["full_attention", "sliding_attention"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    driver = Local(tmp_path)
    driver.verify(driver.ask(None, random_prompt(40)))


def test_experts_that_were_saved_stacked(zoo, tmp_path):
    original = zoo.model("qwen3-moe")
    reference_model(original).save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(tmp_path / SINGLE))
    with parallel(tmp_path, 2) as driver:
        driver.verify(driver.ask(zoo.adapter("qwen3-moe", "all-r3"), random_prompt(20)))
    lora_targets = read_spec(original).lora_targets
    assert fingerprint(str(tmp_path), lora_targets) == fingerprint(str(original), lora_targets)


@pytest.mark.parametrize("gain", [2.0**24, 2.0**-24])
def test_auto_narrows_no_base_tensor_whose_values_it_would_lose(zoo, tmp_path, gain):
    def unbalanced(tensors):
        tensors["model.layers.0.post_attention_layernorm.weight"] *= gain
        for name in "gate", "up":
            tensors[f"model.layers.0.mlp.{name}_proj.weight"] /= gain
        return {key: tensor.bfloat16() for key, tensor in tensors.items()}

    driver = Local(rewritten(zoo.model("llama"), tmp_path, unbalanced), dtype="auto")
    (answer,) = driver.finish(driver.ask(None, random_prompt(20)))
    assert driver.errors(answer).mean() < 0.005


def test_a_rank_reads_only_its_slice(zoo):
    def elements_read(shard):
        sizes = []

        class Counting(Checkpoint):
            def read(self, *arguments):
                sizes.append((part := super().read(*arguments)).numel())
                return part

        config = engine_config(zoo.model("llama2"), tensor_parallel_size=shard.size)
        rank_plan = RankPlan(config, shard.rank)
        backend = Backend.choose(config, torch.float32)
        Decoder(
            LayerBuilder(
                rank_plan,
                Counting(config.model, rank_plan.spec),
                backend,
                TPGroup(shard),
            )
        )
        return sum(sizes)

    assert INDEX in {path.name for path in zoo.model("llama2").iterdir()}
    whole = elements_read(Shard())
    assert whole == reference_model(zoo.model("llama2")).num_parameters()
    assert all(elements_read(Shard(rank, 4)) < 0.26 * whole for rank in range(4))


@pytest.mark.parametrize("quantization", [None, *QUANTIZED.values()])
def test_workload_g_runs_at_a_tiny_size(zoo, quantization):
    config = AutoConfig.from_pretrained(zoo.model("llama"))
    config.quantization_config = quantization
    spec = spec_of(config)
    workload = Workload(batch=4, context=32, steps=8, distinct_adapters=(0, 4), prefill_prompts=2)
    base, adapted = measure(engine_config("random", pipelined=True), spec, workload)
    assert (base.adapters, adapted.adapters) == (0, 4)
    assert adapted.decode_bytes > base.decode_bytes


def test_workload_g_is_held_against_its_targets():
    spec = spec_of(AutoConfig.for_model("llama", **LLAMA_8B))
    rows = [Row(0, 0.008, 18e9, 30_000), Row(32, 0.0125, 20e9, 27_000)]
    found = figures(rows, spec, bandwidth=3e12, matrix_rate=700e12)
    # Llama-3.1-8B has 6.98e9 weights in its layers.
    assert [own.found for own in found] == pytest.approx([0.75, 0.598, 0.64, 0.9], abs=1e-3)
    assert str(found[2]).endswith("0.64  misses 0.8")


def test_peft_runs_workload_g_at_a_tiny_size(zoo):
    config, workload = AutoConfig.from_pretrained(zoo.model("llama")), Workload(batch=4, context=8)
    assert peft_decode_seconds(config, workload, adapters=3, device="cpu") > 0


def test_a_checkpoint_is_not_opened_for_each_tensor(zoo, monkeypatch):
    def count(*arguments):
        opened.append(arguments)
        return safe_open(*arguments)

    model, opened = zoo.model("qwen3-moe"), []
    monkeypatch.setattr("worker.weights.tensor_files.safe_open", count)
    Local(model)
    assert len(opened) == 2 * len(list(model.glob("*.safetensors")))
