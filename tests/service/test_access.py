"""Keys, the adapter root and size limits, through the real routes."""

import shutil

import pytest

from lora.folder import WEIGHTS, adapter_files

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
        ({"api_key": "user"}, [401, 401, 200, 401], [401, 401, 404, 401]),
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

    assert statuses("GET", "/health") == [200] * 4
    assert statuses("POST", "/v1/completions", json=BODY) == asking
    for path in "/v1/models", "/v1/adapters", "/v1/cluster", "/metrics":
        assert statuses("GET", path) == asking
    for path in "/v1/unload_lora_adapter", "/v1/unload_lora_adapter%0A":
        assert statuses("POST", path, json={"lora_name": "a"}) == changing
    for name in "a", "a%0Ab", "..%2Fmodels":
        assert statuses("DELETE", f"/v1/adapters/{name}") == changing


def test_every_route_but_generation_that_is_not_a_get_needs_the_admin_key(application, model):
    client = application(model, **KEYS)
    changes = [
        (method, path.replace("{name}", "a"))
        for path, methods in client.app.openapi()["paths"].items()
        for method in methods
        if method != "get" and not path.endswith(("completions", "/generate", "tokenize"))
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
