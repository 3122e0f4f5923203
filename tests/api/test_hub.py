"""Models and adapters by hub id, through the real client."""

import shutil
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

import polyrank
from deploy import session
from lora.checkpoint.files import checked_digest
from lora.checkpoint.folder import TEXT_FILES
from tests.api.asking import error_of, served
from tests.api.hub import hub_server
from tests.api.rayless import service_config
from tests.e2e.live import free_port
from tests.harness import Local
from tests.tiny import random_prompt, reference_logprobs, save_model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with hub_server() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for module in _http, file_download:  # the client waits between its tries
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": id}))
        yield hub


def test_an_adapter_is_taken_from_where_it_lies(application, zoo, hub, tmp_path):
    versions = [zoo.adapter("llama", "o", seed) for seed in range(3)]
    run = shutil.copytree(versions[0], tmp_path / "run")
    shutil.copytree(versions[1], run / "checkpoint-9")
    commit = hub.push("owner/name", run)
    for branch in "v2", "refs/pr/1":
        hub.push("owner/name", versions[2], branch)
    client = application(zoo.model("llama"))
    for source, version in [
        ("owner/name", 0), (f"owner/name@{commit}", 0), ("owner/name/checkpoint-9", 1),
        ("owner/name@main/checkpoint-9/", 1), (f"owner/name/checkpoint-9@{commit}", 1),
        ("owner/name@v2", 2), ("owner/name@refs/pr/1", 2),
    ]:  # fmt: skip
        assert client.put("/v1/adapters/a", json={"source": source}).is_success, source
        assert served(client, "a") == checked_digest(versions[version]), source
    for source, cause in [
        ("owner/lost", "the hub has no owner/lost"), ("owner/name@v9", "has no revision v9"),
        ("owner/name/checkpoint-1", "has no checkpoint-1/adapter_config.json"),
    ]:  # fmt: skip
        status, message = error_of(client.put("/v1/adapters/a", json={"source": source}))
        assert (status, cause in message) == (404, True), message


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json"])
@pytest.mark.parametrize(
    "failure", [("HEAD", 429), ("HEAD", 500), ("HEAD", None), ("GET", 503)], ids=str
)
def test_only_a_404_means_that_an_adapter_lacks_a_file(
    application, zoo, hub, tmp_path, name, failure
):
    adapter = shutil.copytree(zoo.adapter("llama", "o"), tmp_path / "a")
    shutil.copy(zoo.model("llama") / name, adapter)
    hub.push("owner/name", adapter)
    client, hub.failures = application(zoo.model("llama")), {(failure[0], name): failure[1]}
    status, message = error_of(client.put("/v1/adapters/a", json={"source": "owner/name"}))
    assert (status, f"{name} could not be fetched" in message) == (400, True), message
    hub.failures = {}
    card = client.put("/v1/adapters/a", json={"source": "owner/name"}).json()
    assert card["digest"] == checked_digest(adapter)


def test_a_mirrors_plain_404_means_absent_too(application, zoo, hub):
    hub.push("owner/name", adapter := zoo.adapter("llama", "o"))
    hub.failures = {("HEAD", name): 404 for name in TEXT_FILES}
    card = application(zoo.model("llama")).put("/v1/adapters/a", json={"source": "owner/name"})
    assert card.json()["digest"] == checked_digest(adapter)


def test_a_base_model_is_pinned_to_the_commit_that_the_start_found(zoo, hub, tmp_path):
    commit = hub.push("owner/model", original := zoo.model("llama"))
    config = service_config("owner/model")
    assert config.engine.model == f"owner/model@{commit}"

    save_model(tmp_path / "next", "llama", initializer_range=0.1)
    hub.push("owner/model", tmp_path / "next")
    shutil.rmtree(constants.HF_HUB_CACHE)  # a rank on another node
    driver = Local(config.engine.model)
    (answer,) = driver.finish(driver.ask(None, prompt := random_prompt(20)))
    expected = reference_logprobs(original, None, prompt + answer.tokens)[-6:].argmax(1)
    assert answer.tokens == expected.tolist()
    assert service_config("owner/model").signature != config.signature


@pytest.mark.parametrize(
    ("model", "failures", "cause"),
    [
        (
            "owner/adapter",
            {},
            "owner/adapter has no config.json. An adapter goes in --lora-modules",
        ),
        ("owner/lost", {}, "the hub has no owner/lost"),
        (
            "owner/model",
            {("HEAD", "generation_config.json"): 429},
            "generation_config.json could not",
        ),
        ("owner/model", {("GET", "model.safetensors.index.json"): None}, "index.json could not be"),
    ],
)
def test_a_start_that_the_hub_fails_ends_in_one_line(
    zoo, hub, capsys, monkeypatch, model, failures, cause
):
    hub.push("owner/model", zoo.model("llama"))
    hub.push("owner/adapter", zoo.adapter("llama", "o"))
    hub.failures = failures
    monkeypatch.chdir(zoo.model("qwen2"))  # whose config.json is not the model's
    monkeypatch.setattr(session, "ray_session", lambda _: pytest.fail("Ray was started"))
    assert polyrank.main(["serve", model, "--address", "local", "--port", str(free_port())]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert (last.startswith("error: "), cause in last) == (True, True), last
