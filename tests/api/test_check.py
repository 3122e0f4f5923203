"""`polyrank check`, on configs with the dimensions of real models and no weights."""

import json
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
from lora.checkpoint.folder import CONFIG, WEIGHTS
from tests.api.asking import upload
from tests.e2e.live import ROOT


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
