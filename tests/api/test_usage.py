"""`/v1/usage` against what clients were told, and the ledger's files."""

import asyncio
import json
import time
from collections import Counter
from pathlib import Path

import pytest

from cluster.state import usage
from cluster.state.storage import Folder, StateError
from cluster.state.usage import HOUR_S, Totals, UsageLedger
from tests.api.rayless import serving_without_ray
from tests.e2e.live import eventually
from tests.tiny import random_prompt


@pytest.fixture(autouse=True)
def _quick_flush(monkeypatch):
    monkeypatch.setattr(usage, "FLUSH_S", 0.05)


def test_totals_are_what_clients_were_told_and_a_cancelled_stream_counts_what_was_made(zoo):
    def totals():
        rows = json.loads(live.call("/v1/usage")[1])["data"]
        return {row["model"]: Counter({k: row[k] for k in Totals._fields}) for row in rows}

    modules = [f"{name}={zoo.adapter('llama', 'o')}" for name in ("a", "twin")]
    told, prompt = {name: Counter() for name in ("a", "twin", "base")}, random_prompt(40)
    with serving_without_ray(zoo.model("llama"), lora_modules=modules) as live:
        for name, asked, options in [
            ("a", "a", {}),
            ("a", "base:a", {"n": 3}),
            ("twin", "twin", {"max_tokens": 0, "echo": True}),
            ("base", "base", {"prompt": [prompt, prompt[:5]]}),
        ]:
            used = live.complete(asked, **{"prompt": prompt} | options).usage
            told[name].update(
                requests=1,
                prompt_tokens=used.prompt_tokens,
                completion_tokens=used.completion_tokens,
                cached_tokens=used.prompt_tokens_details.cached_tokens,
            )
        assert live.call("/v1/completions", {"model": "a", "prompt": ""})[0] == 400
        assert totals() == told
        assert told["a"]["cached_tokens"] == 32

        with live.complete("twin", prompt, 400, stream=True) as stream:
            read = sum(len(next(stream).choices[0].token_ids) for _ in range(3))
        eventually(lambda: not live.metric("vllm:num_requests_running"))
        more = totals()["twin"] - told["twin"]
        assert (more["requests"], more["prompt_tokens"]) == (1, 40)
        assert read <= more["completion_tokens"] < 400


def test_totals_outlast_a_restart_and_are_chosen_by_hour(application, zoo):
    def requests(**query):
        return sum(row["requests"] for row in other.get("/v1/usage", params=query).json()["data"])

    one, start = application(zoo.model("llama")), time.time()
    for _ in range(3):
        one.post("/v1/completions", json={"model": "base", "prompt": "x"})
    other = application(zoo.model("llama"))
    eventually(lambda: requests() == 3)
    old = {"version": 1, "rows": [["", "base", [10, 0, 0, 0]]]}
    Path(one.config.state_dir, "usage", "1700002800-0-1.json").write_text(json.dumps(old))
    assert (requests(), requests(since=int(start)), requests(until=1700002800)) == (13, 3, 0)
    assert requests(since="2023-11-14T23:59:00Z", until="2023-11-15") == 10
    assert requests(since="2023-11-15T01:00:00+01:00") == 3
    assert other.get("/v1/usage", params={"since": "yesterday"}).status_code == 400


def test_failed_and_repeated_writes_count_nothing_twice(tmp_path, monkeypatch, caplog):
    class Flaky(Folder):
        """In turn: a write is lost, succeeds unacknowledged, leaves the old file, and is whole."""

        calls = 0

        def create(self, path, data):
            self.calls += 1
            if self.calls % 4 != 1:
                super().create(path, data)
            if self.calls % 4 in (1, 2):
                raise StateError("the bucket does not answer")

        def remove(self, paths):
            if self.calls % 4 == 3:
                raise StateError("the bucket does not answer")
            super().remove(paths)

    async def main():
        ledger, reader = UsageLedger(Flaky(str(tmp_path))), UsageLedger(Folder(str(tmp_path)))
        for count in range(1, 31):
            monkeypatch.setattr(usage, "time", Clock(count * HOUR_S / 7))
            ledger.add("t", "m", Totals(1, 2, 3, 4))
            await ledger.flush()
            assert (await ledger.totals())["t", "m"].requests == count
            assert (await reader.totals()).get(("t", "m"), Totals()).requests <= count
        for _ in range(20):
            await ledger.flush()
        (tmp_path / "usage" / "0-damaged-1.json").write_text("{")
        assert await reader.totals() == {("t", "m"): (30, 60, 90, 120)}

    class Clock(float):
        def time(self):
            return float(self)

    monkeypatch.setattr(usage, "FLUSH_S", 100)
    asyncio.run(main())
    assert len(list((tmp_path / "usage").iterdir())) == 5 + 1
    assert "0-damaged-1.json is damaged" in caplog.text
