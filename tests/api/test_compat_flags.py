"""Launch commands that were written for vLLM and SGLang."""

import json
import shlex

import pytest

import polyrank
from deploy.cli import main as cli
from deploy.cli.launch_command import split_quoted, unwrap
from deploy.config import compat_flags, flag_rules
from deploy.config.honoured_flags import HONOURED, SHORT_FLAGS
from deploy.config.ignored_flags import IGNORED
from deploy.config.refused_flags import REFUSED
from deploy.config.settings import Settings
from deploy.preflight import request_defaults
from tests.api.launch_commands import REFUSED_COMMANDS, STARTING_COMMANDS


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
        ("m --tensor-parallel 2 --mem-frac=0.5", "m -tp 2 --gpu-memory-utilization 0.5"),
        ("m -O3 -O 2 -cc.mode=3 -cc.sizes+ 1,2 -ep -n 1 -asc 2", "m --ingresses 2"),
        ("m --enable-prefix-caching False --enable-chunked-prefill=true", "m --no-prefix-caching"),
        ("m --tp 8 --dp 8 --enable-dp-attention", "m -tp 8"),
        ("m -dp 2 -dpl 2 --tokenizer m --root-path '' --no-headless", "m --replicas 2"),
        ("m --revision v2 --tokenizer-revision v2", "m --revision v2"),
        ("m --quant fp8", "m --quantization fp8"),
        ("m --max-logprobs -1", "m --max-logprobs 10000"),
        ("m --runner auto --convert embed", "m --runner pooling"),
        ("m --runner pooling --convert auto", "m --is-embedding"),
        ("m --sampling-defaults openai", "m --generation-config vllm"),
        ("m --structured-outputs-config.reasoning_parser qwen3", "m --reasoning-parser think"),
        ("""m --allowed-origins '["*"]' --allowed-methods '["*"]'""", "m --allowed-origins *"),
        ("--lora-modules a=b c=d m", "m --lora-modules a=b c=d"),
        (
            "--served-model-name a b m --lora-paths c=d",
            "m --served-model-name a b --lora-paths c=d",
        ),
        ("--api-key k m --allowed-hosts a b", "m --allowed-hosts a b --api_k=k"),
        (
            "m --limit-mm-per-prompt.video 0 --limit_mm_per_prompt.image.count=2",
            "m --limit-mm-per-prompt image=2,video=0",
        ),
        (
            """m --rope-theta 1e6 --rope-scaling.factor 4 --json-model-override-args '{"a": 1}'""",
            """m --hf-overrides '{"rope_theta": 1e6, "rope_scaling": {"factor": 4}, "a": 1}'""",
        ),
        (
            """m --preferred-sampling-params '{"top_k": 5}'""",
            "m --override-generation-config.top_k 5",
        ),
        (
            """m --lora-paths '{"lora_name": "a", "lora_path": "b=c", "pinned": true}' d""",
            "m --lora-modules a=b=c d=d --pinned-adapters a",
        ),
    ],
)
def test_their_spelling_means_ours(settings, theirs, ours):
    assert settings(theirs) == settings(ours) != settings("m")


@pytest.fixture
def refusal(capsys):
    def run(*words):
        try:
            status = polyrank.main(["serve", *words])
        except SystemExit as stop:
            status = stop.code
        return status, capsys.readouterr().err

    return run


@pytest.fixture(autouse=True)
def _no_server(monkeypatch):
    monkeypatch.setattr(cli, "_serve", lambda **flags: Settings(**flags) and None)


def arguments(command):
    return unwrap(split_quoted([command]))[1]


@pytest.mark.parametrize("name", STARTING_COMMANDS)
def test_a_published_command_starts(settings, name):
    command, ours = STARTING_COMMANDS[name]
    found = settings(shlex.join(arguments(command)))
    assert found == Settings(**ours)
    request_defaults(found)  # raises for a JSON field that cannot be obeyed


@pytest.mark.parametrize("name", REFUSED_COMMANDS)
def test_a_published_command_is_refused_with_every_cause(refusal, name):
    command, causes = REFUSED_COMMANDS[name]
    status, message = refusal(*arguments(command))
    refused = [line for line in message.splitlines() if "is not supported" in line]
    assert (status, len(refused)) == (1, len(causes))
    assert all(cause in message for cause in causes), message


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("m --tensor-paralel-size 2", 2, "SGLang; --tensor-parallel-size is"),
        ("m --enable-loras", 2, "--enable-lora is"),
        ("m --speculative-confg {}", 2, "--speculative-config is"),
        ("m --limit-mm-per-promt.video 0", 2, "--limit-mm-per-prompt is"),
        ("m --no-max-loras", 2, "is not a flag"),
        ("m -x", 2, "-x is not a flag"),
        ("m --max-num 4", 2, "could be --max-num-seqs, "),
        ("m --max-loras --port 1", 2, "--max-loras needs a value"),
        ("m --enable-lora 4", 2, "4 belongs to no flag"),
        ("m --enforce-eager=maybe", 2, "takes true, false or no value"),
        ("m --enable-lora.rank 4", 2, "takes no JSON"),
        ("m --api-key hush hush2", 2, "--api-key-file"),
        ("--served-model-name a b --allowed-hosts c d", 2, "put it first"),
        ("m --rope-scaling {", 1, "not valid JSON"),
        ("m --rope-theta 1 --hf-overrides.rope_theta 2", 1, "rope_theta is given twice"),
        ("m --runner generate --is-embedding", 1, "runner is given twice"),
        ("m --tokenizer other", 1, "own tokenizer"),
        ("m -dp 4 -dpl 2", 1, "--address"),
        ("m --hf-token hush", 1, "set HF_TOKEN"),
        ("m --generation-config ./folder", 1, "--override-generation-config"),
        ("m --logprobs-mode raw_logits", 1, "logits are not reported"),
        ("m --media-io-kwargs.image.mode L", 1, "as transformers reads them"),
        ("m --structured-outputs-config.enable_in_reasoning true", 1, "would change answers"),
    ],
)
def test_a_bad_flag_is_an_error_with_its_cause(refusal, flags, status, cause):
    found, message = refusal(*shlex.split(flags))
    assert (found, cause in message, "hush" in message) == (status, True, False), message


def test_every_flag_is_honoured_or_noticed_or_refused(caplog, monkeypatch):
    monkeypatch.setattr(compat_flags.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(compat_flags.logger, "propagate", False)
    caplog.set_level("INFO", compat_flags.logger.name)
    listed = " ".join([*HONOURED, *IGNORED.values(), *REFUSED.values()]).split()
    assert len(listed) == len(compat_flags.FLAGS)  # no flag has two rules
    assert not compat_flags.FLAGS.keys() & Settings.model_fields.keys()
    assert set(SHORT_FLAGS.values()) <= {*compat_flags.FLAGS, *Settings.model_fields}
    for name, rule in compat_flags.FLAGS.items():
        flag = "--" + name.replace("_", "-")
        flags, extra = cli.read_launch(["m", flag, *["other"] * (rule.takes != flag_rules.SWITCH)])
        if isinstance(rule, flag_rules.Alias):
            assert rule.setting in Settings.model_fields
        elif isinstance(rule, flag_rules.Ignored):
            assert (compat_flags.translate(flags), extra) == ({"model": "m"}, [])
            assert caplog.messages[-1] == f"{flag} is not needed: {rule.reason}"
        else:
            with pytest.raises(ValueError, match=f"{flag} is not supported"):
                compat_flags.translate(flags)
            for value in rule.harmless or [False]:
                assert compat_flags.translate({name: value}) == {}


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "hush"], ["--api_key=hush"], ["--api-k", "hush"], ["--admin-api", "hush"],
        ["--api-key", "hush", "hush2"], ["--hf-token", "hush"], ["--api-key", "-hush"],
        ["VLLM_API_KEY=hush vllm serve m --api-key \\\n 'hush'"],
    ],
    ids=str,
)  # fmt: skip
def test_a_key_is_masked_under_every_spelling(words):
    shown = " ".join(cli.masked(["polyrank", "check", *words, "--port", "1"]))
    assert ("hush" in shown, shown.endswith("--port 1")) == (False, True)


def test_a_config_file_may_have_json_settings_and_no_keys(tmp_path, settings):
    (file := tmp_path / "vllm.yaml").write_text(
        "model: m\nno-enable-chunked-prefill: true\nno-enable-prefix-caching: true\n"
        "limit-mm-per-prompt.video: 0\ndefault-chat-template-kwargs: {enable_thinking: false}\n"
        "rope-scaling:\n  factor: 4.0\n"
    )
    assert settings(f"--config {file} --served-model-name a b") == Settings(
        model="m",
        served_model_name=["a", "b"],
        prefix_caching=False,
        limit_mm_per_prompt={"video": 0},
        default_chat_template_kwargs={"enable_thinking": False},
        hf_overrides={"rope_scaling": {"factor": 4.0}},
    )


def test_a_config_file_may_use_their_names(tmp_path):
    (file := tmp_path / "vllm.yaml").write_text("model: m\nenable-lora: true\ntp-size: 2")
    assert Settings(config=file) == Settings(model="m", tensor_parallel_size=2)
    with pytest.raises(ValueError, match="given twice"):
        Settings(model="m", tp=2, tensor_parallel_size=4)
