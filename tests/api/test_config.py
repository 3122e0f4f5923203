"""Settings from a file, as people save it."""

import pytest

import polyrank
from deploy.config.settings import Settings

CLEAN = """\
model: org/model
tensor-parallel-size: 2
fully_sharded_loras: yes
replicas: 1:4
served-model-name: 1.10
cache-memory: 512MiB
state-dir:
lora-modules:
  no: ./adapters/é
  sql: a=b
"""
FLAGS = {
    "model": "org/model", "tensor_parallel_size": "2", "fully_sharded_loras": True,
    "replicas": "1:4", "served_model_name": "1.10", "cache_memory": "512MiB",
    "lora_modules": ["no=./adapters/é", "sql=a=b"],
}  # fmt: skip


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_means_what_the_flags_mean(tmp_path, encoding, newline):
    (file := tmp_path / "config.yaml").write_text(CLEAN, encoding, newline=newline)
    assert Settings(config=file) == Settings(**FLAGS)
    assert Settings(config=file).replicas == (1, 4)


@pytest.mark.parametrize(
    "line",
    ["no-prefix-caching: true", "no_enable_prefix_caching: yes", "--disable-radix-cache: true"],
)
def test_each_spelling_of_a_flag_works_in_the_file(tmp_path, line):
    (file := tmp_path / "config.yaml").write_text(f"model: m\n{line}\ndetach: true")
    assert Settings(config=file) == Settings(model="m", prefix_caching=False, detach=True)


@pytest.mark.parametrize(
    "line", ["""lora-modules: '{"name": "a", "path": "a"}'""", "lora-paths: a"]
)
def test_one_adapter_needs_no_list(tmp_path, line):
    (file := tmp_path / "config.yaml").write_text(f"model: m\n{line}")
    assert Settings(config=file).lora_modules == ["a=a"]


def test_a_flag_wins_over_a_variable_and_that_over_the_file(tmp_path, monkeypatch):
    (file := tmp_path / "config.yaml").write_text("model: m\nport: 1\nhost: a\nmax-num-seqs: 1")
    for name, value in ("CONFIG", file), ("PORT", 2), ("MAX_NUM_SEQS", 2):
        monkeypatch.setenv(f"POLYRANK_{name}", str(value))
    settings = Settings(**{"max-num-seqs": 3})
    assert (settings.host, settings.port, settings.max_num_seqs) == ("a", 2, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            b"tensor-paralel-size: 2",
            "tensor-paralel-size is not a setting; tensor-parallel-size is",
        ),
        (b"port: 1\nport: 2", "port twice"),
        (b"max-num-seqs: 1\nmax_num_seqs: 2", "max_num_seqs is given twice"),
        (b"port: many", "--port"),
        (b"- port", "setting: value"),
        (b"a:\n\tb: c", "line 2"),
        (b"host: caf\xe9", "cannot be read"),
        (b"config: other.yaml", "config is not a setting"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, capsys, text, cause):
    (file := tmp_path / "config.yaml").write_bytes(text)
    assert polyrank.main(["serve", "model", "--config", str(file)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"replica": 2, "api_key": "hush"}, "replica is not a setting"), ({"replicas": 64}, "1:4")],
)
def test_the_builder_refuses_too_and_shows_no_key(arguments, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        polyrank.build_app({"model": "m"} | arguments)
    assert "hush" not in str(refusal.value)
