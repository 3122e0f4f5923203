"""Keys, the adapter root and size limits, through the real routes."""

import os
import re
import shutil
import socket
import stat
import subprocess
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import polyrank
from cluster.api.generation import POOLING_ROUTES
from cluster.control.messages import ReplicaInfo, ReplicaLoad, ReplicaStatus
from cluster.transport.client import ClusterOverview
from deploy.config.settings import Settings
from lora.checkpoint.files import checked_digest
from lora.checkpoint.folder import WEIGHTS, adapter_files
from tests.api.engineless import RecordingEngines
from tests.api.rayless import with_ranks
from tests.e2e.live import COMMAND, eventually
from tests.tiny import random_prompt
from worker.messages import Capacity, SchedulerStats

BODY = {"model": "base", "prompt": "x"}
KEYS = {"api_key": "user\n", "admin_key": "admin"}  # as a secret from a file may end
ELSEWHERE = {"host": "0.0.0.0", "peer": "192.0.2.1"}  # only a label: no socket is opened


@pytest.fixture
def model(zoo):
    return zoo.model("llama")


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


@pytest.mark.parametrize(
    ("settings", "asking", "changing"),
    [  # the statuses with no key, a wrong one, the user's and the admin's
        ({}, [200] * 4, [404] * 4),
        (ELSEWHERE, [200] * 4, [403] * 4),
        ({"api_key": "user"}, [401, 401, 200, 401], [401, 401, 403, 401]),
        ({"api_key": "user", "admin_key": "user"}, [401, 401, 200, 401], [401, 401, 404, 401]),
        ({"api_key": "user"} | ELSEWHERE, [401, 401, 200, 401], [401, 401, 403, 401]),
        ({"admin_key": "admin"}, [200] * 4, [401, 401, 401, 404]),
        (KEYS | ELSEWHERE, [401, 401, 200, 200], [401, 401, 403, 404]),
    ],
)
def test_who_may_ask_and_who_may_change(application, model, settings, asking, changing):
    client = application(model, **settings)

    def statuses(method, path, **options):
        keys = None, "use", "user", "admin"
        return [
            client.request(method, path, headers=bearer(k), **options).status_code for k in keys
        ]

    assert statuses("GET", "/health") == statuses("GET", "/metrics/gateway") == [200] * 4
    assert statuses("POST", "/v1/completions", json=BODY) == asking
    for path in "/v1/models", "/v1/adapters", "/v1/cluster", "/metrics":
        assert statuses("GET", path) == asking
    for path in "/v1/unload_lora_adapter", "/v1/unload_lora_adapter%0A":
        assert statuses("POST", path, json={"lora_name": "a"}) == changing
    for name in "a", "a%0Ab", "..%2Fmodels":
        assert statuses("DELETE", f"/v1/adapters/{name}") == changing


def test_every_route_but_generation_that_is_not_a_get_needs_the_admin_key(application, model):
    client = application(model, **KEYS)
    asking = (
        "completions", "/generate", "tokenize", "/responses", "/messages", "/count_tokens",
        "/compare", *POOLING_ROUTES,
    )  # fmt: skip
    changes = [
        (method, path.replace("{name}", "a"))
        for path, methods in client.app.openapi()["paths"].items()
        for method in methods
        if method != "get" and not path.endswith(asking)
    ]
    assert len(changes) >= 5
    for change in changes:
        assert client.request(*change, headers=bearer("user")).status_code == 403, change


def test_paths_stay_inside_the_adapter_root(application, zoo, model, tmp_path):
    root, outside = tmp_path / "root", tmp_path / "root-other"
    for folder in outside, root / "team" / "good", root / "linked-file":
        shutil.copytree(zoo.adapter("llama", "o"), folder)
    (root / "linked-folder").symlink_to(outside)
    (root / "linked-file" / WEIGHTS).unlink()
    (root / "linked-file" / WEIGHTS).symlink_to(outside / WEIGHTS)
    (tmp_path / "alias").symlink_to(root)

    def status(client, source):
        body = {"lora_name": "a", "lora_path": str(source), "load_inplace": True}
        theirs = client.post("/v1/load_lora_adapter", json=body, headers=bearer("admin"))
        ours = client.put("/v1/adapters/a", json={"source": str(source)}, headers=bearer("admin"))
        assert theirs.status_code == ours.status_code
        return ours.status_code

    for where in {}, ELSEWHERE:
        client = application(model, adapter_root=tmp_path / "alias", **KEYS, **where)
        assert [status(client, s) for s in ("team/good", root / "team/good", "team/lost")] == [
            200, 200, 404,
        ]  # fmt: skip
        for source in outside, "../root-other", "linked-folder", "linked-file", tmp_path / "lost":
            assert status(client, source) == 403, source
    rootless = application(model, **KEYS, **ELSEWHERE)
    assert status(rootless, root / "team/good") == 403
    files = {file.name: file.read_bytes() for file in adapter_files(outside)}
    assert rootless.put("/v1/adapters/b", files=files, headers=bearer("admin")).status_code == 201


def test_sizes_are_limited_whether_or_not_they_are_declared(application, zoo, model):
    client = application(model, max_body_size="1KiB", max_upload_size="200KiB")

    def upload(kind):
        files = {f.name: f.read_bytes() for f in adapter_files(zoo.adapter("llama", kind))}
        return client.put("/v1/adapters/a", files=files)

    undeclared = {"content": iter([b" " * 2000]), "headers": {"Content-Type": "application/json"}}
    for response, flag in [
        (client.post("/v1/completions", json=BODY | {"user": "x" * 1024}), "--max-body-size"),
        (client.post("/v1/completions", **undeclared), "--max-body-size"),
        (client.put("/v1/adapters/a", json={"source": "x" * 1024}), "--max-body-size"),
        (upload("r512"), "--max-upload-size"),
    ]:
        assert (response.status_code, flag in response.json()["error"]["message"]) == (413, True)
    assert upload("o").status_code == 201
    assert client.post("/v1/completions", json=BODY).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "127.0.0.1:8000"}, 200), ({"Host": "[::1]:8000"}, 200),
        ({"Host": "GPU-box:8000"}, 200), ({"Origin": "http://localhost:8000"}, 200),
        ({"Host": "other.example"}, 403), ({"Host": "localhost.other.example"}, 403),
        ({"Host": "["}, 403), ({"Origin": "https://other.example"}, 403), ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": "127.0.0.1"}, 403), ({"X-Forwarded-Proto": "https"}, 403),
        ({"Forwarded": "for=192.0.2.1"}, 403), ({"X-Real-IP": "192.0.2.1"}, 403),
        ({"Via": "1.1 Caddy"}, 403),
    ],
    ids=str,
)  # fmt: skip
def test_a_proxy_or_another_sites_page_may_ask_but_is_not_local(
    application, zoo, model, headers, status
):
    client = application(model, allowed_hosts=["gpu-box"])
    body = {"lora_name": "a", "lora_path": str(zoo.adapter("llama", "o"))}
    assert client.post("/v1/completions", json=BODY, headers=headers).status_code == 200
    assert client.post("/v1/load_lora_adapter", json=body, headers=headers).status_code == status


def test_behind_a_proxy_even_the_admin_names_no_folder_of_the_server(application, zoo, model):
    client, folder = application(model, **KEYS), zoo.adapter("llama", "o")
    options = {"headers": bearer("admin") | {"X-Forwarded-For": "192.0.2.1"}}
    assert client.put("/v1/adapters/a", json={"source": str(folder)}, **options).status_code == 403
    files = {file.name: file.read_bytes() for file in adapter_files(folder)}
    assert client.put("/v1/adapters/a", files=files, **options).status_code == 201


@pytest.mark.parametrize("variable", ["POLYRANK_API_KEY", "POLYRANK_ADMIN_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_key_is_an_error(monkeypatch, capsys, variable, value):
    monkeypatch.setenv(variable, value)
    assert polyrank.main(["serve", "model"]) == 2
    assert "it is empty" in capsys.readouterr().err


def test_a_key_with_no_value_or_a_wrong_name_does_not_leave_the_server_open(monkeypatch, tmp_path):
    (file := tmp_path / "config.yaml").write_text("model: m\napi-key:")
    with pytest.raises(ValueError, match="it is empty"):
        Settings(config=file)
    with pytest.raises(ValueError, match="it is empty"):
        polyrank.build_app({"model": "m", "admin-key": None})
    monkeypatch.setenv("POLYRANK_APIKEY", "hush")
    with pytest.raises(ValueError, match="POLYRANK_APIKEY is not a setting"):
        Settings(model="m")


def test_keys_follow_a_mounted_secret_with_no_restart(application, model, tmp_path):
    def mount(version, api):
        """As the kubelet does: the files are links into a folder whose own link is swapped."""
        (folder := tmp_path / version).mkdir()
        (folder / "api").write_text(api)
        (folder / "admin").write_text(f"admin-{version}")
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").replace(tmp_path / "..data")

    def accepted():
        keys = None, "old", "new", "admin-1", "admin-2"
        return [key for key in keys if client.get("/v1/models", headers=bearer(key)).is_success]

    mount("1", "old\n")
    for name in "api", "admin":
        (tmp_path / name).symlink_to(f"..data/{name}")
    files = {"api_key_file": tmp_path / "api", "admin_key_file": tmp_path / "admin"}
    client = application(model, engines := RecordingEngines(), **files)
    assert accepted() == ["old", "admin-1"]
    mount("2", "old\r\n\nnew")
    eventually(lambda: accepted() == ["old", "new", "admin-2"])
    for key in "old", "new":
        assert client.post("/v1/completions", json=BODY, headers=bearer(key)).is_success
    assert len({request.cache_salt for request in engines.requests}) == 2
    assert client.delete("/v1/adapters/a", headers=bearer("new")).status_code == 403
    assert client.delete("/v1/adapters/a", headers=bearer("admin-2")).status_code == 404
    mount("3", "new")
    eventually(lambda: accepted() == ["new"])
    mount("4", "")
    eventually(lambda: accepted() == [])
    mount("5", "old")
    eventually(lambda: accepted() == ["old"])
    (tmp_path / "api").unlink()
    eventually(lambda: accepted() == [])


def test_a_key_file_that_would_protect_nothing_stops_the_start(
    application, model, tmp_path, monkeypatch
):
    with pytest.raises(FileNotFoundError):
        application(model, api_key_file=(file := tmp_path / "keys"))
    for text in "\n", "hush hush":
        file.write_text(text)
        with pytest.raises(ValueError, match="one on each line") as refusal:
            application(model, api_key_file=file)
        assert "hush" not in str(refusal.value)
    with pytest.raises(ValueError, match="not both"):
        Settings(model="m", api_key="user", api_key_file=file)
    with pytest.raises(ValueError, match="it is empty"):
        polyrank.build_app({"model": "m", "api-key-file": None})
    monkeypatch.setenv("POLYRANK_API_KEY_FILE", "")
    with pytest.raises(ValueError, match="it is empty"):
        Settings(model="m")
    monkeypatch.setenv("POLYRANK_API_KEYS_FILE", str(file))
    with pytest.raises(ValueError, match="is not a setting"):
        Settings(model="m")


def test_a_gateway_gets_one_series_for_the_cluster_and_no_name(application, zoo, model):
    client = application(
        model,
        engines := RecordingEngines(),
        **KEYS,
        lora_modules=[f"hush={zoo.adapter('llama', 'o')}"],
    )
    held = frozenset([checked_digest(zoo.adapter("llama", "o"))])
    replicas = {
        ReplicaInfo(f"hush{n}", "", None, 0, (), Capacity(100 * n, 1, 9)): ReplicaStatus(
            "ready", SchedulerStats(n, 10 * n, 100 * n, 50, 0, 0, 0, 0, held), ReplicaLoad()
        )
        for n in (1, 3)
    }
    engines.overview = lambda: ClusterOverview(replicas, {}, None, 0, 0)
    assert 'running_lora_adapters="hush"' in client.get("/metrics", headers=bearer("user")).text
    text = client.get("/metrics/gateway").text
    families = text_string_to_metric_families(text)
    sizes = {"block_size": "16", "num_gpu_blocks": "400", "kv_cache_size_tokens": "6400"}
    assert [(s.name, s.labels, s.value) for family in families for s in family.samples] == [
        ("vllm:num_requests_running", {}, 4),
        ("vllm:num_requests_waiting", {}, 40),
        ("vllm:kv_cache_usage_perc", {}, 0.25),
        ("vllm:cache_config_info", sizes, 1),
    ]
    assert "hush" not in text


def test_vllms_security_variables_are_obeyed(application, model, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "0")
    assert application(model).delete("/v1/adapters/a").status_code == 403
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    for settings, key in ({}, "theirs"), ({"api_key": "ours"}, "ours"):
        client = application(model, **settings)
        keys = None, "theirs", "ours"
        assert [k for k in keys if client.get("/v1/models", headers=bearer(k)).is_success] == [key]


@pytest.mark.parametrize("flags", [["--api-key", "hush"], ["--admin_key=hush"]], ids=str)
def test_a_key_leaves_the_command_line(flags):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        url = f"127.0.0.1:{server.getsockname()[1]}"
        with subprocess.Popen([*COMMAND, "status", *flags, "--url", url]) as process:
            with server.accept()[0] as peer:
                assert b"Bearer hush" in peer.recv(4096)
                shown = " ".join(psutil.Process(process.pid).cmdline())
            process.kill()
    assert (url in shown, "hush" in shown) == (True, False)


def test_the_default_state_dir_is_private(application, model):
    folder = Path(application(model).config.state_dir)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    os.chmod(folder, 0o755)  # as release 0.1 made it
    application(model)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_the_pages_pin_each_outside_file_by_its_hash(application, model):
    client = application(model)
    tags = re.findall(r"<[^>]*//[^>]*>", client.get("/docs").text + client.get("/").text)
    assert [bool(re.search(r'integrity="sha384-[\w+/]{64}"', tag)) for tag in tags] == [True] * 2


@pytest.mark.parametrize(
    ("settings", "key", "status"),
    [
        ({}, None, 403), (KEYS, "user", 403), (KEYS, "admin", 200),
        ({"allow_priority": True}, None, 200),
    ],
)  # fmt: skip
def test_going_ahead_of_others_needs_the_admin_key_or_the_flag(
    application, model, settings, key, status
):
    client = application(model, engines := RecordingEngines(), **settings)

    def statuses(ahead):
        bodies = {
            "/v1/completions": BODY | {"priority": -ahead},
            "/generate": {"text": "x", "priority": ahead},
        }
        return [client.post(p, json=b, headers=bearer(key)).status_code for p, b in bodies.items()]

    assert statuses(ahead=-3) == [200] * 2
    assert statuses(ahead=1_000_000) == [status] * 2
    expected = [3] * 2 + [-1_000_000] * 2 * (status == 200)
    assert [request.priority for request in engines.requests] == expected


def test_the_prefix_cache_does_not_show_one_key_what_another_asked(model):
    def cached(key, **fields):
        body = BODY | {"prompt": random_prompt(40), "max_tokens": 1} | fields
        usage = client.post("/v1/completions", json=body, headers=bearer(key)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with with_ranks(model, admin_key="admin") as client:
        assert [cached("admin"), cached("admin"), cached(None), cached(None)] == [0, 32, 0, 32]
        assert [cached(None, cache_salt=salt) for salt in ("admin", "admin:")] == [0, 0]
