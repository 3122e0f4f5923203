"""A state dir that is damaged or full, and base weights that are not what they were."""

import errno
import json
import shutil
import time
from pathlib import Path

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from cluster.state.lock import lock_state_dir
from cluster.state.storage import FullError, StateError
from cluster.state.sweeper import Sweeper
from lora.checkpoint.files import checked_digest
from lora.checkpoint.folder import CONFIG, WEIGHTS
from tests.api.asking import complete, error_of, names, served, upload
from tests.api.rayless import with_ranks
from tests.e2e.live import assert_parity
from tests.tiny import byte_tokenizer, random_prompt, reference_model

PROMPT = random_prompt(20)


@pytest.fixture
def model(zoo):
    return zoo.model("llama")


@pytest.fixture
def versions(zoo):
    return [zoo.adapter("llama", "all-r3", seed) for seed in range(3)]


def double(path):
    save_file({key: 2 * tensor for key, tensor in load_file(path).items()}, path)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def change_alpha(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 1}))


@pytest.mark.parametrize(
    ("file", "damage", "mended_as"),
    [
        (WEIGHTS, double, "a"), (WEIGHTS, halve, "new"), (WEIGHTS, Path.unlink, "a"),
        (CONFIG, change_alpha, "new"), ("manifest.json", halve, "a"),
        ("chat_template.jinja", halve, "new"),
    ],
)  # fmt: skip
def test_damaged_files_are_never_served_and_an_upload_mends_them(
    application, model, versions, tmp_path, file, damage, mended_as
):
    source, state = shutil.copytree(versions[0], tmp_path / "a"), tmp_path / "state"
    (source / "chat_template.jinja").write_text("Its own template")
    upload(first := application(model, state_dir=str(state)), "a", source)
    damage(next(state.glob(f"files/*/{file}")))
    upload(first, "other", versions[1])

    with with_ranks(model, state_dir=str(state)) as client:
        with pytest.raises(openai.InternalServerError, match="damaged; load the adapter again"):
            complete(client, "a", PROMPT)
        assert_parity(complete(client, "other", PROMPT), model, versions[1], PROMPT)
        assert upload(client, mended_as, source).is_success
        for name in {"a", mended_as}:
            assert_parity(complete(client, name, PROMPT), model, source, PROMPT)


def test_a_restart_mends_a_start_up_adapters_copy(application, model, versions, tmp_path):
    settings = {"state_dir": str(tmp_path), "lora_modules": [f"a={versions[0]}"]}
    application(model, **settings)
    double(next(tmp_path.glob(f"files/*/{WEIGHTS}")))
    with with_ranks(model, **settings) as client:
        assert_parity(complete(client, "a", PROMPT), model, versions[0], PROMPT)


@pytest.mark.parametrize("damage", [halve, lambda path: path.write_bytes(bytes(100))])
def test_one_damaged_file_of_the_registry_costs_at_most_its_own_change(
    application, model, versions, tmp_path, caplog, damage
):
    first = application(model, state_dir=str(original := tmp_path / "state"))
    upload(first, "a", versions[0])
    first = application(model, state_dir=str(original))  # each start writes a snapshot
    for name, version in zip("bc", versions[1:], strict=True):
        upload(first, name, version)

    files = [*original.glob("catalogue/*"), *original.glob("polyrank*.json")]
    assert len(files) == 6
    for file in files:
        state = shutil.copytree(original, tmp_path / file.name)
        damage(state / file.relative_to(original))
        caplog.clear()
        client = application(model, state_dir=str(state))
        lost = {name for name in "bc" if "change" in file.name and f'"{name}"' in file.read_text()}
        assert set(names(client)) == {*"abc"} - lost
        assert file.name in caplog.text or "spare" in file.name
        upload(client, "d", versions[0])
        assert served(application(model, state_dir=str(state)), "d") == checked_digest(versions[0])


@pytest.mark.parametrize(
    "damage", [lambda folder: halve(max(folder.glob("*.change.json"))), shutil.rmtree]
)
def test_files_whose_name_was_lost_are_kept_for_their_owner(
    application, model, versions, tmp_path, caplog, damage
):
    upload(application(model, state_dir=str(tmp_path)), "a", versions[0])
    damage(tmp_path / "catalogue")
    sweeper = Sweeper.of(application(model, state_dir=str(tmp_path)).config)
    (folder,) = [*tmp_path.glob("files/*")]
    for days, is_kept in (0, True), (29, True), (31, False):
        sweeper.sweep(time.time() + days * 86_400, set())
        assert folder.exists() == is_kept
    assert str(folder) in caplog.text


@pytest.fixture
def fill(monkeypatch):
    """From then on, a write succeeds only into room that a deletion has freed."""

    def start(folder):
        def used():
            return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

        def write_bytes(path, data):
            if path.is_relative_to(folder) and used() + len(data) > size:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(path, data)

        size, write = used(), Path.write_bytes
        monkeypatch.setattr(Path, "write_bytes", write_bytes)
        monkeypatch.setattr(shutil, "copyfile", lambda a, b: write_bytes(b, a.read_bytes()))

    return start


def test_on_a_full_disk_an_unload_makes_room(application, model, versions, tmp_path, fill):
    client = application(model, state_dir=str(tmp_path))
    upload(client, "a", versions[0])
    upload(client, "b", versions[1])
    upload(client, "twin", versions[0])
    fill(tmp_path)
    status, message = error_of(upload(client, "c", versions[2]))
    assert (status, "no room" in message) == (503, True)
    assert client.delete("/v1/adapters/twin").is_success
    fill(tmp_path)
    assert client.delete("/v1/adapters/a").is_success
    assert (names(client), served(client, "b")) == (["b"], checked_digest(versions[1]))
    assert len(list(tmp_path.glob("files/*"))) == 1


def test_on_a_full_disk_a_server_starts_and_sweeps(application, model, versions, tmp_path, fill):
    client = application(model, state_dir=str(tmp_path), keep_versions=1)
    for version in versions[:2]:
        upload(client, "a", version)
    fill(tmp_path)
    sweeper, now = Sweeper.of(client.config), time.time()
    with pytest.raises(FullError):
        sweeper.sweep(now, set())
    assert names(application(model, state_dir=str(tmp_path))) == ["a"]
    sweeper.sweep(now + 2 * client.config.state_grace, set())
    assert [path.name[:64] for path in tmp_path.glob("files/*")] == [checked_digest(versions[1])]


def test_on_a_full_disk_start_up_adapters_that_are_stored_need_no_room(
    application, model, versions, tmp_path, fill
):
    source = shutil.copytree(versions[0], tmp_path / "a")
    settings = {"state_dir": str(state := tmp_path / "state"), "lora_modules": [f"a={source}"]}
    application(model, **settings)
    shutil.rmtree(state / "reserve")  # release 0.1 kept none
    (source / WEIGHTS).touch()
    fill(state)
    assert served(application(model, **settings), "a") == checked_digest(source)
    assert names(application(model, state_dir=str(state))) == []


def test_a_default_state_dir_is_held_by_one_ray_cluster_at_a_time(tmp_path):
    for holder in [lock_state_dir(str(tmp_path), "one") for _ in range(2)]:
        with holder, pytest.raises(StateError, match="give this one a --name or a --state-dir"):
            lock_state_dir(str(tmp_path), "two")
    lock_state_dir(str(tmp_path), "two").close()


def retrained(model, folder, seed):
    """The model with a new embedding row and first layer, neither of which is fingerprinted."""
    weights, draw = reference_model(model), torch.Generator().manual_seed(seed)
    weights.model.embed_tokens.weight.data[7].normal_(generator=draw)
    weights.model.layers[0].mlp.up_proj.weight.data.normal_(0, 0.15, generator=draw)
    weights.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("by_release_0_1", [False, True])
def test_bases_that_share_a_fingerprint_share_nothing_derived_from_their_weights(
    application, zoo, model, tmp_path, by_release_0_1
):
    adapter, state = zoo.adapter("llama", "tables"), tmp_path / "state"
    upload(application(model, state_dir=str(state)), "a", adapter)
    if by_release_0_1:
        fields = json.loads((manifest := next(state.glob("files/*/manifest.json"))).read_text())
        del fields["tables_digest"], fields["config_digest"]
        manifest.write_text(json.dumps(fields))
    other, prompt = retrained(model, tmp_path / "other", 0), [7, *PROMPT, 7]
    with with_ranks(other, state_dir=str(state)) as client:
        assert_parity(complete(client, "a", prompt), other, adapter, prompt)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_base_that_is_saved_anew_while_it_is_served(zoo, model, tmp_path, in_place):
    old, new = (retrained(model, tmp_path / str(seed), seed) for seed in range(2))
    served_from, adapter = shutil.copytree(old, tmp_path / "model"), zoo.adapter("llama", "dora")
    with with_ranks(served_from) as client:
        if not in_place:
            (served_from / "model.safetensors").unlink()
        shutil.copyfile(new / "model.safetensors", served_from / "model.safetensors")
        upload(client, "a", adapter)
        if in_place:
            with pytest.raises(openai.InternalServerError, match="overwritten; restart"):
                complete(client, "a", PROMPT)
        else:
            assert_parity(complete(client, "a", PROMPT), old, adapter, PROMPT)
        assert_parity(complete(client, "base", PROMPT), old, None, PROMPT)
