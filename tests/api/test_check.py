"""`polyrank check`, on configs with the dimensions of real models and no weights."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import polyrank
from benchmarks.real_models import MODELS, real_config
from lora.checkpoint.folder import CONFIG, WEIGHTS
from tests.api.asking import upload
from tests.e2e.live import ROOT
from worker.config import EngineConfig
from worker.models.families import spec_of
from worker.rank_plan import RankPlan


def dimensions(hidden, ff, layers, heads, kv_heads, head_dim, vocabulary, context):
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    names += " head_dim vocab_size max_position_embeddings"
    return dict(
        zip(
            names.split(),
            (hidden, ff, layers, heads, kv_heads, head_dim, vocabulary, context),
            strict=True,
        )
    )


REAL = {
    "Qwen3-32B": ("qwen3", dimensions(5120, 25600, 64, 64, 8, 128, 151936, 40960)),
    "Llama-2-7B": ("llama", dimensions(4096, 11008, 32, 32, 32, 128, 32000, 4096)),
    "Llama-3.3-70B": ("llama", dimensions(8192, 28672, 80, 64, 8, 128, 128256, 131072)),
    "Qwen3.5-2B": (
        "qwen3_5_text",
        dimensions(2048, 6144, 24, 8, 2, 256, 248320, 262144)
        | {"linear_num_value_heads": 16, "tie_word_embeddings": True},
    ),
}


def prepare(folder, name, targets):
    """Returns the parameter counts of the model and of an adapter, both as PEFT makes them."""
    kind, fields = REAL[name]
    (config := AutoConfig.for_model(kind, **fields)).save_pretrained(folder / "model")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        count = model.num_parameters()
        adapted = get_peft_model(model, LoraConfig(r=8, target_modules=targets))
    adapted.peft_config["default"].save_pretrained(folder / "adapter")
    tensors = {
        n: torch.ones(p.shape).half() for n, p in adapted.named_parameters() if p.requires_grad
    }
    save_file(tensors, folder / "adapter" / WEIGHTS)
    return count, sum(tensor.numel() for tensor in tensors.values())


@pytest.fixture
def check(capsys):
    def run(*arguments, status=0):
        assert polyrank.main(["check", *map(str, arguments)]) == status
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run


@pytest.mark.parametrize(
    ("name", "targets", "size", "modules", "kv_per_token"),
    [
        ("Qwen3-32B", ["o_proj"], 1, {"self_attn.o_proj": 64}, 256 << 10),
        (
            "Llama-2-7B",
            ["q_proj", "v_proj"],
            1,
            {"self_attn.q_proj": 32, "self_attn.v_proj": 32},
            512 << 10,
        ),
        (
            "Qwen3.5-2B",
            ["in_proj_qkv", "in_proj_z"],
            1,
            {"linear_attn.in_proj_qkv": 18, "linear_attn.in_proj_z": 18},
            12 << 10,
        ),
        (
            "Llama-3.3-70B",
            ["k_proj", "down_proj"],
            4,
            {"self_attn.k_proj": 80, "mlp.down_proj": 80},
            80 << 10,
        ),
    ],
)
def test_real_dimensions(tmp_path, check, name, targets, size, modules, kv_per_token):
    parameters, adapter_parameters = prepare(tmp_path, name, targets)
    flags = ["--tensor-parallel-size", size, "--fully-sharded-loras"] if size > 1 else []
    report = check(tmp_path / "model", tmp_path / "adapter", *flags, "--json")
    memory, (adapter,) = report["memory"], report["adapters"]
    assert memory["weights"] == pytest.approx(2 * parameters / size, rel=1e-3)
    assert memory["kv_per_token"] == kv_per_token
    assert (memory["state_per_sequence"] > 18 << 20) == (name == "Qwen3.5-2B")
    assert adapter["modules"] == {
        module: {"count": n, "ranks": [8]} for module, n in modules.items()
    }
    share = 2 * adapter_parameters / size
    assert share <= adapter["bytes_per_rank"] <= 1.05 * share + memory["page"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_published_model_is_planned_for_gpus(tmp_path, check, name):
    (config := real_config(name)).save_pretrained(tmp_path)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    size = {"DeepSeek-V3": 16, "GLM-4.5-Air": 2, "Qwen3-Next-80B-A3B": 2}.get(name, 1)
    report = check(tmp_path, "--gpu-memory", "140GiB", "--tensor-parallel-size", size, "--json")
    # With several ranks, each also holds all of the routers and of MLA's first projections.
    excess = report["memory"]["weights"] / (2 * parameters / size)
    assert 0.998 < excess < (1.001 if size == 1 else 1.03)
    assert report["gpu"]["sequences"] > 1


def test_verdicts_in_words(zoo, check, tmp_path):
    model = zoo.model("llama")
    adapters = [zoo.adapter("llama", n) for n in ("added-lora", "saved", "activated")]
    text = check(model, *adapters)
    for words in (
        "with DoRA",
        "a vocabulary of 304",
        "replaced norms",
        "activated LoRA",
        "at rank 8",
    ):
        assert words in text
    text = check(
        model, zoo.adapter("qwen3.5", "in_proj_z"), adapters[0], tmp_path / "lost", status=1
    )
    assert ("no such module" in text, "served, in" in text, "no adapter folder" in text) == (
        True,
    ) * 3
    assert "raise --cache-memory" in check(
        model, zoo.adapter("llama", "r512"), "--cache-memory", "64KiB", status=1
    )
    assert (
        "8 attention heads"
        in check(model, "--tensor-parallel-size", 3, "--json", status=1)["error"]
    )


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve {model} --enable-lora --lora-modules a={adapter} -tp 2 --gpu-memory 0.8",
        "python -m sglang.launch_server --model-path {model} --tp 2 --lora-paths a={adapter}",
        "python3 -m vllm.entrypoints.openai.api_server --model {model} --lora-dir {folder} -tp 2",
        "POLYRANK_TENSOR_PARALLEL_SIZE=2 VLLM_API_KEY=k polyrank serve {model} \\\n"
        "  --lora-modules a={adapter} --admin-api-key k > log 2>&1 &",
        "docker run --gpus all -e M={model} vllm/vllm-openai:latest $M -tp 2 --lora-dir {folder}",
        "{model} --tensor-parallel 2 --lora-modules a={adapter}",
    ],
)
def test_a_whole_launch_command(zoo, check, tmp_path, command):
    model, adapter = zoo.model("llama"), shutil.copytree(zoo.adapter("llama", "o"), tmp_path / "a")
    expected = check(model, adapter, "--tensor-parallel-size", 2, "--json")
    expected["adapters"][0]["name"] = "a"
    command, before = (
        command.format(model=model, adapter=adapter, folder=tmp_path),
        dict(os.environ),
    )
    assert check("--json", command) == expected
    assert check("--json", *command.replace("\\", "").split()) == expected
    assert dict(os.environ) == before


def test_what_a_launch_command_would_be_refused_for(zoo, check, tmp_path):
    model, other = zoo.model("llama"), zoo.adapter("qwen3.5", "in_proj_z")
    report = check(f"vllm serve {model} --uds /tmp/s -pp 2", "--json", status=1)
    assert [line.split()[0] for line in report["error"].splitlines()] == [
        "--uds",
        "--pipeline-parallel-size",
    ]
    assert f"b={other}: refused" in check(f"vllm serve {model} --lora-modules b={other}", status=1)
    for flags, cause in [
        (f"--chat-template {tmp_path}/lost.jinja", "lost.jinja"),
        ("--override-generation-config.num_beams 4", "num_beams"),
        ("--lora-modules nameless", "NAME=PATH"),
        (f"--served-model-name a --lora-modules a={zoo.adapter('llama', 'o')}", "base model"),
    ]:
        assert cause in check(f"vllm serve {model} {flags}", status=1)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("vllm serve m --enable-lroa", "--enable-lora is"),
        ("vllm serve m --hf-overrides '{", "cannot be split"),
        ("trl vllm-serve --model m", "merged weights"),
    ],
)
def test_a_command_that_cannot_be_read(capsys, command, cause):
    with pytest.raises(SystemExit, match="2"):
        polyrank.main(["check", command])
    assert cause in capsys.readouterr().err


def test_an_adapter_that_names_another_base_gets_a_notice(
    application, zoo, check, tmp_path, caplog
):
    model = shutil.copytree(zoo.model("llama"), tmp_path / "Tiny-Instruct")
    adapter = shutil.copytree(zoo.adapter("llama", "o"), tmp_path / "a")
    config = json.loads((adapter / CONFIG).read_text())
    for base, is_other in ("org/Tiny", True), ("mirror/tiny-instruct", False), (None, False):
        (adapter / CONFIG).write_text(json.dumps(config | {"base_model_name_or_path": base}))
        caplog.clear()
        client = application(model, lora_modules=[f"a={adapter}"])
        places = caplog.text, upload(client, "b", adapter).text, check(model, adapter)
        assert [f"it names {base!r} as its base" in text for text in places] == [is_other] * 3


def test_a_damaged_tokenizer_is_refused_and_an_absent_one_is_not(zoo, check, tmp_path):
    shutil.copy(Path(zoo.model("llama"), "config.json"), tmp_path)
    assert check(tmp_path, "--json")["ok"]
    (tmp_path / "tokenizer.json").write_text('{"version": "1.0", "added_tok')
    assert "the tokenizer cannot be read" in check(tmp_path, status=1)


def test_a_hub_id_and_no_ray(zoo, tmp_path):
    """The hub is a cache folder, offline."""
    repository, commit = tmp_path / "models--someone--style", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots").mkdir()
    (repository / "snapshots" / commit).symlink_to(zoo.adapter("llama", "o"))
    program = "import polyrank, sys; polyrank.main(sys.argv[1:]); assert 'ray' not in sys.modules"
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            program,
            "check",
            zoo.model("llama"),
            "someone/style",
            "someone/absent",
            "--json",
        ],
        env={"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": "1", "HOME": tmp_path},
        cwd=ROOT,
        capture_output=True,
        check=True,
    )
    found, absent = json.loads(done.stdout)["adapters"]
    assert list(found["modules"]) == ["self_attn.o_proj"]
    assert "nor an adapter on the hub" in absent["error"]


CARDS = {"L4": 22.05, "RTX 5090": 31.35, "A100": 39.4, "H100": 79.1}  # GiB, as CUDA reports them
REAL |= {
    "Qwen3-8B": ("qwen3", dimensions(4096, 12288, 36, 32, 8, 128, 151936, 40960)),
    "Llama-3.1-8B": ("llama", dimensions(4096, 14336, 32, 32, 8, 128, 128256, 131072)),
    "Qwen3.5-9B": ("qwen3_5_text", dimensions(4096, 12288, 32, 16, 4, 256, 248320, 262144)),
    "Gemma 3 12B": ("gemma3_text", dimensions(3840, 15360, 48, 16, 8, 256, 262208, 131072)),
    "Qwen3-30B-A3B": ("qwen3_moe", dimensions(2048, 6144, 48, 32, 4, 128, 151936, 40960)),
}


@pytest.fixture
def sized(tmp_path, capsys):
    def run(name, card, *flags):
        AutoConfig.for_model(REAL[name][0], **REAL[name][1]).save_pretrained(tmp_path)
        size = f"{CARDS.get(card, card)}GiB"
        polyrank.main(["check", str(tmp_path), "--json", "--gpu-memory", size, *flags])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("name", "card", "ranks", "weights", "least_arena"),
    [
        ("Qwen3-8B", "L4", 1, 15.26, 2), ("Llama-3.1-8B", "L4", 1, 14.96, 2),
        ("Qwen3.5-9B", "L4", 1, 16.68, 0.4), ("Gemma 3 12B", "RTX 5090", 1, 21.91, 2),
        ("Gemma 3 12B", "L4", 2, 10.96, 2), ("Qwen3-32B", "A100", 2, 30.51, 1.5),
        ("Qwen3-32B", "H100", 1, 61.02, 5), ("Llama-3.3-70B", "H100", 4, 32.85, 30),
    ],
)  # fmt: skip
def test_the_fewest_cards_that_a_model_needs(sized, name, card, ranks, weights, least_arena):
    report = sized(name, card, *["--max-model-len", "16384"] * ("70B" in name))
    memory = report["memory"]
    assert (report["gpu"]["tensor_parallel_size"], memory["ranks"]) == (ranks, ranks)
    assert memory["weights"] / 2**30 == pytest.approx(weights, abs=0.02)
    assert least_arena <= memory["arena"] / 2**30 < 0.9 * CARDS[card] - weights - 1


def test_what_a_card_holds(sized, capsys, tmp_path):
    report = sized("Llama-3.1-8B", 80, "--lora-rank", "64")
    gpu, arena = report["gpu"], report["memory"]["arena"]
    # A token's KV is 128 KiB, and PEFT counts 167,772,160 parameters at this rank.
    assert gpu["adapter_bytes"] == 2 * 167_772_160
    assert gpu["sequences"] == arena // (4096 * 2**17)
    assert gpu["adapters"] == int(0.75 * arena) // gpu["adapter_bytes"]
    assert polyrank.main(["check", str(tmp_path), "--gpu-memory", "80GiB", "--lora-rank=64"]) == 0
    assert f"{gpu['adapters']} adapters of rank 64" in capsys.readouterr().out
    refused = sized("Qwen3-32B", "L4", "--tensor-parallel-size", "2")
    assert "do not fit beside the weights on 2 GPUs" in refused["error"]


def test_a_model_with_many_experts_has_as_many_slots_as_any():
    kind, fields = REAL["Qwen3-30B-A3B"]
    rank_plan = RankPlan(EngineConfig(""), spec=spec_of(AutoConfig.for_model(kind, **fields)))
    assert (rank_plan.adapter_slots, 4 * rank_plan.layout.row_size < 256 << 10) == (512, True)


def test_packed_weights_and_kv_in_fp8_are_counted_from_the_config(tmp_path, capsys):
    def memory(*flags, **fields):
        kind, sizes = REAL["Llama-2-7B"]
        AutoConfig.for_model(kind, **sizes | fields).save_pretrained(tmp_path)
        assert polyrank.main(["check", str(tmp_path), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["memory"]

    tables, layers = 2 * 32000 * 4096 * 2, 32 * (4 * 4096**2 + 3 * 4096 * 11008)
    awq = memory(quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})
    nf4 = memory("--quantization", "nf4", "--kv-cache-dtype", "fp8")
    assert awq["weights"] == pytest.approx(tables + layers * (0.5 + 3 / 128), rel=0.005)
    assert nf4["weights"] == pytest.approx(tables + layers * (0.5 + 4 / 64), rel=0.005)
    assert (awq["kv_per_token"], nf4["kv_per_token"]) == (32 * 2 * 4096 * 2, 32 * 2 * 4096)
