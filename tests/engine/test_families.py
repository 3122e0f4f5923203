"""Each further family against transformers + PEFT, in float32."""

import json
import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lora.checkpoint.files import read_plan
from lora.checkpoint.folder import CONFIG as ADAPTER_CONFIG
from lora.checkpoint.folder import WEIGHTS
from lora.checkpoint.refusal import RefusedError
from tests.adapter_configs import ADAPTERS_BY_FAMILY, TYPES
from tests.adapters.test_forms import assert_answers_as
from tests.engine.test_parity import ask_mix
from tests.engine.test_quantization import held_bytes, rewritten
from tests.harness import Local, parallel
from tests.model_configs import MODELS, MORE_FAMILIES, VISION
from tests.tiny import TOLERANCE, Zoo, random_prompt, reference_model, save_adapter, save_model
from worker.models.families import read_spec
from worker.models.files import SINGLE
from worker.weights.checkpoint import Checkpoint, fingerprint

SAMPLE_OF_TYPES = ["dora", "biases", "lora-bias", "saved", "tables-dora", "activated"]
ADDS_TOKENS = {"added-saved", "added-lora", "added-rows"}
# Between them, these have every kind of block and cache.
BLOCKS = ["gemma2", "gemma4-e", "gemma4-moe", "gpt-oss", "deepseek-v3", "nemotron-h", "qwen3-next"]


def own_adapters(model):
    return list(ADAPTERS_BY_FAMILY.get(model, ()))


@pytest.mark.parametrize("model", MORE_FAMILIES)
def test_mixed_adapters_in_small_chunks_and_through_the_prefix_cache(zoo, model):
    driver, names = Local(zoo.model(model), max_num_batched_tokens=23), [None, "all-r3", "dora"]
    driver.verify(*ask_mix(driver, zoo, model, names + own_adapters(model)))
    prompt, adapter = random_prompt(110), zoo.adapter(model, "all-r3")
    driver.finish(driver.ask(adapter, prompt, 1))
    again, other = driver.ask(adapter, [*prompt, 5], 30), driver.ask(None, prompt)
    driver.verify(again, other)
    assert [answer.updates[0].cached_tokens for answer in (again, other)] == [96, 0]


@pytest.mark.slow
@pytest.mark.parametrize("model", MORE_FAMILIES)
def test_every_adapter_type_on_two_fully_sharded_ranks(zoo, model):
    # PEFT does not notice that a multimodal class was resized, and so saves too little.
    lacking = {"added-rows", "shrunk"} if MODELS[model][0] in VISION else set()
    lacking |= ADDS_TOKENS if model.startswith("gemma4-e") else set()
    names = [None, "all-r3", *own_adapters(model), *(own for own in TYPES if own not in lacking)]
    options = {"fully_sharded_loras": True, "max_num_batched_tokens": 50, "max_num_seqs": 32}
    with parallel(zoo.model(model), 2, cache_memory=16 << 20, **options) as driver:
        answers = driver.finish(*ask_mix(driver, zoo, model, names))
    errors = {name: driver.errors(own).max() for name, own in zip(names, answers, strict=True)}
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["olmo3", "granite4-dense", "nemotron-h-latent", "deepseek-v3"])
def test_four_ranks_that_repeat_heads_and_share_the_groups_of_a_norm(zoo, model):
    with parallel(zoo.model(model), 4) as driver:
        driver.verify(*ask_mix(driver, zoo, model, ["all-r3", *SAMPLE_OF_TYPES]))


@pytest.mark.parametrize("model", BLOCKS)
@pytest.mark.parametrize("options", [{"pipelined": True}, {"kernels": "reference"}], ids=str)
def test_the_bucketed_path_and_the_plain_torch_twins(zoo, model, options):
    driver = Local(zoo.model(model), max_num_batched_tokens=40, **options)
    driver.verify(*ask_mix(driver, zoo, model, [None, "all-r3", "dora"]))


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize("model", BLOCKS)
def test_through_the_triton_kernels(zoo, model):
    driver = Local(zoo.model(model), kernels="gpu", max_num_batched_tokens=40)
    driver.verify(driver.ask(zoo.adapter(model, "dora"), random_prompt(24), 2))


@pytest.mark.parametrize("model", MORE_FAMILIES)
def test_the_default_dtype_and_quantization_at_load(zoo, tmp_path, model):
    """FP8 is judged on transformers, with each row of each matrix rounded to it."""
    driver = Local(zoo.model(model), dtype="auto")
    (answer,) = driver.finish(driver.ask(zoo.adapter(model, "dora"), random_prompt(30), 1))
    assert driver.errors(answer).mean() < 0.02

    driver, rounded = Local(zoo.model(model), quantization="fp8"), reference_model(zoo.model(model))
    for module in rounded.get_decoder().modules():
        is_stack = type(module).__name__.endswith("Experts")
        for weight in (
            module.parameters(False) if is_stack or type(module) is torch.nn.Linear else ()
        ):
            if weight.dim() == 2 + is_stack:
                scale = weight.abs().amax(-2 if is_stack and model == "gpt-oss" else -1, True) / 448
                weight.data = (weight / scale).to(torch.float8_e4m3fn).float() * scale
    rounded.save_pretrained(tmp_path)
    driver.reference = tmp_path
    driver.verify(driver.ask(zoo.adapter(model, "dora"), random_prompt(30), 2))


def saved_whole(folder, model, **fields):
    kind, own = MODELS[model]
    save_model(folder, kind, "1GB", **own | fields)
    return folder


@pytest.mark.parametrize(
    "model", ["qwen3.5-moe", "mixtral", "granite-moe", "deepseek-v3", "nemotron-h"]
)
def test_a_checkpoint_with_the_names_and_stacks_of_the_model_in_memory(zoo, tmp_path, model):
    original = zoo.model(model)
    reference_model(original).save_pretrained(tmp_path, save_original_format=False)
    on_disk = json.loads((original / "model.safetensors.index.json").read_text())["weight_map"]
    assert load_file(tmp_path / SINGLE).keys() != on_disk.keys()
    driver, lora_targets = Local(tmp_path), read_spec(original).lora_targets
    driver.verify(driver.ask(zoo.adapter(model, "all-r3"), random_prompt(20)))
    assert fingerprint(str(tmp_path), lora_targets) == fingerprint(str(original), lora_targets)


@pytest.mark.parametrize(
    ("model", "key"),
    [
        ("deepseek-v3", "model.layers.2.eh_proj.weight"),
        ("qwen3-next", "mtp.fc.weight"),
        ("gemma4-e", "model.layers.4.self_attn.k_proj.weight"),
        ("gemma4-e-vision", "model.audio_tower.output_proj.weight"),
    ],
)
def test_draft_layers_towers_and_dead_kv_projections_are_skipped(tmp_path, model, key):
    rewritten(saved_whole(tmp_path, model), lambda tensors: tensors | {key: torch.ones(3, 3)})
    driver = Local(tmp_path)
    driver.verify(driver.ask(None, random_prompt(9), 1))


def test_mistral_3_whose_config_leaves_the_tie_to_its_text_model(zoo, tmp_path):
    model = shutil.copytree(zoo.model("ministral3-vision"), tmp_path / "ministral3-vision")
    config = json.loads((model / "config.json").read_text())
    del config["tie_word_embeddings"]
    (model / "config.json").write_text(json.dumps(config))
    driver, names = (
        Local(model),
        ["tables", "tied-tables", "saved-head", "token-rows", "added-lora"],
    )
    driver.verify(*ask_mix(driver, Zoo(tmp_path), "ministral3-vision", names))


def with_tensors(source, folder, tensors, **fields):
    config = json.loads((shutil.copytree(source, folder) / ADAPTER_CONFIG).read_text())
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config | fields))
    save_file(tensors, folder / WEIGHTS)
    return folder


def test_a_mixtral_adapter_as_transformers_4_named_it(zoo, tmp_path):
    shapes = {"gate": (5, 40)}
    for expert in range(5):
        own = {"w1": (12, 40), "w3": (12, 40), "w2": (40, 12)}
        shapes |= {f"experts.{expert}.{name}": shape for name, shape in own.items()}
    tensors = {
        f"base_model.model.model.layers.{layer}.block_sparse_moe.{name}.lora_{factor}.weight": own
        for layer in range(2)
        for name, (rows, cols) in shapes.items()
        for factor, own in {"A": torch.randn(8, cols) / 8, "B": torch.randn(rows, 8) / 8}.items()
    }
    targets = ["gate", "w1", "w2", "w3"]
    adapter = with_tensors(
        zoo.adapter("mixtral", "o"), tmp_path / "a", tensors, target_modules=targets
    )
    driver = Local(zoo.model("mixtral"))
    driver.verify(driver.ask(adapter, random_prompt(20)))


@pytest.mark.parametrize("name", ["experts", "down"])
@pytest.mark.parametrize("version", ["0.18.1", "0.19.0", "0.19.1"])
def test_gpt_oss_experts_as_each_peft_stored_them(zoo, tmp_path, name, version):
    """Only 0.19.0 had `B @ A` transposed, which the square `down_proj` does not show."""
    model, original = zoo.model("gpt-oss"), zoo.adapter("gpt-oss", name)
    tensors = load_file(original / WEIGHTS)
    for a in [key for key in tensors if version == "0.19.0" and "experts" in key and "_A" in key]:
        b = a.replace("lora_A", "lora_B")
        new_a = tensors[b].unflatten(1, (-1, 5)).permute(2, 1, 0).flatten(0, 1)
        new_b = tensors[a].unflatten(0, (5, -1)).permute(2, 1, 0).flatten(1)
        tensors |= {a: new_a.contiguous(), b: new_b.contiguous()}
    older = with_tensors(original, tmp_path / "a", tensors, peft_version=version)
    assert_answers_as(model, older, reference_model(model, original))


def test_gpt_oss_experts_as_unsloth_names_them(zoo, tmp_path):
    """Judged by merging by hand, since PEFT has no such modules."""
    merged, tensors = reference_model(zoo.model("gpt-oss")), {}
    mlp = merged.model.layers[1].mlp
    weights = {"router.linear": mlp.router.weight.data}
    for name, expert in product(["gate_up_proj", "down_proj"], range(5)):
        weights[f"experts.{name}s.{expert}"] = getattr(mlp.experts, name).data[expert].T
    for name, weight in weights.items():
        a, b = torch.randn(8, weight.shape[1]) / 8, torch.randn(len(weight), 8) / 8
        module = f"base_model.model.model.layers.1.mlp.{name}"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        weight += 2 * b @ a
    source = zoo.adapter("gpt-oss", "o")
    adapter = with_tensors(source, tmp_path / "a", tensors, target_modules=list(weights))
    assert_answers_as(zoo.model("gpt-oss"), adapter, merged)


@pytest.mark.parametrize(
    ("model", "old", "new"),
    [("nemotron-h", "model.model.layers", "model.backbone.layers"), ("gemma4-e", "", "")],
)
def test_older_names_and_dead_modules_in_an_adapter_change_nothing(zoo, tmp_path, model, old, new):
    original, driver = zoo.adapter(model, "dora"), Local(zoo.model(model))
    tensors = {key.replace(old, new): own for key, own in load_file(original / WEIGHTS).items()}
    if not old:
        tensors["base_model.model.model.layers.4.self_attn.v_proj.lora_A.weight"] = torch.ones(
            8, 40
        )
    older = with_tensors(original, tmp_path / "a", tensors)
    (first,), (second,) = (
        driver.finish(driver.ask(a, random_prompt(9))) for a in (original, older)
    )
    driver.verify(first)
    assert [own.logprobs for own in first.updates] == [own.logprobs for own in second.updates]


@pytest.mark.parametrize(
    ("model", "fields", "cause"),
    [
        (
            "deepseek-v3",
            TYPES["activated"] | {"exclude_modules": None},
            "cannot be combined with LoRA on .*kv_b_proj",
        ),
        ("gemma4-e", TYPES["added-saved"], "per-layer embeddings have no rows"),
        ("gemma4-e", {"target_modules": ["embed_tokens_per_layer"]}, "adapting .* not supported"),
    ],
)
def test_adapters_that_are_refused_by_name(zoo, tmp_path, model, fields, cause):
    adapter = save_adapter(tmp_path, zoo.model(model), **fields)
    with pytest.raises(RefusedError, match=cause):
        read_plan(adapter, read_spec(zoo.model(model)).lora_targets)


@pytest.mark.parametrize(
    ("model", "field", "value"),
    [
        ("nemotron-h", "time_step_limit", [0.0, 0.1]),
        ("nemotron-h", "mlp_hidden_act", "gelu"),
        ("granite4", "hidden_act", "gelu_pytorch_tanh"),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma4-e", "vocab_size_per_layer_input", 200),
        ("gemma4-e", "num_kv_shared_layers", 4),
        ("deepseek-v3", "num_key_value_heads", 4),
        ("olmo3", "per_layer_config", {"0": {"intermediate_size": 8}}),
    ],
)
def test_config_values_that_are_refused_by_name(zoo, tmp_path, model, field, value):
    config = json.loads((zoo.model(model) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    with pytest.raises(ValueError, match=field):
        read_spec(tmp_path)


def test_gpt_oss_with_experts_in_mxfp4(tmp_path):
    """Any bytes are valid, so they are random. transformers' own decoder gives the reference."""

    def packed(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            shape = experts, outputs, inputs // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, shape, dtype=torch.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            decoded[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return tensors

    plain = saved_whole(tmp_path / "gpt-oss", "gpt-oss", hidden_size=96, intermediate_size=96)
    model, decoded = shutil.copytree(plain, tmp_path / "packed"), {}
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    fields = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    rewritten(model, packed, quantization_config=fields)
    rewritten(plain, lambda tensors: tensors | decoded)
    local = Local(model)
    assert held_bytes(local) < held_bytes(Local(plain)) / 3
    with parallel(model, 2, fully_sharded_loras=True) as remote:  # which cuts a group of 32
        for driver in local, remote:
            driver.reference = plain
            driver.verify(*ask_mix(driver, Zoo(tmp_path), "gpt-oss", [None, "experts", "dora"]))


@pytest.mark.parametrize("width", [16, 20])
def test_stacked_experts_in_fp8_blocks(tmp_path, width):
    def quantized(tensors):
        for key in [key for key in tensors if key.endswith(("s.gate_up_proj", "s.down_proj"))]:
            experts, rows, cols = tensors[key].shape
            scales = torch.rand(experts, -(-rows // 8), -(-cols // 8)) / 100
            codes = (tensors[key] * 300).to(torch.float8_e4m3fn)
            each = scales.repeat_interleave(8, 1).repeat_interleave(8, 2)[:, :rows, :cols]
            tensors |= {key: codes, f"{key}_scale_inv": scales}
            decoded[key] = codes.float() * each
        return tensors

    source = saved_whole(tmp_path / "source", "qwen3.5-moe", moe_intermediate_size=width)
    reference_model(source).save_pretrained(plain := tmp_path / "plain", save_original_format=False)
    model, decoded = shutil.copytree(plain, tmp_path / "fp8"), {}
    fields = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    rewritten(model, quantized, quantization_config=fields)
    if width % 8:
        with pytest.raises(ValueError, match="span an expert's gate and up"):
            Checkpoint.checked(str(model), read_spec(model))
    else:
        driver = Local(model)
        driver.reference = rewritten(plain, lambda tensors: tensors | decoded)
        driver.verify(driver.ask(None, random_prompt(20)))


@pytest.mark.parametrize("pipelined", [False, True])
def test_longrope_past_its_trained_length_gives_what_generate_gives(zoo, pipelined):
    model, adapter = zoo.model("phi3-longrope"), zoo.adapter("phi3-longrope", "all-r3")
    driver = Local(model, max_num_batched_tokens=50, pipelined=pipelined)
    assert driver.scheduler.capacity.max_model_len == 512
    # All share a beginning, whose KV differs on the two sides of 128.
    for length in 100, 200, 122, 128, 129:
        prompt = random_prompt(200)[:length]
        (answer,) = driver.finish(driver.ask(adapter, prompt, 12, logprobs=0))
        expected = reference_model(model, adapter).generate(
            input_ids=torch.tensor([prompt]), max_new_tokens=12, eos_token_id=None, do_sample=False,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        assert answer.tokens == expected.sequences[0, length:].tolist()
        best = torch.cat(expected.logits).log_softmax(1).amax(1).tolist()
        assert [own.logprobs.logprob for own in answer.updates] == pytest.approx(
            best, abs=TOLERANCE
        )
        assert (answer.updates[0].cached_tokens > 0) == (length not in (100, 200))
