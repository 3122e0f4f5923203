"""The load generator, against a server of the test's own that keeps a record."""

import json
import random
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from statistics import mean, stdev

import pytest

pytest.importorskip("aiohttp", reason="a bare GPU box has none")

import polyrank
from deploy.bench.ceiling import Machine
from deploy.bench.load import Run, Timing
from deploy.bench.traffic import Traffic
from tests.tiny import SMOLLM
from worker.models.families import read_spec
from worker.models.files import locate

NAMES = list("abcdefgh")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        cards = [{"id": "base"}, *({"id": name, "parent": "base"} for name in "ab")]
        self.answer(200, json.dumps({"data": cards}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((body["model"], len(body["prompt"]), self.headers["Authorization"]))
        self.server.together.wait(60)
        if body["model"] == "full":
            return self.answer(429, "busy")
        tokens = 1 if body["model"] == "short" else body["max_tokens"]
        events = [{"choices": [{}]}] * tokens + [{"usage": {"completion_tokens": tokens}}]
        lines = [": ping", *(f"data: {json.dumps(event)}" for event in events), "data: [DONE]"]
        return self.answer(200, "\r\n\r\n".join(lines))

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def bench(tmp_path):
    def run(flags, together):
        """The server answers only once so many requests are open together."""
        server.seen, server.together = [], threading.Barrier(together)
        url, output = f"http://127.0.0.1:{server.server_port}/v1", tmp_path / "figures.json"
        status = polyrank.main(["bench", "--url", url, "--json", str(output), *flags.split()])
        return status, json.loads(output.read_text()), server.seen

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield run
        server.shutdown()


def test_a_closed_loop_over_the_servers_adapters(bench, tmp_path):
    flags = "--requests 8 --concurrency 4 --prompt-tokens 5 --output-tokens 3 --api-key k"
    status, figures, seen = bench(f"{flags} --plot {tmp_path}/plot.png", together=4)
    assert (status, Counter(seen)) == (0, {("a", 5, "Bearer k"): 4, ("b", 5, "Bearer k"): 4})
    assert figures["tokens_per_second"] * figures["seconds"] == pytest.approx(24)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_arrivals_wait_for_no_answer_and_failures_are_counted(bench):
    flags = "--requests 3 --rate 100 --concurrency 1 --models a full short"
    status, figures, _ = bench(flags, together=3)
    assert status == 1
    assert figures["errors"] == {"429 busy": 1, "the answer did not have its 64 tokens": 1}


def test_latencies():
    figures = Run(10, [Timing(1, [3, 4, 9], 3), Timing(2, [8], 1), Timing(0, error="x")]).figures()
    assert (figures["requests_per_second"], figures["tokens_per_second"]) == (0.2, 0.4)
    assert figures["time_to_first_token"] == pytest.approx({"p50": 4, "p99": 5.96})
    assert figures["inter_token_latency"] == pytest.approx({"p50": 3, "p99": 4.96})


@pytest.mark.parametrize("cv", [0.5, 1, 3])
def test_gaps_have_their_rate_and_spread(cv):
    calls = Traffic(40_000, rate=5, cv=cv, prompt_tokens=1).calls(NAMES, random.Random(0))
    gaps = [b.due - a.due for a, b in pairwise(calls)]
    assert (mean(gaps), stdev(gaps)) == pytest.approx((0.2, 0.2 * cv), rel=0.05)


def test_popularity():
    def quarters(popularity):
        calls = Traffic(40_000, popularity=popularity, prompt_tokens=1).calls(
            NAMES, random.Random(0)
        )
        return [
            Counter(c.model for c in calls[at : at + 10_000]) for at in range(0, 40_000, 10_000)
        ]

    zipf = pytest.approx([10_000 / 2.718 / rank for rank in range(1, 9)], rel=0.15)
    assert [quarters("uniform")[0][name] for name in NAMES] == pytest.approx([1250] * 8, rel=0.15)
    assert [quarters("zipf")[3][name] for name in NAMES] == zipf
    assert sorted(quarters("shifting")[3].values(), reverse=True) == zipf
    assert len({counts.most_common(1)[0][0] for counts in quarters("shifting")}) > 1


def test_the_ceiling_agrees_with_one_worked_out_apart():
    spec, machine = read_spec(locate(SMOLLM)), Machine(182e9, 25e9)
    cases = (Traffic(), 30), (Traffic(), 0), (Traffic(concurrency=1), 30)
    found = [machine.tokens_per_second(spec, *case) for case in cases]
    assert found == pytest.approx([348, 374, 79], rel=0.02)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rate 1", "--rate needs --url"),
        ("--url x --cv 2", "--cv needs --rate"),
        ("--url x --rounds 1", "--rounds has no use with --url"),
    ],
)
def test_a_flag_of_the_other_mode_is_refused(capsys, flags, cause):
    assert polyrank.main(["bench", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
