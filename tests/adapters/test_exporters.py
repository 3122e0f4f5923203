"""What exporters and other releases of PEFT leave in an adapter's folder."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lora.checkpoint.files import read_plan
from lora.checkpoint.folder import INDEX, WEIGHTS
from lora.checkpoint.refusal import RefusedError
from tests.adapters.test_forms import assert_answers_as, rewritten
from tests.model_configs import MODELS
from tests.tiny import reference_model, save_adapter, save_model
from worker.models.families import read_spec

EXPERTS, RANK = 5, 3
STACKS = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"], "r": RANK}


def notices(model, adapter):
    return " ".join(read_plan(adapter, read_spec(model).lora_targets).notices)


@pytest.mark.parametrize(
    "fields",
    [
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
        {"unsloth_training_method": "lora", "peft_version": "0.99.0"},
        {"trained_by": {"run": 7}, "peft_version": None},
        {"task_type": "SEQ_2_SEQ_LM"},
    ],
    ids=str,
)
def test_notes_that_peft_passes_over(zoo, tmp_path, fields):
    model, original = zoo.model("llama"), zoo.adapter("llama", "all-r3")
    adapter = rewritten(original, tmp_path / "a", **fields)
    assert_answers_as(model, adapter, reference_model(model, original))
    assert (next(iter(fields)) in notices(model, adapter)) == ("task_type" not in fields)


def test_weights_in_shards(zoo, tmp_path):
    model, original = zoo.model("llama"), zoo.adapter("llama", "dora")
    adapter = shutil.copytree(original, tmp_path / "a", ignore=shutil.ignore_patterns(WEIGHTS))
    tensors = load_file(original / WEIGHTS)
    files = {
        key: f"adapter_model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(tensors)
    }
    for name in set(files.values()):
        save_file({key: t for key, t in tensors.items() if files[key] == name}, adapter / name)
    (index := adapter / (WEIGHTS + INDEX)).write_text(json.dumps({"weight_map": files}))
    assert_answers_as(model, adapter, reference_model(model, original))

    (adapter / name).unlink()
    with pytest.raises(RefusedError, match=f"{name}, which is missing"):
        notices(model, adapter)
    index.write_text(json.dumps({"weight_map": {"key": f"../{name}"}}))
    with pytest.raises(RefusedError, match="not an index of shards"):
        notices(model, adapter)


@pytest.fixture(
    scope="module", params=[12, 20, 40], ids=["oblong", "square-gate-up", "square-down"]
)
def stacked(request, tmp_path_factory):
    """A model of hidden width 40 whose experts have this width, and PEFT's adapter for them."""
    folder, (kind, fields) = tmp_path_factory.mktemp("stacked"), MODELS["qwen3-moe"]
    save_model(folder / "model", kind, **fields | {"moe_intermediate_size": request.param})
    return folder / "model", save_adapter(folder / "adapter", folder / "model", **STACKS)


def each_pair(change):
    """`change` takes and gives A as `[experts, rank, in]` and B as `[out, rank, experts]`."""

    def apply(tensors):
        changed = {}
        for a_key in [key for key in tensors if "lora_A" in key]:
            b_key = a_key.replace("lora_A", "lora_B")
            a, b = tensors[a_key].unflatten(0, (EXPERTS, RANK)), tensors[b_key]
            a, b = change(a, b.unflatten(1, (RANK, EXPERTS)), a_key)
            changed |= {a_key: a.flatten(0, 1), b_key: b.flatten(1)}
        return changed

    return apply


# Up to 0.19.0, PEFT factored each expert's transposed update.
transposed = each_pair(lambda a, b, _: (b.permute(2, 1, 0), a.permute(2, 1, 0)))


@pytest.mark.parametrize("version", ["0.18.1", "0.19.0", None])
def test_experts_as_an_older_peft_stacked_them(stacked, tmp_path, version):
    model, original = stacked
    adapter = rewritten(original, tmp_path / "a", transposed, peft_version=version)
    assert_answers_as(model, adapter, reference_model(model, original))


@pytest.mark.parametrize("version", [None, "0.19.1.dev0", "0.19.0", "0.19.1"])
def test_a_square_stack_alone_goes_by_the_version(tmp_path, version):
    kind, fields = MODELS["qwen3-moe"]
    save_model(model := tmp_path / "model", kind, **fields | {"moe_intermediate_size": 20})
    original = save_adapter(
        tmp_path / "new", model, **STACKS | {"target_parameters": ["gate_up_proj"]}
    )
    change = transposed if version == "0.19.0" else dict
    adapter = rewritten(original, tmp_path / "a", change, peft_version=version)
    if version in ("0.19.0", "0.19.1"):
        assert_answers_as(model, adapter, reference_model(model, original))
    else:
        with pytest.raises(RefusedError, match=r"is square, some PEFT releases stored it"):
            notices(model, adapter)


def in_blocks(which=""):
    return each_pair(lambda a, b, key: (a, b.transpose(1, 2) if which in key else b))


def record(**layouts):
    parameters = {name: {"lora_B_layout": layout} for name, layout in layouts.items()}
    return {"unsloth_fused_expert_lora": {"parameters": parameters}}


def with_an_axis_for_the_experts(tensors):
    blocks = in_blocks()(tensors).items()
    return {k: t.unflatten(1, (EXPERTS, RANK)) if "lora_B" in k else t for k, t in blocks}


BLOCKS = "grouped_by_expert"


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        (dict, {"lora_B_layout": "rank_major"}),
        (in_blocks(), {"lora_B_layout": BLOCKS}),
        (with_an_axis_for_the_experts, {"lora_B_layout": BLOCKS}),
        (in_blocks(), {"auto_mapping": record(gate_up_proj=BLOCKS, down_proj=BLOCKS)}),
        (in_blocks("base_layer"), record(gate_up_proj=BLOCKS, down_proj="rank_major")),
    ],
)
def test_unsloths_layout_markers(stacked, tmp_path, change, fields):
    model, original = stacked
    adapter = rewritten(original, tmp_path / "a", change, **fields)
    assert_answers_as(model, adapter, reference_model(model, original))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (record(down_proj="mixed"), "lora_B_layout is 'mixed'"),
        ({"lora_B_layout": "spiral"}, "lora_B_layout is 'spiral'"),
        ({"expert_layout": "mine"}, "expert_layout"),
    ],
)
def test_a_layout_that_is_not_known_is_refused_by_name(zoo, tmp_path, fields, cause):
    with pytest.raises(RefusedError, match=cause):
        notices(
            zoo.model("qwen3-moe"),
            rewritten(zoo.adapter("qwen3-moe", "down"), tmp_path / "a", **fields),
        )


def test_unsloths_unmarked_stacks_get_a_notice(zoo, tmp_path):
    fields = {"auto_mapping": {"unsloth_fixed": True}}
    adapter = rewritten(zoo.adapter("qwen3-moe", "down"), tmp_path / "a", **fields)
    assert f'add "lora_B_layout": "{BLOCKS}"' in notices(zoo.model("qwen3-moe"), adapter)


def test_a_tied_models_token_rows_that_peft_0_15_trained_apart(zoo, tmp_path):
    model, original, tokens = zoo.model("qwen2"), zoo.adapter("qwen2", "o"), [7, 250]
    rows, merged = torch.randn(2, 2, 40) / 4, reference_model(model, original).merge_and_unload()
    merged.lm_head.weight = torch.nn.Parameter(merged.lm_head.weight.clone())
    merged.model.embed_tokens.weight.data[tokens], merged.lm_head.weight.data[tokens] = rows
    names = "model.embed_tokens", "lm_head"
    extra = {
        f"base_model.model.{name}.token_adapter.trainable_tokens_delta": own
        for name, own in zip(names, rows, strict=True)
    }
    indices = dict.fromkeys(("embed_tokens", "lm_head"), tokens)
    adapter = rewritten(
        original, tmp_path / "a", lambda old: old | extra, trainable_token_indices=indices
    )
    assert_answers_as(model, adapter, merged, prompt=[3, 7, 250, 9])


@pytest.mark.parametrize(
    ("best", "hint"),
    [
        (None, "such as checkpoint-12$"),
        ("C:\\runs\\sql\\checkpoint-4", "such as checkpoint-4, which trainer_state.json records"),
        ("/runs/sql/checkpoint-12", "such as checkpoint-12, which"),
    ],
)
def test_a_run_folder_names_the_trainers_own_choice(zoo, tmp_path, best, hint):
    for step in 4, 8, 12:
        folder = shutil.copytree(zoo.adapter("llama", "o"), tmp_path / f"checkpoint-{step}")
    (folder / "trainer_state.json").write_text(json.dumps({"best_model_checkpoint": best}))
    with pytest.raises(RefusedError, match=hint):
        notices(zoo.model("llama"), tmp_path)
