"""Launch commands that were written for vLLM and SGLang."""

import json
import shlex
import shutil

import pytest

import polyrank
from deploy.cli import main as cli
from deploy.config import compat_flags
from deploy.config.settings import Settings
from tests.e2e.live import assert_parity, serving
from tests.tiny import random_prompt

PROMPT = random_prompt(40)


def cached_tokens(live, name):
    return [live.complete(name, PROMPT) for _ in "ab"][1].usage.prompt_tokens_details.cached_tokens


@pytest.mark.slow
def test_sglangs_command(zoo, tmp_path):
    model, adapter = zoo.model("qwen3"), zoo.adapter("qwen3", "all-r3")
    shutil.copytree(adapter, tmp_path / "adapter")
    command = f"""--model-path {model} --lora-paths lora0=./adapter --max-loras-per-batch 1
        --lora-backend triton --disable-radix-cache"""
    with serving(*shlex.split(command), cwd=tmp_path, env={"POLYRANK_DTYPE": "float32"}) as live:
        assert_parity(live.complete(f"{model}:lora0", PROMPT), model, adapter, PROMPT)
        assert cached_tokens(live, "lora0") == 0
        assert "--lora-backend is not needed" in live.log


@pytest.mark.slow
def test_vllms_command_for_qwen3_5(zoo, tmp_path):
    model, adapter = zoo.model("qwen3.5-vision"), zoo.adapter("qwen3.5-vision", "in_proj_qkv")
    shutil.copytree(adapter, tmp_path / "checkpoint-1640")
    command = f"""{model} --gpu-memory-utilization 0.6 --host 127.0.0.1 --tensor-parallel-size 1
        --max_model_len 400 --allowed_local_media_path ./media --enable-log-requests --enable-lora
        --lora-modules M1=./checkpoint-1640"""
    with serving(*shlex.split(command), cwd=tmp_path, env={"POLYRANK_DTYPE": "float32"}) as live:
        assert_parity(response := live.complete("M1", PROMPT), model, adapter, PROMPT)
        assert live.client.models.retrieve("M1").max_model_len == 400
        assert cached_tokens(live, "M1") == 32
        assert response.id in live.log


@pytest.mark.slow
def test_vllms_command_for_llama(zoo):
    model, adapter = zoo.model("llama"), zoo.adapter("llama", "all-r24")
    command = f"""{model} --served-model-name meta-llama/Llama-3.3-70B-Instruct
        --gpu-memory-utilization 0.96 --tensor-parallel-size 4 --max-model-len 512
        --enable-chunked-prefill --max-num-batched-tokens 8192 --enable-auto-tool-choice
        --tool-call-parser llama3_json --enable-lora --fully-sharded-lora --max-loras 1
        --max-lora-rank 8 --lora-extra-vocab-size 0"""
    with serving(*shlex.split(command), env={"POLYRANK_DTYPE": "float32"}) as live:
        assert live.load("a", adapter)[0] == 200
        assert_parity(live.complete("a", PROMPT), model, adapter, PROMPT)
        assert len(live.ranks()) == 4


@pytest.fixture
def settings(monkeypatch):
    def parse(command):
        monkeypatch.setattr(cli, "_serve", lambda **flags: found.append(Settings(**flags)))
        assert polyrank.main(["serve", *shlex.split(command)]) == 0
        return found.pop()

    found = []
    return parse


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m -tp 2 -dp 3", "m --tensor-parallel-size 2 --replicas 3"),
        ("m --tp-size=2 --context_length 32K", "m --tensor-parallel-size 2 --max-model-len 32768"),
        ("m --max-model-len -1 --dtype half", "m --dtype float16"),
        ("m --scheduling-policy priority", "m --allow-priority"),
        ("m --no-enable-prefix-caching", "m --no-prefix-caching"),
        ("m --lora-paths org/a b=c_d", "m --lora-modules org/a=org/a b=c_d"),
        (f"m --lora-modules '{json.dumps({'name': 'a', 'path': 'b'})}'", "m --lora-modules a=b"),
        ("m --tool-call-parser qwen25 --kv-cache-dtype auto", "m --tool-call-parser hermes"),
    ],
)
def test_their_spelling_means_ours(settings, theirs, ours):
    assert settings(theirs) == settings(ours) != settings("m")


def test_every_flag_is_honoured_or_noticed_or_refused(capsys, settings):
    assert not compat_flags.FLAGS.keys() & Settings.model_fields.keys()
    plain = settings("m")
    for name, rule in compat_flags.FLAGS.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(rule, compat_flags.Same):
            assert rule.setting in Settings.model_fields
        elif isinstance(rule, compat_flags.Needless):
            assert settings(f"m {flag}" + " 1" * bool(rule.takes)) == plain
            assert capsys.readouterr().err == f"{flag} is not needed: {rule.reason}\n"
        else:
            assert polyrank.main(["serve", "m", flag, *["other"] * rule.takes]) == 1
            assert f"{flag} is not supported" in capsys.readouterr().err


def test_a_config_file_may_use_their_names(tmp_path):
    (file := tmp_path / "vllm.yaml").write_text("model: m\nenable-lora: true\ntp-size: 2")
    assert Settings(config=file) == Settings(model="m", tensor_parallel_size=2)
    with pytest.raises(ValueError, match="given twice"):
        Settings(model="m", tp=2, tensor_parallel_size=4)
