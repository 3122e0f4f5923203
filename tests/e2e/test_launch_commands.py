"""Launch commands that were written for vLLM and SGLang, on a real Ray."""

import shlex
import shutil

import pytest

from tests.e2e.live import assert_parity, serving
from tests.tiny import random_prompt, save_adapter
from tests.vision import ask, assert_right, picture, save_vision_model

pytestmark = pytest.mark.slow

PROMPT = random_prompt(40)


def cached_tokens(live, name):
    return [live.complete(name, PROMPT) for _ in "ab"][1].usage.prompt_tokens_details.cached_tokens


def test_sglangs_command(zoo, tmp_path):
    model, adapter = zoo.model("qwen3"), zoo.adapter("qwen3", "all-r3")
    shutil.copytree(adapter, tmp_path / "adapter")
    command = f"""--model-path {model} --lora-paths lora0=./adapter --max-loras-per-batch 1
        --lora-backend triton --disable-radix-cache"""
    with serving(*shlex.split(command), cwd=tmp_path, env={"POLYRANK_DTYPE": "float32"}) as live:
        assert_parity(live.complete(f"{model}:lora0", PROMPT), model, adapter, PROMPT)
        assert cached_tokens(live, "lora0") == 0
        assert "--lora-backend is not needed" in live.log


def test_vllms_command_for_qwen3_5(tmp_path):
    model = save_vision_model(tmp_path / "model", "qwen3.5")
    adapter = save_adapter(tmp_path / "checkpoint-1640", model, target_modules=["in_proj_qkv"])
    (image := tmp_path / "media" / "a.png").parent.mkdir()
    image.write_bytes(picture(0))
    command = f"""{model} --gpu-memory-utilization 0.6 --host 127.0.0.1 --tensor-parallel-size 1
        --max_model_len 400 --allowed_local_media_path ./media --enable-log-requests --enable-lora
        --lora-modules M1=./checkpoint-1640"""
    with serving(*shlex.split(command), cwd=tmp_path, env={"POLYRANK_DTYPE": "float32"}) as live:
        assert_parity(response := live.complete("M1", PROMPT), model, adapter, PROMPT)
        assert live.client.models.retrieve("M1").max_model_len == 400
        assert cached_tokens(live, "M1") == 32
        assert response.id in live.log
        assert_right(ask(live.client, "M1", image.as_uri()), model, adapter, [picture(0)])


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
