"""What the command line takes, and what it refuses before Ray starts or a weight is read."""

import json
import shutil
import socket

import pytest
from huggingface_hub import constants
from ray._private import ray_constants

import polyrank
from cluster.serve import http_address as listener
from cluster.serve.http_address import HttpAddress
from cluster.serve.runtime import SETUP_HOOK
from cluster.state.journal import Journal
from cluster.state.storage import open_storage
from deploy import session
from deploy.config.settings import Settings
from tests.api.engineless import RecordingEngines
from tests.api.rayless import service_config
from tests.e2e.live import free_port
from tests.tiny import CHAT_TEMPLATE
from worker.models.hub import Snapshot


@pytest.fixture
def weightless(zoo, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors*")
    return shutil.copytree(zoo.model("llama"), tmp_path / "model", ignore=ignore)


@pytest.fixture
def model(zoo, tmp_path):
    return shutil.copytree(zoo.model("llama"), tmp_path / "model")


@pytest.fixture
def refusal(monkeypatch, capsys):
    monkeypatch.setattr(session, "ray_session", lambda _: pytest.fail("Ray was started"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def run(*arguments, status=1):
        assert polyrank.main(["serve", *map(str, arguments)]) == status
        return capsys.readouterr().err

    return run


def test_every_bad_adapter_is_named(zoo, weightless, refusal, tmp_path):
    other = zoo.adapter("qwen3.5", "in_proj_z")
    good, big = zoo.adapter("llama", "o"), zoo.adapter("llama", "r512")
    modules = f"good={good}", f"d={other}", f"lost={tmp_path}/lost", f"big={big}"
    message = refusal(weightless, "--cache-memory", "64KiB", "--lora-modules", *modules)
    assert "'d' is refused: base_model.model.model.layers.0.linear_attn" in message
    assert "'lost' is refused: there is no adapter folder" in message
    assert "'big' is refused: it takes" in message
    assert "'good'" not in message


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--tensor-parallel-size", 3], 1, "3 does not divide the model's 8 attention heads"),
        (["--tensor-parallel-size", 0], 2, "--tensor-parallel-size"),
        (["--dtype", "int8"], 2, "--dtype"),
        (["--cache-memory", "lots"], 2, "--cache-memory"),
        (["--replicas", "3:2"], 2, "--replicas: it takes N, or MIN:MAX"),
        (["--detach"], 1, "--detach needs a cluster"),
        (["--api-key", ""], 2, "--api-key: a key must be"),
        (["--replicas", "0:2"], 2, "--replicas"),
        (["--lora-modules", "nameless"], 1, "NAME=PATH"),
        (["--lora-modules", "a=x", "a=y"], 1, "two adapters are named 'a'"),
        (["--pinned-adapters", "a"], 1, "'a', which is no start-up adapter"),
        (["--lora-dir", "/no/such/folder"], 1, "/no/such/folder"),
        (["--chat-template", "/no/such/file"], 1, "/no/such/file"),
        (["--device", "cuda", "--replicas", 99], 1, "99 GPUs"),
    ],
)
def test_a_bad_flag(weightless, refusal, arguments, status, cause):
    assert cause in refusal(weightless, *arguments, status=status)


def test_a_start_up_adapter_is_pinned_within_the_limit(zoo, model, tmp_path):
    def pins(adapter, is_server=True, **settings):
        entries = [{"lora_name": "a", "lora_path": str(adapter), "pinned": True}, f"b={adapter}"]
        config = service_config(
            model, is_server, lora_paths=entries, state_dir=str(tmp_path / "state"), **settings
        )
        return Journal(open_storage(config.state_dir)).read().pinned

    assert pins(zoo.adapter("llama", "o"), is_server=False) == set()
    assert pins(zoo.adapter("llama", "o")) == {"a"}
    size = ((big := zoo.adapter("llama", "r512")) / "adapter_model.safetensors").stat().st_size
    with pytest.raises(ValueError, match="pin fewer"):
        pins(big, cache_memory=int(1.8 * size), dtype="float32")


def test_a_revision_is_taken_from_the_download_dir(model, tmp_path, monkeypatch):
    """The hub is a cache folder, offline."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(Snapshot, "cache_dir", None)  # so that it is restored after the test
    repository, commit = tmp_path / "downloads" / "models--owner--name", "1" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "v2").write_text(commit)
    shutil.copytree(model, repository / "snapshots" / commit)
    given = {"download_dir": tmp_path / "downloads", "served_model_name": None}
    config = service_config("owner/name", revision="v2", **given)
    assert (config.engine.model, config.model_name) == (f"owner/name@{commit}", "owner/name")
    with pytest.raises(FileNotFoundError, match="nor a model on the hub"):
        service_config("owner/name", **given)
    with pytest.raises(ValueError, match="--revision names another"):
        service_config("owner/name@v1", revision="v2")
    assert service_config(model, revision="v2").engine.model == str(model)


def test_the_gpus_are_checked_before_any_download(refusal, monkeypatch, weightless):
    def old_driver(count):
        raise ValueError(f"update the driver of {count} GPUs")

    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("deploy.preflight.fetch_weights", lambda _: pytest.fail("it downloaded"))
    monkeypatch.setattr("deploy.preflight.check_gpus_apart", old_driver)
    assert "update the driver of 2 GPUs" in refusal("/no/such/model", "--tp", 2)
    monkeypatch.setattr("deploy.preflight.check_gpus_apart", lambda _: (1000, 1 << 30))
    assert "stop what else uses the card" in refusal(weightless)


def test_a_lora_dir_with_no_adapter_says_what_it_holds(zoo, weightless, refusal, tmp_path):
    shutil.copytree(zoo.adapter("llama", "o"), tmp_path / "runs" / "sql" / "checkpoint-4")
    assert "sql is a training run; name one" in refusal(weightless, "--lora-dir", tmp_path / "runs")
    assert "itself an adapter" in refusal(weightless, "--lora-dir", zoo.adapter("llama", "o"))


def test_a_checkpoint_that_no_rank_could_load(model, refusal):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert "the checkpoint has no tensor model.layers.2" in refusal(model, "--port", free_port())


@pytest.mark.parametrize(
    ("place", "address"),
    [("ray.init", "127.0.0.1:1"), ("deploy.preflight.Preflight.__init__", "local")],
)
def test_any_failure_of_a_start_ends_in_one_line(model, monkeypatch, capsys, place, address):
    def fail(*_, **__):
        raise Exception("The current node timed out\nduring startup.")

    monkeypatch.setattr(place, fail)
    assert polyrank.main(["serve", str(model), "--address", address]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "timed out during startup" in line


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (HttpAddress("0.0.0.0", 80), "listens at 0.0.0.0:80"),
        (HttpAddress("::1", 81), r"\[::1\]:81"),
        (None, "no HTTP"),
    ],
)
def test_a_serve_that_listens_elsewhere_is_refused(monkeypatch, found, cause):
    monkeypatch.setattr(listener, "_address", lambda: found)
    with pytest.raises(ValueError, match=cause):
        listener.check_listens_at(HttpAddress("127.0.0.1", 80))


def test_the_setup_hook_variable_is_rays_own():
    assert list(SETUP_HOOK) == [ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR]


def test_a_broken_chat_template(weightless, refusal, tmp_path):
    (file := tmp_path / "chat.jinja").write_text("Hello\n{% for %}")
    assert "chat.jinja, line 2" in refusal(weightless, "--chat-template", file)


def test_a_bad_model(weightless, refusal, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in refusal(weightless, "--port", port)
    assert "model.safetensors" in refusal(weightless, "--port", port)
    for file in weightless.glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in refusal(weightless)
    (weightless / "adapter_config.json").touch()
    assert "holds an adapter" in refusal(weightless)
    assert "has no config.json" in refusal(tmp_path)
    assert "there is no model folder" in refusal(tmp_path / "nowhere")
    assert "MODEL" in refusal(status=2)


def test_settings_come_from_variables_and_flags_win(monkeypatch):
    monkeypatch.setenv("POLYRANK_CACHE_MEMORY", "512MiB")
    monkeypatch.setenv("POLYRANK_LORA_MODULES", "a=x 'b=y z'")
    monkeypatch.setenv("POLYRANK_PORT", "1")
    settings = Settings(model="m", port="2")
    assert (settings.cache_memory, settings.lora_modules, settings.port) == (
        512 << 20,
        ["a=x", "b=y z"],
        2,
    )


@pytest.mark.parametrize(
    ("host", "peer", "status"),
    [
        ("127.0.0.1", "127.0.0.1", 200),
        ("localhost", "::1", 200),
        ("0.0.0.0", "127.0.0.1", 403),
        ("127.0.0.1", "192.0.2.1", 403),
    ],
)
def test_adapters_change_only_on_loopback(zoo, model, application, host, peer, status):
    client = application(model, RecordingEngines(), peer, host=host)
    body = {"lora_name": "a", "lora_path": str(zoo.adapter("llama", "o"))}
    assert client.post("/v1/load_lora_adapter", json=body).status_code == status
    assert client.put("/v1/adapters/a", json={"source": body["lora_path"]}).status_code == status
    assert client.patch("/v1/adapters/a", json={"pinned": True}).status_code == status
    assert client.delete("/v1/adapters/b").status_code == (404 if status == 200 else status)
    assert client.post("/v1/unload_lora_adapter", json={"lora_name": "a"}).status_code == status


def test_generation_config_gives_the_defaults_and_the_stop_tokens(model, application):
    generation = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "eos_token_id": [1, 7]}
    (model / "generation_config.json").write_text(json.dumps(generation))
    client = application(model, engines := RecordingEngines())
    client.post(
        "/v1/completions", json={"model": "base", "prompt": "x", "top_p": 0.5, "top_k": None}
    )
    sampling = engines.requests[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.stop_tokens) == (
        0.6,
        20,
        0.5,
        {1, 7},
    )


def test_a_chat_template_as_windows_saves_it_overrides_the_models(model, application, tmp_path):
    def prompt(**settings):
        body = {"model": "base", "messages": [{"role": "user", "content": "x"}]}
        application(model, engines := RecordingEngines(), **settings).post(
            "/v1/chat/completions", json=body
        )
        assert engines.requests[0].sampling.max_tokens == 512 - len(engines.requests[0].prompt)
        return engines.requests[0].prompt

    (tmp_path / "template").write_text("<s>" + CHAT_TEMPLATE, "utf-8-sig", newline="\r\n")
    assert prompt(chat_template=tmp_path / "template") == [0, *prompt()]
