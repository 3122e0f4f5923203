"""What each kind of key can see and do on a server with `--tenants`."""

import hashlib
import json
import re
import time

import pytest

import polyrank
from cluster.api import keys
from cluster.control.messages import ReplicaInfo, ReplicaLoad, ReplicaStatus
from cluster.tenants import Tenant, read_tenants
from cluster.transport.client import ClusterOverview
from deploy.config.settings import Settings
from lora.checkpoint.files import checked_digest
from lora.checkpoint.folder import adapter_files
from tests.api.asking import complete, error_of, names, served, upload
from tests.api.engineless import RecordingEngines
from tests.api.rayless import with_ranks
from tests.e2e.live import assert_parity
from tests.tiny import random_prompt
from worker.messages import Capacity, SchedulerStats

TENANTS = f"""
north:
  api_keys: [n-ask, "sha256:{hashlib.sha256(b"n-hashed").hexdigest()}"]
  admin_keys: [n-change]
  weight: 2
zanzibar:
  api_keys: [z-ask]
  admin_keys: [z-change]
"""
SECRET = "merger-plans"


class BusyEngines(RecordingEngines):
    """Every adapter that was asked for is resident, queued, routed and busy."""

    async def broadcast(self, message): ...

    def overview(self):
        digests = frozenset(request.digest for request in self.requests if request.digest)
        count = len(digests)
        stats = SchedulerStats(1, 1, 100, count, count, 1, 0, count, digests, 0, digests)
        info = ReplicaInfo("replica", "node", None, 1, (2,), Capacity(100, 4096, 512))
        replicas = {info: ReplicaStatus("ready", stats, ReplicaLoad())}
        traffic = {(request.tenant, request.name): 1.0 for request in self.requests}
        return ClusterOverview(replicas, dict.fromkeys(digests, ("replica",)), 1, count, 0, traffic)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "REREAD_S", 0)
    (path := tmp_path / "tenants.yaml").write_text(TENANTS)
    return path


@pytest.fixture
def adapters(zoo):
    return [zoo.adapter("llama", "all-r3", seed) for seed in range(4)]


@pytest.fixture
def client(application, zoo, file, adapters):
    return application(
        zoo.model("llama"), BusyEngines(), tenants=file, admin_key="root", api_key="guest",
        lora_modules=[f"shared={adapters[0]}"],
    )  # fmt: skip


def using(client, key, tenant=None):
    for name in "Authorization", "x-polyrank-tenant":
        client.headers.pop(name, None)
    client.headers.update({"Authorization": f"Bearer {key}"} if key else {})
    client.headers.update({"x-polyrank-tenant": tenant} if tenant else {})
    client.openai.api_key = key
    return client


def bodies(path, name):
    """Bodies for a route, with `name` in each place that takes an adapter's name."""
    chat = {"messages": [{"role": "user", "content": "x"}]}
    text = {"model": name, "prompt": "x"}
    by_route = {
        "/v1/completions": [
            text, text | {"model": "base", "lora_path": name},
            text | {"model": "base", "lora": [{"name": name, "scale": 0.5}]},
        ],
        "/v1/chat/completions": [chat | {"model": name}],
        "/v1/compare": [chat | {"models": [name]}],
        "/v1/messages": [chat | {"model": name, "max_tokens": 1}],
        "/v1/messages/count_tokens": [chat | {"model": name}],
        "/v1/responses": [{"model": name, "input": "x"}],
        "/generate": [{"text": "x", "lora_path": name}],
        "/inference/v1/generate": [{"model": name, "token_ids": [5], "sampling_params": {}}],
        "/tokenize": [text],
        "/detokenize": [{"model": name, "tokens": [5]}],
        "/encode": [{"text": "x", "lora_path": name}],
        "/v1/adapters/{name}": [{"pinned": True}, {"digest": "0" * 12}, {"source": "a/b"}],
        "/v1/load_lora_adapter": [{"lora_name": name, "lora_path": "/nowhere"}],
        "/load_lora_adapter": [{"lora_name": name, "lora_path": "/nowhere"}],
        "/v1/unload_lora_adapter": [{"lora_name": name}],
        "/unload_lora_adapter": [{"lora_name": name}],
    }  # fmt: skip
    for pooling in "/v1/embeddings", "/classify", "/v1/classify", "/pooling":
        by_route[pooling] = [{"model": name, "input": "x"}]
    return by_route[path]  # a new route with a body must be added here


def walk(client, name):
    """Every route's answer about `name`, with what differs from call to call left out."""
    answers = {}
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            url = path.replace("{name}", name.replace("\t", "%09"))
            for index, body in enumerate(
                bodies(path, name) if "requestBody" in operation else [None]
            ):
                response = client.request(method, url, json=body)
                text = re.sub(r"(?m)^vllm:lora_requests_info(.*) \S+$", r"\1", response.text)
                headers = {k: v for k, v in response.headers.items() if k != "content-length"}
                answers[method, path, index] = response.status_code, headers, text
    return answers


def test_no_route_answers_any_other_key_differently_once_a_tenant_has_an_adapter(client, adapters):
    digest = checked_digest(adapters[1])
    guesses = SECRET, f"zanzibar\t{SECRET}", f"{SECRET}@{digest}"
    callers = [
        ("n-ask", None),
        ("n-change", None),
        (None, None),
        ("root", "north"),
    ]
    callers.append(("n-change", "zanzibar"))

    def everything():
        return {
            (caller, name): walk(using(client, *caller), name)
            for caller in callers
            for name in guesses[: 3 if caller == ("n-change", None) else 1]
        }

    upload(using(client, "n-change"), "equal-files", adapters[1])
    before = everything()
    assert upload(using(client, "z-change"), SECRET, adapters[1]).status_code == 201
    assert served(client, SECRET) == digest
    assert served(client, "shared") == checked_digest(adapters[0])
    client.engines.requests.pop()  # that a shared adapter is resident is no secret
    after = everything()
    for key, answers in after.items():
        assert answers == before[key], key
    assert len(after[callers[0], SECRET]) > 45
    # The same walk with the owner's key does find it, so the bodies above are sound.
    own = walk(using(client, "z-ask"), SECRET)
    unknown = [k for k, v in after[callers[0], SECRET].items() if "no model or adapter" in v[2]]
    assert len(unknown) >= 18
    assert [key for key in unknown if "no model or adapter" in own[key][2]] == []
    assert all(
        SECRET in own["get", path, 0][2] for path in ("/metrics", "/v1/cluster", "/v1/usage")
    )


def test_which_routes_a_key_may_not_call(client):
    def refused(key, status):
        answers = walk(using(client, key), "x").items()
        return {f"{method} {path}" for (method, path, _), own in answers if own[0] == status}

    control = {
        "post /pause", "post /resume", "post /reset_prefix_cache", "get /flush_cache",
        "post /flush_cache",
    }  # fmt: skip
    by_source = {"post /v1/load_lora_adapter", "post /load_lora_adapter", "put /v1/adapters/{name}"}
    edits = {
        "post /v1/unload_lora_adapter", "post /unload_lora_adapter", "patch /v1/adapters/{name}",
        "delete /v1/adapters/{name}", "get /v1/adapter_files/{name}",
    }  # fmt: skip
    assert refused("n-change", 403) == control | by_source
    assert refused("n-hashed", 403) == refused("guest", 403) == control | by_source | edits
    public = {"get /health", "get /ping", "get /health_generate", "get /metrics/gateway"}
    assert refused(None, 200) == refused("n-as", 200) == public


def test_an_own_name_hides_a_shared_one_and_two_tenants_use_one_name(client, adapters):
    digests = list(map(checked_digest, adapters))
    for key, adapter in ("n-change", adapters[1]), ("z-change", adapters[2]):
        assert using(client, key).delete("/v1/adapters/shared").status_code == 403
        assert client.patch("/v1/adapters/shared", json={"pinned": True}).status_code == 403
        assert upload(client, "shared", adapter, replace=False).status_code == 201
        assert names(client) == ["shared"]
    callers = ("guest",), ("n-ask",), ("z-ask",), ("root",), ("root", "zanzibar")
    assert [served(using(client, *c), "shared") for c in callers] == [
        digests[i] for i in (0, 1, 2, 0, 2)
    ]
    cards = using(client, "root").get("/v1/adapters").json()["data"]
    assert [card["tenant"] for card in cards] == [None, "north", "zanzibar"]
    traffic = client.get("/v1/cluster").json()["traffic"]
    assert traffic.keys() == {"shared", "north/shared", "zanzibar/shared"}
    assert using(client, "root", "west").get("/v1/adapters").status_code == 404
    assert using(client, "n-change").delete("/v1/adapters/shared").status_code == 200
    assert [served(using(client, key), "shared") for key in ("n-ask", "z-ask")] == digests[0:3:2]
    assert [(r.tenant, r.weight) for r in client.engines.requests[-2:]] == [
        ("north", 2),
        ("zanzibar", 1),
    ]


def test_a_former_tenants_adapters_can_be_removed(client, file, adapters):
    upload(using(client, "z-change"), SECRET, adapters[1])
    file.write_text("north: {}")
    assert names(using(client, "root")) == ["shared", SECRET]
    assert using(client, "root", "zanzibar").delete(f"/v1/adapters/{SECRET}").status_code == 200
    assert names(using(client, "root")) == ["shared"]


def test_a_server_without_the_file_serves_no_tenants_adapter(application, zoo, client, adapters):
    upload(using(client, "n-change"), SECRET, adapters[1])
    plain = application(zoo.model("llama"), state_dir=client.config.state_dir)
    assert (names(plain), served(plain, SECRET), served(plain, f"north\t{SECRET}")) == (
        [],
        404,
        404,
    )


def test_prefixes_are_shared_by_a_tenants_keys_and_with_no_other(zoo, file, adapters):
    model, prompt = zoo.model("llama"), random_prompt(40)
    with with_ranks(model, tenants=file) as client:
        for key in "n-change", "z-change":
            upload(using(client, key), "same", adapters[1])
        for name in "base", "same":
            answers = [
                complete(using(client, k), name, prompt) for k in ("n-ask", "z-ask", "n-change")
            ]
            assert [own.usage.prompt_tokens_details.cached_tokens for own in answers] == [0, 0, 32]
        assert_parity(answers[1], model, adapters[1], prompt)
        assert "prompt_tokens" not in client.get("/metrics").text


def test_edits_hold_at_once_and_a_broken_one_changes_nothing(client, file, caplog):
    def statuses():
        return [using(client, key).get("/v1/models").status_code for key in ("n-ask", "new-key")]

    assert statuses() == [200, 401]
    file.write_text(TENANTS.replace("n-ask", "new-key"))
    assert statuses() == [401, 200]
    for broken in "north: [", "", TENANTS.replace("weight", "wieght"):
        file.write_text(broken)
        assert statuses() == [401, 200]
    file.unlink()
    assert statuses() == [401, 200]
    assert caplog.text.count("The tenants stay as they were") == 4
    assert "north.wieght" in caplog.text
    file.write_text(TENANTS)
    assert statuses() == [200, 401]


@pytest.mark.parametrize(
    "data",
    [
        b"no:\n  api_keys: k\n  max_adapter_bytes: 1KiB\n",
        b"\xef\xbb\xbf---\r\nno:  # Norway\r\n  api_keys:\r\n    - 'k '\r\n"
        b"  admin_keys:\r\n  max_adapter_bytes: 1024\r\n",
        '{"no": {"api_keys": ["k"], "max_adapter_bytes": "1 KiB", "weight": 1.0}}'.encode("utf-16"),
        b"a: &plan {max_adapter_bytes: 1KiB}\nno: {<<: *plan, api_keys: [k]}",
    ],
)  # fmt: skip
def test_the_file_as_people_save_it(file, data):
    file.write_bytes(data)
    (key,) = read_tenants(file).by_key.items()
    assert key == (hashlib.sha256(b"k").digest(), (Tenant("no", max_adapter_bytes=1024), False))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: {api_keys: [hush-hush]}\nb: {admin_keys: [hush-hush]}", "a and b have the same key"),
        ("a: {api_keys: [hush-hush]}\na: {}", "line 2: a name is repeated"),
        ("a:\n\tapi_keys: [hush-hush]", "line 2"),
        ("a: {api_keys: [hush-hush", "line 1"),
        ("a: {api_keys: [*hush-hush]}", "line 1"),
        ("a: {api_keys: [007]}", "put it in quotes"),
        ("a: {api_keys: ['']}", "it is empty"),
        ("a: {api_keys: ['sha256:hush-hush']}", "64 hexadecimal"),
        ("a: {api_keys: [hush-hush], weight: 0}", "a.weight"),
        ("a: {api_key: hush-hush}", "a.api_key"),
        ("a: hush-hush", "a: Input should be"),
        ("- a", "must map each tenant"),
        ("a b: {}", "letters, digits"),
    ],
)
def test_a_bad_file_stops_the_start_and_shows_no_key(zoo, file, capsys, text, cause):
    file.write_text(text)
    assert polyrank.main(["serve", str(zoo.model("llama")), "--tenants", str(file)]) == 1
    assert cause in (error := capsys.readouterr().err)
    assert "hush" not in error


def test_an_empty_setting_does_not_leave_the_server_open(monkeypatch, tmp_path):
    (config := tmp_path / "config.yaml").write_text("model: m\ntenants:")
    with pytest.raises(ValueError, match="it is empty"):
        Settings(config=config)
    monkeypatch.setenv("POLYRANK_TENANTS", "")
    with pytest.raises(ValueError, match="it is empty"):
        Settings(model="m")


def test_a_rate_limit_is_a_429_that_says_when_to_retry(client, file):
    file.write_text(TENANTS + "  tokens_per_minute: 60\n")
    body, start = {"model": "base", "prompt": [5] * 39}, time.monotonic()
    assert using(client, "z-ask").post("/v1/completions", json=body).status_code == 200
    response = using(client, "z-change").post("/v1/completions", json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    # It has used 40 tokens, so it lacks 19, and gets one a second.
    assert 19 - (time.monotonic() - start) <= int(response.headers["retry-after"]) <= 19
    assert (
        client.post("/v1/completions", json=body | {"prompt": [5] * 61}).headers["x-should-retry"]
        == "false"
    )
    assert using(client, "n-ask").post("/v1/completions", json=body).status_code == 200


def test_old_versions_make_way_for_the_limit_of_bytes_and_other_names_do_not(
    client, file, adapters
):
    size = sum(path.stat().st_size for path in adapter_files(adapters[0]))
    file.write_text(TENANTS + f"  max_adapter_bytes: {2 * size}\n")
    for adapter in adapters[:3]:
        assert upload(using(client, "z-change"), "a", adapter).json()["bytes"] == size
    assert len(client.get("/v1/adapters/a").json()["versions"]) == 2
    status, message = error_of(upload(client, "b", adapters[3]))
    assert (status, "max_adapter_bytes" in message) == (400, True)
    assert upload(client, "b", adapters[2]).status_code == 201  # equal files count once
    assert upload(using(client, "n-change"), "b", adapters[3]).status_code == 201


def test_compare_streams_each_answer_or_error_on_one_connection(client):
    body = {"models": ["shared", "nobody", "base"], "messages": [{"role": "user", "content": "x"}]}
    lines = (
        using(client, "n-ask").post("/v1/compare", json=body | {"max_tokens": 7}).text.split("\n\n")
    )
    assert lines[-2:] == ["data: [DONE]", ""]
    events = {event["model"]: event for event in (json.loads(line[6:]) for line in lines[:-2])}
    assert events.pop("nobody")["error"]["code"] == "model_not_found"
    assert [own["chunk"]["choices"][0]["finish_reason"] for own in events.values()] == ["stop"] * 2
    assert {(r.tenant, r.sampling.max_tokens) for r in client.engines.requests} == {("north", 7)}
