"""The lines that say where a request's time went, and who changed an adapter."""

import json
import logging
import time

import pytest

from cluster.api.request_log import ABANDONED
from lora.checkpoint.files import checked_digest
from tests.api.asking import upload
from tests.api.engineless import RecordingEngines
from tests.api.rayless import serving_without_ray
from tests.e2e.live import HEADERS, eventually
from worker.messages import EngineCoreOutput, Progress

PHASES = "queue_ms", "load_ms", "prefill_ms", "decode_ms"


@pytest.fixture
def lines(caplog):
    """The JSON lines that have these values."""

    def matching(**values):
        found = [json.loads(text) for text in caplog.messages if text.startswith("{")]
        return [line for line in found if values.items() <= line.items()]

    caplog.set_level(logging.INFO, "polyrank")
    return matching


@pytest.fixture(scope="module")
def live(zoo):
    modules = [f"a={zoo.adapter('llama', 'r512')}"]
    with serving_without_ray(zoo.model("llama"), lora_modules=modules, log_requests=True) as live:
        yield live


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_a_requests_counts_and_times_and_none_of_its_text(live, zoo, lines, stream):
    fields = {"n": 2, "stream": stream, "extra_headers": {"X-Request-Id": f'mine"{stream}'}}
    began = time.monotonic()
    answer = live.complete("a", f"{stream} secret words", 5, **fields)
    last = list(answer)[-1] if stream else answer
    (line,) = eventually(lambda: lines(request_id=f'mine"{stream}'))
    took_ms = 1e3 * (time.monotonic() - began)
    assert line["id"] in last.id
    assert (line["model"], line["status"], line["completion_tokens"]) == ("a", 200, 10)
    assert line["digest"] == checked_digest(zoo.adapter("llama", "r512"))
    assert line["replica"] == live.replica_of("a", "x", 1)
    assert line["prompt_tokens"] == len(f"{stream} secret words")
    assert min(line["prefill_ms"], line["decode_ms"]) > 0
    assert sum(line[phase] for phase in PHASES) <= took_ms
    assert "secret" not in json.dumps(lines())


def test_only_a_request_that_waits_for_its_adapter_has_time_to_load(live, zoo, lines):
    assert live.load("cold", zoo.adapter("llama", "all-r24"))[0] == 200
    for name in "first", "second":
        live.complete("cold", [5, 6], extra_headers={"X-Request-Id": name})
    eventually(lambda: lines(request_id="second"))
    first, second = lines(model="cold")
    assert first["load_ms"] > 0 == second["load_ms"]


def test_a_caller_that_gives_up_finds_its_request(live, lines, monkeypatch):
    monkeypatch.setitem(HEADERS, "X-Request-Id", "impatient")
    body = {"model": "a", "prompt": "x", "max_tokens": 500, "n": 16, "ignore_eos": True}
    before = live.metric("vllm:generation_tokens_total")
    with live.abandoned("/v1/completions", body | {"stream": True}):
        eventually(lambda: live.metric("vllm:generation_tokens_total") > before)
    (line,) = eventually(lambda: lines(request_id="impatient"))
    assert line["status"] == ABANDONED
    assert line["completion_tokens"] < 16 * 500
    assert line["decode_ms"] > 0


def test_a_request_that_fails_before_its_first_token_says_what_it_waited_for(
    application, zoo, lines
):
    class SlowToLoad(RecordingEngines):
        async def generate(self, request):
            yield "replica", EngineCoreOutput(request.id, progress=Progress("load"))
            time.sleep(0.01)
            yield "replica", EngineCoreOutput(request.id, finish="error", error="no memory")

    client = application(zoo.model("llama"), SlowToLoad(), log_requests=True)
    assert client.post("/v1/completions", json={"model": "base", "prompt": "x"}).status_code == 500
    (line,) = lines(status=500)
    assert line["load_ms"] >= 10
    assert line["prefill_ms"] == line["decode_ms"] == line["completion_tokens"] == 0


def test_refused_requests_are_logged_and_reads_are_not(application, zoo, lines):
    client = application(zoo.model("llama"), log_requests=True, api_key="key")
    client.post("/v1/completions", json={"model": "base", "prompt": "x"})
    client.headers["Authorization"] = "Bearer key"
    client.get("/v1/models")
    client.post("/v1/completions", json={"model": "lost\n" + "x" * 999, "prompt": "x"})
    client.post("/v1/completions", json={"model": "base", "prompt": "x", "top_p": 7})
    assert [line["status"] for line in lines()] == [401, 404, 400]
    assert lines()[1]["model"].startswith("lost\n")
    assert max(len(json.dumps(line)) for line in lines()) < 1000


def test_every_change_is_logged_with_its_author_and_no_key(application, zoo, lines, tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("north: {admin_keys: [north-secret]}")
    client = application(zoo.model("llama"), admin_key="root-secret", tenants=file)
    folders = [zoo.adapter("llama", "o", seed) for seed in range(2)]
    first, second = map(checked_digest, folders)
    for key in "root-secret", "north-secret":
        client.headers["Authorization"] = f"Bearer {key}"
        name = key[0]
        for folder in folders:
            upload(client, name, folder)
        client.patch(f"/v1/adapters/{name}", json={"digest": first})
        client.patch(f"/v1/adapters/{name}", json={"pinned": True})
        client.post("/v1/completions", json={"model": name, "prompt": "x"})
        client.delete("/v1/adapters/lost")
        client.post("/v1/unload_lora_adapter", json={"lora_name": name})
        assert [(line["change"], line["digest"]) for line in lines(adapter=name)] == [
            ("load", first), ("replace", second), ("rollback", first), ("pin", first),
            ("unload", first),
        ]  # fmt: skip
    # The digits are those of `printf KEY | sha256sum`.
    assert {(line["tenant"], line["by"]) for line in lines()} == {
        (None, "admin key sha256:633cd8d2"),
        ("north", "tenant's key sha256:32f2855a"),
    }
    assert len(lines()) == 10
    assert "secret" not in json.dumps(lines())
