"""Quantization at load, the KV cache in FP8, and quantized checkpoints that are odd or broken.

The published formats are tested against their own libraries in `test_quantized_formats.py`.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, DynamicCache

from benchmarks.census import Census
from lora.group import TPGroup
from tests.adapter_configs import TYPES
from tests.engine.test_parity import ask_mix
from tests.harness import Local, engine_config
from tests.tiny import Zoo, random_prompt, reference_model, save_model
from worker.backend import Backend
from worker.layers.builder import LayerBuilder
from worker.layers.decoder import Decoder
from worker.layers.matmul import GroupedMatmul, Matmul
from worker.models.families import read_spec, spec_of
from worker.models.files import CONFIG, MODELOPT_CONFIG, SINGLE
from worker.rank_plan import RankPlan
from worker.weights.checkpoint import Checkpoint

Q = "model.layers.0.self_attn.q_proj"
FP8 = torch.float8_e4m3fn


def rewritten(folder, change, **fields):
    save_file(change(load_file(folder / SINGLE)), folder / SINGLE, {"format": "pt"})
    config = json.loads((folder / CONFIG).read_text())
    (folder / CONFIG).write_text(json.dumps(config | fields))
    return folder


def held_bytes(driver):
    """The size of the arrays that the CPU's kernels hold for the layers' projections."""

    def size(value):
        if hasattr(value, "nbytes"):
            return value.nbytes
        if isinstance(value, list | tuple):
            return sum(map(size, value))
        return value.panels.nbytes if hasattr(value, "panels") else 0

    def find(value):
        if isinstance(value, Matmul | GroupedMatmul):
            return size(list(vars(value).values()))
        if isinstance(value, list | tuple):
            return sum(map(find, value))
        is_layer = type(value).__module__.startswith("worker.layers")
        return find(list(vars(value).values())) if is_layer else 0

    return find(driver.runner.model.layers)


def in_fp8(source, folder):
    """The model with each projection's rows scaled to FP8's range, rounded, and scaled back."""

    def rounded(weight):
        scale = weight.abs().amax(-1, keepdim=True) / 448
        return (weight / scale).to(FP8).float() * scale

    model = reference_model(source)
    for name, parameter in model.named_parameters():
        if "proj" in name and parameter.dim() > 1:
            parameter.data = rounded(parameter.data)
    model.save_pretrained(folder)


@pytest.mark.parametrize("model", ["phi3", "qwen2", "qwen3-moe", "qwen3.5"])
def test_fp8_at_load_under_every_adapter_type(zoo, tmp_path, model):
    in_fp8(zoo.model(model), tmp_path / model)
    driver = Local(zoo.model(model), quantization="fp8", max_num_seqs=32, cache_memory=16 << 20)
    driver.reference, names = tmp_path / model, TYPES if model == "qwen2" else ["all-r3", "dora"]
    driver.verify(*ask_mix(driver, Zoo(tmp_path), model, [None, *names]))


def test_the_default_dtype_stays_close_to_float32(zoo):
    def logprobs(dtype):
        driver = Local(
            zoo.model("qwen3"), quantization="nf4", dtype=dtype, max_num_batched_tokens=2
        )
        (answer,) = driver.finish(driver.ask(None, random_prompt(30), 1, prompt_logprobs=0))
        return torch.tensor([score.logprob for score in answer.updates[0].prompt_logprobs])

    assert 0 < (logprobs("auto") - logprobs("float32")).abs().mean() < 0.005


def test_loading_never_holds_the_model_unpacked(tmp_path, monkeypatch):
    save_model(
        tmp_path, "llama", "1GB", hidden_size=256, intermediate_size=512, num_hidden_layers=24
    )
    rank_plan = RankPlan(engine_config(tmp_path, quantization="nf4-double", dtype="bfloat16"))
    checkpoint = Checkpoint.checked(str(tmp_path), rank_plan.spec)
    backend = Backend.choose(engine_config("", kernels="reference"), rank_plan.dtype)
    # Count every tensor but the mapped file.
    monkeypatch.setattr("benchmarks.census._on_device", own_tensors(tmp_path))
    with Census() as census:
        decoder = Decoder(LayerBuilder(rank_plan, checkpoint, backend, TPGroup()))
    in_16_bits = 2 * rank_plan.spec.num_layer_params
    assert len(decoder.layers) == 24
    assert rank_plan.layer_bytes < census.peak < 0.5 * in_16_bits


def own_tensors(folder):
    size = (folder / SINGLE).stat().st_size

    def select(values):
        leaves = torch.utils._pytree.tree_leaves(values)
        tensors = (own for own in leaves if isinstance(own, torch.Tensor))
        return [own for own in tensors if own.untyped_storage().nbytes() != size]

    return select


class Fp8Cache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        rounded = (own.clamp(-448, 448).to(FP8).float() for own in (keys, values))
        return super().update(*rounded, *arguments, **options)


@pytest.mark.parametrize("model", ["qwen3", "qwen3.5"])
def test_kv_in_fp8_gives_what_transformers_gives_with_its_cache_rounded(zoo, model):
    driver = Local(zoo.model(model), kv_cache_dtype="fp8", max_num_batched_tokens=20)
    adapter, prompt = zoo.adapter(model, "all-r3"), random_prompt(45)
    (answer,) = driver.finish(driver.ask(adapter, prompt, 1, prompt_logprobs=0))
    reference, tokens = reference_model(zoo.model(model), adapter), torch.tensor([prompt])
    logits = reference(tokens, past_key_values=Fp8Cache(config=reference.config)).logits
    expected = logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]
    found = torch.tensor([score.logprob for score in answer.updates[0].prompt_logprobs])
    # A key that lies at a tie may round the other way, so a few positions can differ.
    assert (found - expected).abs().median() < 1e-4 < 0.01 < driver.errors(answer).mean()


def test_kv_in_fp8_doubles_the_tokens_that_an_arena_holds(zoo):
    plain, narrow = (
        RankPlan(engine_config(zoo.model("llama"), dtype="float16", kv_cache_dtype=kind))
        for kind in ("auto", "fp8")
    )
    assert narrow.known_capacity().pages == 2 * plain.known_capacity().pages


CT = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
W3 = {"group_0": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 3}}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"quant_method": "hqq"}, "quant_method 'hqq'"),
        ({"bits": 4}, "quant_method None"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"dynamic": {"+:.*q_proj": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "malformed"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"group_size": "32"}, "malformed"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'GEMV'"),
        (CT | {"config_groups": W3}, "num_bits 3"),
        (CT | {"config_groups": W3, "format": "marlin-24"}, "format 'marlin-24'"),
        (CT | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (CT | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
    ],
)
def test_other_quantization_is_refused_by_its_config_alone(fields, cause):
    with pytest.raises(ValueError, match=cause):
        spec_of(AutoConfig.for_model("llama", quantization_config=fields))


W4 = {"type": "int", "num_bits": 4, "group_size": 128}
BY_NAME = {"group_0": {"targets": [r"re:model\.language_model\..*q_proj"], "weights": W4}}


@pytest.mark.parametrize(
    ("fields", "version", "modules"),
    [
        (CT | {"config_groups": BY_NAME, "sparsity_config": {"format": "dense"}}, None, 1),
        (CT | {"kv_cache_scheme": {"num_bits": 8}}, None, 0),
        ({"quant_library": "modelopt", "quant_algo": "NVFP4"}, None, 10),
        ({"load_in_4bit": True}, "4.51.3", 10),  # with the experts
        ({"load_in_4bit": True}, "5.17.0", 4),
    ],
)
def test_configs_as_other_versions_write_them(fields, version, modules):
    sizes = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1}
    config = AutoConfig.for_model("qwen3_moe", quantization_config=fields, **sizes)
    config.transformers_version = version
    assert len(spec_of(config).schemes) == modules


@pytest.fixture
def q_in_fp8(zoo, tmp_path):
    """A checkpoint whose first `q_proj` is in FP8, by blocks of which the last are short."""

    def write(changes=None, **fields):
        def quantized(tensors):
            scales = torch.rand(3, 2) / 100 + 0.001
            codes = (tensors[f"{Q}.weight"] * 300).to(FP8)
            expanded = scales.repeat_interleave(24, 0).repeat_interleave(32, 1)[:64, :40]
            rewritten(
                tmp_path / "plain", lambda own: own | {f"{Q}.weight": codes.float() * expanded}
            )
            tensors |= {f"{Q}.weight": codes, f"{Q}.weight_scale_inv": scales} | (changes or {})
            return {key: tensor for key, tensor in tensors.items() if tensor is not None}

        reference_model(zoo.model("llama")).save_pretrained(tmp_path / "plain")
        config = {"quant_method": "fp8", "weight_block_size": [24, 32]}
        folder = shutil.copytree(tmp_path / "plain", tmp_path / "fp8")
        return rewritten(folder, quantized, **{"quantization_config": config} | fields)

    return write


def test_short_blocks_and_a_bias_of_zeros_that_the_config_lacks(q_in_fp8, tmp_path):
    driver = Local(q_in_fp8({f"{Q}.bias": torch.zeros(64), f"{Q}.input_scale": torch.ones(())}))
    driver.reference = tmp_path / "plain"
    driver.verify(driver.ask(None, random_prompt(20)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{Q}.weight_scale_inv": None}, "no tensor .*q_proj.weight_scale"),
        ({f"{Q}.weight_scale_inv": torch.ones(4, 2)}, "fits none of the config's"),
        ({f"{Q}.weight_scale_inv": torch.ones(3, 2).int()}, "is I32"),
        ({f"{Q}.weight": torch.ones(64, 40)}, "weight_scale_inv, which config.json gives no use"),
        ({f"{Q}.weight": torch.ones(64, 40).to(torch.float8_e5m2)}, "gives no use"),
        ({f"{Q}.weight": torch.ones(40, 64).to(FP8)}, r"has shape \[40, 64\]"),
        ({f"{Q}.pre_quant_scale": torch.ones(40)}, "pre_quant_scale, which"),
        ({f"{Q}.bias": torch.ones(64)}, "bias, which"),
    ],
)
def test_each_quantized_tensor_is_used_or_the_cause_of_a_refusal(q_in_fp8, changes, cause):
    with pytest.raises(ValueError, match=cause):
        Checkpoint.checked(str(model := q_in_fp8(changes)), read_spec(model))


def test_modelopt_with_only_its_own_file(q_in_fp8):
    changes = {f"{Q}.weight_scale_inv": None, f"{Q}.weight_scale": torch.tensor(0.5)}
    model = q_in_fp8(changes, quantization_config=None)
    (model / MODELOPT_CONFIG).write_text('{"quantization": {"quant_algo": "FP8"}}')
    found = Checkpoint.checked(str(model), read_spec(model)).read(f"{Q}.weight", (64, 40))
    assert torch.equal(found, load_file(model / SINGLE)[f"{Q}.weight"].float() / 2)
    (model / MODELOPT_CONFIG).write_text("{}")
    with pytest.raises(ValueError, match="quant_algo None"):
        read_spec(model)


def test_the_flag_may_name_a_checkpoints_own_method_and_no_other(zoo, q_in_fp8):
    model = q_in_fp8()
    assert RankPlan(engine_config(model, quantization="fp8")).spec == read_spec(model)
    with pytest.raises(ValueError, match="already quantized by fp8"):
        RankPlan(engine_config(model, quantization="nf4"))
    with pytest.raises(ValueError, match="the checkpoint is not quantized"):
        RankPlan(engine_config(zoo.model("llama"), quantization="awq"))


def test_the_flag_quantizes_no_checkpoint_twice(q_in_fp8):
    model = q_in_fp8(quantization_config=None)
    with pytest.raises(ValueError, match="is F8_E4M3"):
        Local(model, quantization="nf4")
