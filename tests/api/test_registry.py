"""The registry through its routes, in a folder and in a bucket, with no Ray."""

import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import s3fs
from safetensors.torch import load_file, save_file

from cluster.adapters.validation import AdapterValidator
from cluster.state.cache import FOLDER_LEASE_S
from cluster.state.storage import StateError, local_copy
from lora.checkpoint.files import checked_digest
from lora.checkpoint.folder import CONFIG, WEIGHTS, adapter_files
from tests.api.asking import error_of, names, served, upload
from tests.api.bucket import s3_server
from tests.api.engineless import RecordingEngines
from tests.tiny import reference_model


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as (server, variables), pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def state_dir(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "state dir")
    request.getfixturevalue("bucket")
    return f"s3://state/{tmp_path.name}/"


@pytest.fixture
def model(zoo):
    return zoo.model("llama")


@pytest.fixture
def versions(zoo):
    return [zoo.adapter("llama", "all-r3", seed) for seed in range(3)]


def test_an_acknowledged_change_holds_at_once_in_another_ingress(
    application, model, versions, state_dir
):
    one, other = (application(model, state_dir=state_dir) for _ in range(2))
    assert served(other, "org/é") == 404
    for version, status in zip(versions, (201, 200, 200), strict=True):
        response = upload(one, "org/é", version)
        assert (response.status_code, response.json()["digest"]) == (
            status,
            checked_digest(version),
        )
        assert served(other, "org/é") == checked_digest(version)
    assert upload(other, "org/é", versions[0], replace=False).status_code == 400
    assert other.delete("/v1/adapters/org/é").json()["deleted"]
    assert (served(one, "org/é"), one.get("/v1/adapters/org/é").status_code) == (404, 404)


def test_racing_writers_lose_nothing_and_one_wins_a_name(application, model, versions, state_dir):
    clients = [application(model, state_dir=state_dir) for _ in range(3)]

    def write(index):
        client, body = clients[index], {"lora_path": str(versions[index])}
        return [
            client.post("/v1/load_lora_adapter", json=body | {"lora_name": name}).status_code
            for name in ("prize", f"{index}a", f"{index}b")
        ]

    with ThreadPoolExecutor(3) as pool:
        statuses = list(pool.map(write, range(3)))
    assert sorted(statuses) == [[200, 200, 200], [400, 200, 200], [400, 200, 200]]
    later = application(model, state_dir=state_dir)
    assert sorted(names(later)) == ["0a", "0b", "1a", "1b", "2a", "2b", "prize"]
    assert served(later, "prize") == checked_digest(versions[statuses.index([200] * 3)])


def test_a_stored_adapter_needs_no_source_and_is_fitted_to_new_flags(
    application, zoo, model, state_dir, tmp_path
):
    source = shutil.copytree(zoo.adapter("llama", "r512"), tmp_path / "source")
    digest, engines = checked_digest(source), RecordingEngines(10_000)
    first = application(model, engines, state_dir=state_dir, dtype="float32")
    assert first.put("/v1/adapters/a", json={"source": str(source)}).status_code == 201
    shutil.rmtree(source)
    options = {"state_dir": state_dir, "tensor_parallel_size": 4, "fully_sharded_loras": True}
    assert served(first, "a") == served(application(model, engines, **options), "a") == digest
    before, after = (request.adapter for request in engines.requests)
    assert before.pages != after.pages
    with local_copy(after.folder) as copy:
        assert checked_digest(Path(copy)) == digest
    small = application(model, RecordingEngines(10), state_dir=state_dir)
    response = small.post("/v1/completions", json={"model": "a", "prompt": "x"})
    assert (response.status_code, "--cache-memory" in response.text) == (400, True)


def test_a_stored_adapter_keeps_its_tokenizer_files(
    application, model, versions, state_dir, tmp_path
):
    source = shutil.copytree(versions[0], tmp_path / "source")
    (source / "generation_config.json").write_text('{"top_k": 3}')
    upload(application(model, state_dir=state_dir), "a", source)
    served(application(model, engines := RecordingEngines(), state_dir=state_dir), "a")
    assert engines.requests[0].sampling.top_k == 3


def test_start_up_adapters_hide_stored_ones_only_while_they_are_named(application, model, versions):
    first = application(model)
    for name in "ab":
        upload(first, name, versions[0])
    modules = [f"a={versions[1]}", f"c={versions[1]}", f"d={versions[1]}"]
    second = application(model, lora_modules=modules)
    upload(second, "d", versions[2])
    expected = map(checked_digest, [versions[1], versions[0], versions[1], versions[2]])
    assert [served(second, name) for name in "abcd"] == list(expected)
    assert (served(first, "a"), served(first, "c")) == (checked_digest(versions[0]), 404)
    third = application(model, lora_modules=[f"e={versions[0]}"])
    assert names(third) == ["e", "a", "b", "d"]
    assert served(third, "a") == checked_digest(versions[0])


def test_a_change_over_http_outlasts_restarts_until_the_start_up_files_are_new(
    application, model, versions, tmp_path, caplog
):
    def restart():
        caplog.clear()
        client = application(model, lora_modules=modules)
        return [served(client, name) for name in "ab"]

    source, digests = shutil.copytree(versions[0], tmp_path / "a"), [*map(checked_digest, versions)]
    first = application(model, lora_modules=(modules := [f"a={source}", f"b={source}"]))
    upload(first, "a", versions[1])
    first.delete("/v1/adapters/b")
    (source / WEIGHTS).touch()  # a pod's fresh download is not a new adapter
    assert restart() == restart() == [digests[1], 404]
    assert "a: it was replaced over HTTP, so the stored adapter is in force" in caplog.text
    assert "b: it was removed over HTTP" in caplog.text

    shutil.copy(versions[2] / WEIGHTS, source)
    assert restart() == [digests[2]] * 2
    assert "a: the start-up adapter is in force, and hides a stored one" in caplog.text
    shutil.copy(versions[0] / WEIGHTS, source)  # a roll-back is a later decision too
    assert restart() == [digests[0]] * 2


def test_a_batch_gets_the_adapters_that_it_names_and_changes_no_stored_one(
    application, model, versions
):
    server = application(model, lora_modules=(modules := [f"a={versions[0]}"]))
    upload(server, "a", versions[1])
    batch = application(model, lora_modules=modules, is_server=False)
    assert served(batch, "a") == checked_digest(versions[0])
    assert served(server, "a") == served(application(model), "a") == checked_digest(versions[1])


def test_equal_files_are_stored_once(application, model, versions, tmp_path):
    client = application(model, state_dir=str(tmp_path), lora_modules=[f"a={versions[0]}"])
    for name in "bbc":
        assert upload(client, name, versions[0]).is_success
    assert len(list(tmp_path.glob("files/*"))) == 1


@pytest.mark.parametrize("name", ["base:base", "base:a", "base:"])
def test_a_name_that_a_request_would_read_as_another_is_refused(application, model, versions, name):
    status, message = error_of(upload(application(model), name, versions[0]))
    assert (status, "cannot be a name" in message) == (400, True)
    with pytest.raises(ValueError, match="cannot be a name"):
        application(model, lora_modules=[f"{name}={versions[0]}"])


def test_another_servers_start_and_start_up_adapters_undo_nothing(application, model, versions):
    modules = [f"x={versions[0]}", f"y={versions[0]}"]
    running = application(model, lora_modules=modules)
    unrelated = application(model, lora_modules=[f"x={versions[2]}", f"y={versions[2]}"])
    upload(running, "x", versions[1])
    running.delete("/v1/adapters/y")
    again = application(model, lora_modules=modules)
    application(model)
    time.sleep(FOLDER_LEASE_S)
    digests = [checked_digest(version) for version in versions]
    assert [served(running, name) for name in "xy"] == [digests[1], 404]
    assert [served(again, name) for name in "xy"] == [digests[1], 404]
    assert [served(unrelated, name) for name in "xy"] == [digests[2]] * 2
    assert application(model, lora_modules=modules).config.startup_key == again.config.startup_key


def test_a_failed_read_leaves_no_stale_answer_behind(application, model, versions, tmp_path):
    one, other = (application(model, state_dir=str(tmp_path / "state")) for _ in range(2))
    upload(one, "a", versions[0])
    assert served(other, "a") == checked_digest(versions[0])
    (tmp_path / "state").rename(tmp_path / "away")
    time.sleep(FOLDER_LEASE_S)
    assert served(other, "a") == checked_digest(versions[0])
    (tmp_path / "away").rename(tmp_path / "state")
    upload(one, "a", versions[1])
    assert served(other, "a") == checked_digest(versions[1])


def test_a_restart_reads_only_the_start_up_adapters_that_changed(
    application, model, versions, tmp_path, monkeypatch, state_home
):
    for index in range(40):
        shutil.copytree(versions[index % 2], tmp_path / str(index))
    application(model, lora_dir=tmp_path)
    judged, validate = [], AdapterValidator.validate
    monkeypatch.setattr(
        AdapterValidator, "validate", lambda *given: judged.append(1) or validate(*given)
    )
    shutil.copy2(versions[2] / WEIGHTS, tmp_path / "7")
    client = application(model, lora_dir=tmp_path)
    assert (len(judged), served(client, "7")) == (1, checked_digest(tmp_path / "7"))


def test_a_start_up_adapter_with_bad_values_changes_no_name(application, model, versions, tmp_path):
    upload(application(model), "a", versions[0])
    broken = shutil.copytree(versions[1], tmp_path / "broken")
    save_file({key: t / 0 for key, t in load_file(broken / WEIGHTS).items()}, broken / WEIGHTS)
    with pytest.raises(ValueError, match=r"'b' is refused: .* NaN"):
        application(model, lora_modules=[f"a={versions[1]}", f"b={broken}"])
    assert served(application(model), "a") == checked_digest(versions[0])


def test_a_state_dir_belongs_to_its_models_weights(application, model, versions, tmp_path):
    def snapshot():
        return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in state.rglob("*")}

    state, resaved, tuned = tmp_path / "state", tmp_path / "resaved", tmp_path / "tuned"
    upload(application(model, state_dir=str(state)), "a", versions[0])
    for folder, weights in (
        (resaved, reference_model(model).bfloat16()),
        (tuned, reference_model(model, versions[0]).merge_and_unload()),
    ):
        shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        weights.save_pretrained(folder)
    assert names(application(resaved, state_dir=str(state))) == ["a"]
    before = snapshot()
    with pytest.raises(StateError, match="made for another base model"):
        application(tuned, state_dir=str(state), lora_modules=[f"b={versions[1]}"])
    assert snapshot() == before
    assert application(tuned).config.state_dir != application(model).config.state_dir

    (state / "polyrank.json").write_text('{"version": 2}')
    with pytest.raises(StateError, match="format version 2"):
        application(model, state_dir=str(state))


def test_format_version_1_still_opens(application, tmp_path):
    """The folder was written by the first release, and must never be written again."""
    kept = shutil.copytree(Path(__file__).parent / "state-v1", tmp_path / "kept")
    client = application(kept / "model", state_dir=str(kept / "state"))
    cards = client.get("/v1/adapters").json()["data"]
    assert [(card["name"], card["pinned"]) for card in cards] == [("a", False), ("b/é", True)]
    for card in cards:
        (folder,) = kept.glob(f"state/files/{card['digest']}-*")
        assert served(client, card["name"]) == checked_digest(folder)
        assert upload(client, "twin", folder).json()["digest"] == card["digest"]
    assert len(list(kept.glob("state/files/*"))) == 3


def test_a_tilde_is_the_home_of_whoever_started_the_server(
    application, model, versions, monkeypatch, tmp_path
):
    monkeypatch.setenv("HOME", str(versions[0].parent))
    client = application(model)
    monkeypatch.setenv("HOME", str(tmp_path))  # as in a private Ray
    assert client.put("/v1/adapters/a", json={"source": f"~/{versions[0].name}"}).is_success


def test_pins_last_through_replacement_and_are_bounded(application, model, versions):
    client = application(model, engines := RecordingEngines())
    assert upload(client, "a", versions[0], pinned=True).json()["pinned"]
    served(client, "a")
    engines.pages = 4 * engines.requests[0].adapter.pages  # 3/8 of it may be pinned
    assert upload(client, "a", versions[1]).json()["pinned"]
    assert upload(client, "b", versions[2]).json()["pinned"] is False
    for response in (
        client.patch("/v1/adapters/b", json={"pinned": True}),
        upload(client, "c", versions[0], pinned=True),
    ):
        assert (response.status_code, "unpin one" in response.text) == (400, True)
    assert upload(client, "twin", versions[1], pinned=True).json()["pinned"]  # it takes no more
    client.delete("/v1/adapters/twin")
    client.delete("/v1/adapters/a")
    assert client.patch("/v1/adapters/b", json={"pinned": True}).json()["pinned"]
    assert upload(client, "a", versions[0]).json()["pinned"] is False
    assert client.patch("/v1/adapters/z", json={"pinned": False}).status_code == 404


def test_an_upload_writes_only_an_adapters_files_and_only_in_the_store(
    application, model, versions, tmp_path
):
    client = application(model, state_dir=str(tmp_path / "state"))
    config, weights = (file.read_bytes() for file in adapter_files(versions[0]))

    def put(*parts, name="a", **options):
        files = [("file", part) for part in parts]
        response = client.put(f"/v1/adapters/{name}", files=files, **options)
        return response.status_code, response.json().get("error", {}).get("message", "")

    both = (f"C:\\run\\{CONFIG}", config), (f"../../{WEIGHTS}", weights)
    for (status, message), cause in [
        (put(both[0]), WEIGHTS),
        (put(*both, both[0]), "twice"),
        (put(both[0], (WEIGHTS, weights[:-9])), "cut off"),
        (put(*both, data={"pinned": "true"}), "not a file"),
        (put(*both, name="base"), "base model's name"),
        (put(*both, params={"pinned": "perhaps"}), "pinned"),
        (put(content=weights), "multipart/form-data"),
    ]:
        assert (status, cause in message) == (400, True), message
    assert not list(tmp_path.glob("state/files/*"))
    assert put(*both, (str(tmp_path / "stray"), b"x"), name="..%2F..%2Fa") == (201, "")
    assert names(client) == ["../../a"]
    assert {path.name for path in tmp_path.glob("state/files/*/*")} == {
        CONFIG, WEIGHTS, "manifest.json",
    }  # fmt: skip
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


@pytest.mark.slow
def test_serving_goes_on_while_the_bucket_does_not_answer(application, model, versions, bucket):
    client = application(model, state_dir="s3://state/outage")
    upload(client, "a", versions[0])
    expected = [served(client, "a")] * 3
    bucket.send_signal(signal.SIGSTOP)
    try:
        assert [time.sleep(0.6) or served(client, "a") for _ in expected] == expected
    finally:
        bucket.send_signal(signal.SIGCONT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("location", "cause"),
    [("s3://missing/x", "bucket does not exist"), ("nonsense://x", "not known"), (__file__, "")],
)
def test_a_state_dir_that_cannot_be_used(application, model, bucket, location, cause):
    with pytest.raises(StateError, match=f"cannot be used: .*{cause}"):
        application(model, state_dir=location)
