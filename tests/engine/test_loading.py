"""Which base models and settings are taken, and how much of a checkpoint a rank reads."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig

from deploy.bench.gpu import peft_decode_seconds
from lora.group import Group
from lora.layout import Shard
from tests.harness import Local, engine_config
from tests.tiny import random_prompt, reference_model
from worker.backend import Backend
from worker.benchmark import LLAMA_8B, Row, Workload, figures, measure
from worker.blueprint import Blueprint
from worker.checkpoint import INDEX, Checkpoint
from worker.families import spec_of
from worker.model import Builder, Decoder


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
        ({"quantization_config": {"quant_method": "awq"}}, "quantization"),
        ({"hidden_size": "40"}, "rejects the model's config.json"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4}}, "rope_type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(zoo, tmp_path, fields, cause):
    with pytest.raises(ValueError, match=cause):
        Blueprint(engine_config(edited(zoo, tmp_path, **fields)))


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
        Blueprint(config).capacity(config.cache_memory)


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


def test_a_rank_reads_only_its_slice(zoo):
    def elements_read(shard):
        sizes = []

        class Counting(Checkpoint):
            def read(self, *arguments):
                sizes.append((part := super().read(*arguments)).numel())
                return part

        config = engine_config(zoo.model("llama2"), tensor_parallel_size=shard.size)
        blueprint = Blueprint(config, shard.rank)
        backend = Backend.choose(config, torch.float32)
        Decoder(
            Builder(
                blueprint, Counting(config.model, blueprint.spec.surface), backend, Group(shard)
            )
        )
        return sum(sizes)

    assert INDEX in {path.name for path in zoo.model("llama2").iterdir()}
    whole = elements_read(Shard())
    assert whole == reference_model(zoo.model("llama2")).num_parameters()
    assert all(elements_read(Shard(rank, 4)) < 0.26 * whole for rank in range(4))


def test_workload_g_runs_at_a_tiny_size(zoo):
    spec = spec_of(AutoConfig.from_pretrained(zoo.model("llama")))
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
