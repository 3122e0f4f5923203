"""Kept versions and rollback, also on a state dir that the released code shares."""

import subprocess
import sys
import tarfile
import time
from io import BytesIO
from pathlib import Path

import pytest

import polyrank
from cluster.state.journal import Journal
from cluster.state.storage import open_storage
from cluster.state.sweeper import Sweeper
from lora.checkpoint.files import checked_digest
from lora.checkpoint.folder import WEIGHTS, adapter_files
from tests.api.asking import names, served, upload
from tests.api.rayless import serving_without_ray
from tests.e2e.live import ROOT, assert_parity
from tests.tiny import random_prompt

RELEASE = "f5c8730"


@pytest.fixture
def model(zoo):
    return zoo.model("llama")


@pytest.fixture
def folders(zoo):
    return [zoo.adapter("llama", "all-r3", seed) for seed in range(5)]


@pytest.fixture
def digests(folders):
    return list(map(checked_digest, folders))


def versions(client, name):
    return [own["digest"] for own in client.get(f"/v1/adapters/{name}").json()["versions"]]


def roll_back(client, name, digest):
    return client.patch(f"/v1/adapters/{name}", json={"digest": digest})


def stored(client):
    """The digests whose files outlast sweeps past the grace period."""
    sweeper = Sweeper.of(client.config)
    for hours in 0, 2, 4:
        sweeper.sweep(time.time() + hours * 3600, set())
    return {path.name[:64] for path in Path(client.config.state_dir, "files").iterdir()}


def test_a_name_keeps_its_last_versions_and_a_request_can_name_one(
    application, model, folders, digests
):
    client = application(model)
    for folder in folders[:4]:
        upload(client, "a", folder)
    assert versions(client, "a") == digests[3:0:-1]
    assert stored(client) == set(digests[1:4])
    asked = [f"a@{digests[1][:12]}", f"base:a@{digests[2].upper()}", "a"]
    assert [served(client, name) for name in asked] == digests[1:4]
    unknown = f"a@{digests[0]}", f"a@{digests[1][:11]}", "a@", f"base@{digests[1]}"
    assert {served(client, name) for name in unknown} == {404}
    upload(client, asked[0], folders[4])
    assert served(client, asked[0]) == digests[4]  # an adapter of this very name wins
    client.delete("/v1/adapters/a")
    assert (served(client, f"a@{digests[2]}"), stored(client)) == (404, {digests[4]})


def test_a_rollback_holds_in_every_ingress_and_its_version_outlasts_the_next_load(
    application, model, folders, digests
):
    client, other = application(model), application(model)
    for folder in folders[:3]:
        upload(client, "a", folder, pinned=True)
    card = roll_back(client, "a", digests[0][:12]).json()
    assert (card["digest"], card["pinned"]) == (digests[0], True)
    assert served(other, "a") == served(application(model), "a") == digests[0]
    assert versions(other, "a") == digests[2::-1]
    assert roll_back(client, "a", digests[4]).status_code == 404
    assert client.patch("/v1/adapters/a", json={}).status_code == 400
    upload(client, "a", folders[3])
    assert versions(client, "a") == [digests[3], digests[2], digests[0]]
    upload(client, "a", folders[0])
    assert versions(client, "a") == [digests[0], digests[3], digests[2]]


def test_a_version_whose_files_are_lost_does_not_become_current(
    application, model, folders, digests
):
    client = application(model)
    for folder in folders[:2]:
        upload(client, "a", folder)
    next(Path(client.config.state_dir).glob(f"files/{digests[0]}*/manifest.json")).unlink()
    assert "damaged" in roll_back(client, "a", digests[0]).text
    assert served(client, "a") == digests[1]


def test_a_replaced_start_up_adapter_is_a_version_too(application, model, folders, digests):
    flags = {"lora_modules": [f"a={folders[0]}"], "keep_versions": 2}
    upload(client := application(model, **flags), "a", folders[1])
    assert roll_back(client, "a", digests[0]).status_code == 200
    restarted = application(model, **flags)
    assert (served(restarted, "a"), versions(restarted, "a")) == (digests[0], digests[1::-1])


def test_the_commands_and_an_old_versions_answer(model, folders, digests, capsys):
    def run(*arguments, status=0):
        assert polyrank.main(["adapters", *map(str, arguments), "--url", live.url]) == status
        return "".join(capsys.readouterr())

    with serving_without_ray(model) as live:
        for folder in folders[:3]:
            run("add", "a", folder, "--replace")
        answer = live.complete(f"a@{digests[0][:12]}", prompt := random_prompt(9))
        assert_parity(answer, model, folders[0], prompt)
        assert digests[1] in run("rollback", "a")
        assert f"{digests[1][:12]}  yes" in run("versions", "a")
        assert_parity(live.complete("a", prompt), model, folders[1], prompt)
        assert digests[0] in run("rollback", "a")
        assert "no kept version before" in run("rollback", "a", status=1)
        assert digests[2] in run("rollback", "a", digests[2])


# What a cluster of release 0.1 does to a state dir: a start, a replacement, an unload, snapshots
# after every change, and sweeps for hours.
AS_RELEASED = """
import sys, time
from cluster.state.journal import Journal
from cluster.state.listing import Change, Launch, Listing
from cluster.state.storage import open_storage
from cluster.state.store import Store
from cluster.state.sweeper import Sweeper
storage = open_storage(sys.argv[1])
journal = Journal(storage, changes_per_snapshot=1)
names = journal.read().visible("old")
print(*sorted(names))
for change in [
    Change(launches={"old": Launch({"started": names["replaced"]}, time.time() + 600)}),
    Change(names={"replaced": names["gone"]}, ousted={"replaced": names["replaced"].digest}),
    Change(names={"gone": None}, ousted={"gone": names["gone"].digest}),
]:
    journal.commit(Listing(), lambda _: change)
for hours in range(4):
    Sweeper(journal, Store(storage), "old", 3600).sweep(time.time() + hours * 3600, set())
"""


def test_the_released_code_on_the_same_state_dir_loses_nothing_and_serves_no_tenants_adapter(
    application, model, folders, digests, tmp_path
):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "old", filter="data")
    (file := tmp_path / "tenants.yaml").write_text("north: {}")
    client = application(model, tenants=file, admin_key="root")
    client.headers["Authorization"] = "Bearer root"
    for name, index in ("replaced", 0), ("replaced", 1), ("gone", 2), ("started", 2):
        upload(client, name, folders[index])
    client.headers["x-polyrank-tenant"] = "north"
    for index in 3, 4:
        upload(client, "own", folders[index], pinned=True)
    roll_back(client, "own", digests[3])

    command = [sys.executable, "-c", AS_RELEASED, client.config.state_dir]
    assert subprocess.check_output(command, cwd=tmp_path / "old") == b"gone replaced started\n"

    time.sleep(0.1)  # the lease of the registry's cache
    assert sorted(names(client)) == ["own", "replaced", "started"]
    assert versions(client, "replaced") == digests[2::-1]
    card = client.get("/v1/adapters/own").json()
    assert (card["digest"], card["pinned"]) == (digests[3], True)
    assert versions(client, "own") == [digests[4], digests[3]]
    assert card["bytes"] == sum(path.stat().st_size for path in adapter_files(folders[3]))
    assert stored(client) == set(digests)
    assert len(list(Path(client.config.state_dir).glob(f"files/*/{WEIGHTS}"))) == 5
    assert "gone" not in Journal(open_storage(client.config.state_dir)).read().versions
