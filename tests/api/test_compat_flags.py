"""Launch commands that were written for vLLM and SGLang."""

import json
import shlex

import pytest

import polyrank
from deploy.cli import main as cli
from deploy.config import compat_flags
from deploy.config.settings import Settings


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
        ("m --tool-call-parser glm47", "m --tool-call-parser glm45"),
        ("m --reasoning-parser gpt-oss", "m --reasoning-parser openai_gptoss"),
        ("m --reasoning-parser nemotron_v3", "m --reasoning-parser think"),
        ("m --quantization awq_marlin", "m --quantization awq"),
        ("m --load-format bitsandbytes -q bitsandbytes", "m --quantization bitsandbytes"),
        ("m --quantization None --kv-cache-dtype fp8_e4m3", "m --kv-cache-dtype fp8"),
    ],
)
def test_their_spelling_means_ours(settings, theirs, ours):
    assert settings(theirs) == settings(ours) != settings("m")


def test_every_flag_is_honoured_or_noticed_or_refused(capsys, settings):
    assert not compat_flags.FLAGS.keys() & Settings.model_fields.keys()
    plain = settings("m")
    for name, rule in compat_flags.FLAGS.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(rule, compat_flags.Alias):
            assert rule.setting in Settings.model_fields
        elif isinstance(rule, compat_flags.Ignored):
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
