"""Getting stored adapters back: their cards, exports, and backups of a whole state dir."""

import json
import shutil
import threading
from itertools import count
from pathlib import Path

import pytest

import polyrank
from cluster.api import export
from cluster.state import backup
from cluster.state.sweeper import Sweeper
from lora.checkpoint.files import checked_digest
from lora.checkpoint.folder import WEIGHTS, adapter_files
from tests.api.asking import complete, error_of, names, served, upload
from tests.api.rayless import serving_without_ray, with_ranks
from tests.api.test_registry import bucket, state_dir  # noqa: F401
from tests.e2e.live import KEY, assert_parity
from tests.tiny import byte_tokenizer, random_prompt


@pytest.fixture
def model(zoo):
    return zoo.model("llama")


def contents(folder):
    return {path.name: path.read_bytes() for path in adapter_files(folder)}


@pytest.mark.parametrize(
    ("kind", "ranks", "modules", "terms"),
    [
        ("k-up", [9], ["k_proj", "up_proj"], []),
        (
            "tables-dora",
            [8],
            ["embed_tokens", "lm_head"],
            ["dora", "saved_tables"],
        ),  # PEFT saves them
        ("saved-head", [8], ["lm_head", "o_proj"], ["saved_tables"]),
        ("token-rows", [8], ["embed_tokens", "o_proj"], ["trainable_tokens"]),
    ],
)
def test_a_card_says_what_an_adapter_holds(application, zoo, model, kind, ranks, modules, terms):
    client, folder = application(model), zoo.adapter("llama", kind)
    size = sum(map(len, contents(folder).values()))
    expected = {"ranks": ranks, "modules": modules, "terms": terms, "bytes": size}
    uploaded, card = upload(client, "a", folder).json(), client.get("/v1/adapters/a").json()
    (listed,) = client.get("/v1/adapters?contents=true").json()["data"]
    for found in uploaded, card, listed:
        assert {field: found[field] for field in expected} == expected


def test_the_commands_list_an_adapter_and_export_its_very_files(
    zoo,
    model,
    tmp_path,
    monkeypatch,
    capsys,
    state_dir,  # noqa: F811
):
    def adapters(*words, key=KEY):
        return polyrank.main(["adapters", *map(str, words), "--url", live.url, "--admin-key", key])

    monkeypatch.setattr(export, "PART_BYTES", 9999)
    folder = shutil.copytree(zoo.adapter("llama", "patterns"), tmp_path / "source")
    byte_tokenizer().save_pretrained(folder)
    with serving_without_ray(model, admin_key=KEY, api_key="user", state_dir=state_dir) as live:
        assert adapters("add", "team/a b", folder) == adapters("list") == 0
        assert "  2,7,17  " in capsys.readouterr().out
        assert adapters("add", "team/a b", zoo.adapter("llama", "o"), "--replace") == 0
        assert adapters("export", f"team/a b@{checked_digest(folder)}", tmp_path / "old") == 0
        assert adapters("export", "team/a b", tmp_path / "new" / "a") == 0
        assert adapters("export", "team/a b", tmp_path / "old") == 1  # it is not empty
        assert adapters("export", "team/a b", tmp_path / "no", key="user") == 1
        assert adapters("export", "lost", tmp_path / "no") == 1
    assert {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()} == contents(
        folder
    )
    assert contents(tmp_path / "new" / "a") == contents(zoo.adapter("llama", "o"))
    assert not (tmp_path / "no").exists()


def test_files_go_only_to_whoever_may_change_the_adapter(application, zoo, model, tmp_path):
    def status(key, name, **query):
        headers = {"Authorization": f"Bearer {key}"}
        return client.get(f"/v1/adapter_files/{name}", headers=headers, params=query).status_code

    tenants = {name: {"api_keys": [f"{name}-ask"], "admin_keys": [name]} for name in "ab"}
    (file := tmp_path / "tenants.yaml").write_text(json.dumps(tenants))
    shared = [f"shared={zoo.adapter('llama', 'o')}"]
    client = application(model, tenants=file, admin_key="root", lora_modules=shared)
    client.headers["Authorization"] = "Bearer a"
    upload(client, "own", zoo.adapter("llama", "q"))
    keys = "a", "a-ask", "b", "wrong"
    assert [status(key, "own", file=WEIGHTS) for key in keys] == [200, 403, 404, 401]
    assert [status(key, "shared") for key in ("a", "root")] == [403, 200]
    for path in "manifest.json", "../../polyrank.json", "/etc/passwd":
        assert status("a", "own", file=path) == 404
    remote = application(model, peer="192.0.2.1", lora_modules=shared)
    assert error_of(remote.get("/v1/adapter_files/shared"))[0] == 403


def test_a_backup_taken_during_changes_restores_and_serves_every_adapter(
    application,
    zoo,
    model,
    tmp_path,
    monkeypatch,
    state_dir,  # noqa: F811
):
    folders = [zoo.adapter("llama", "all-r3", seed) for seed in range(7)]
    client = application(model, state_dir=state_dir, keep_versions=1)
    for name, folder in zip("abcd", folders, strict=False):
        upload(client, name, folder)
    copy_folder, hours, lock = backup._copy_folder, count(step=2), threading.Lock()

    def copy_beside_changes(*arguments):
        """Before the first copy, every folder but one is replaced or removed, and then swept."""
        if lock.acquire(blocking=False):
            for name, folder in zip("abe", folders[4:], strict=True):
                upload(client, name, folder)
            client.delete("/v1/adapters/c")
            sweeper = Sweeper.of(client.config)
            for _ in range(3):
                sweeper.sweep(2e9 + 3600 * next(hours), set())
        return copy_folder(*arguments)

    monkeypatch.setattr(backup, "_copy_folder", copy_beside_changes)
    copy = tmp_path / "copy"
    assert polyrank.main(["backup", state_dir, str(copy)]) == 0
    assert polyrank.main(["backup", state_dir, str(copy)]) == 1  # it is not empty
    restored = f"{state_dir.rstrip('/')}-2"
    assert polyrank.main(["backup", str(copy), restored]) == 0
    expected = dict(zip("abde", [folders[4], folders[5], folders[3], folders[6]], strict=True))
    prompt = random_prompt(9)
    with with_ranks(model, state_dir=restored) as server:
        assert names(server) == [*expected]
        for name, folder in expected.items():
            assert_parity(complete(server, name, prompt), model, folder, prompt)
        assert upload(server, "f", folders[0]).status_code == 201


def test_a_backup_keeps_versions_and_pins_and_names_what_is_damaged(
    application, zoo, model, tmp_path, capsys
):
    folders = [zoo.adapter("llama", "o", seed) for seed in range(3)]
    digests, client = list(map(checked_digest, folders)), application(model)
    for name, folder in zip("aab", folders, strict=True):
        upload(client, name, folder, pinned=name == "a")
    (damaged,) = Path(client.config.state_dir).glob(f"files/{digests[2]}*/{WEIGHTS}")
    damaged.chmod(0o600)
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    assert polyrank.main(["backup", client.config.state_dir, str(tmp_path / "copy")]) == 1
    assert digests[2] in capsys.readouterr().err
    restored = application(model, state_dir=str(tmp_path / "copy"))
    assert served(restored, f"a@{digests[0]}") == digests[0]
    card = restored.get("/v1/adapters/a").json()
    assert (card["digest"], card["pinned"]) == (digests[1], True)
    assert served(restored, "b") >= 400
    assert polyrank.main(["backup", str(tmp_path), str(tmp_path / "other")]) == 1
    assert "not a state dir" in capsys.readouterr().err
