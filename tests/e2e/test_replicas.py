"""Two real replicas and two ingresses acting as one server, with the state dir in a bucket."""

import json
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest

import polyrank
from cluster.state.usage import FLUSH_S
from lora.checkpoint.files import checked_digest
from tests.api.bucket import s3_server
from tests.e2e.live import KEY, alive, assert_parity, eventually, free_port, serving
from tests.e2e.nodes import kill_tree
from tests.tiny import random_prompt

pytestmark = pytest.mark.slow

PROMPT = random_prompt(20)
NAMES = [f"n{index:02}" for index in range(16)]
MAX_NUM_SEQS, QUEUE = 8, 12


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as (_, variables):
        yield variables


@pytest.fixture(scope="module")
def flags(zoo):
    return (
        zoo.model("llama"), "--served-model-name", "base", "--dtype", "float32",
        "--cache-memory", "8MiB", "--api-key", KEY, "--admin-key", KEY,
        "--max-upload-size", "512KiB",
        "--max-num-seqs", MAX_NUM_SEQS, "--max-queued-requests", QUEUE,
    )  # fmt: skip


@pytest.fixture(scope="module")
def live(zoo, flags, bucket, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("tenants") / "tenants.yaml"
    tenants.write_text("north: {api_keys: [north-key], max_concurrency: 3}")
    modules = [f"{name}={zoo.adapter('llama', 'o', seed)}" for seed, name in enumerate(NAMES)]
    modules.append(f"removable={zoo.adapter('llama', 'q')}")
    with serving(
        *flags, "--state-dir", "s3://state/shared", "--replicas", 2, "--ingresses", 2,
        "--lora-modules", *modules, "--tenants", tenants, env=bucket,
    ) as live:  # fmt: skip
        eventually(lambda: all(len(live.ready_replicas()) == 2 for _ in range(10)))
        yield live


def replicas_of(live, names, clients=6):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda name: live.replica_of(name, PROMPT), names))


def test_evenly_used_adapters_keep_to_one_replica_and_a_hot_one_spreads(live):
    names, by_name = random.Random(0).choices(NAMES, k=320), defaultdict(Counter)
    for name, replica in zip(names, found := replicas_of(live, names), strict=True):
        by_name[name][replica] += 1
    at_home = sum(max(counts.values()) for counts in by_name.values()) / len(names)
    print(f"{at_home:.0%} reached their adapter's main replica; {Counter(found)}")
    assert at_home >= 0.8
    assert min(Counter(found).values()) > 0.25 * len(names)

    def is_spread():
        # One at a time, so that it is the plan that spreads them, and not their load.
        counts = Counter(replicas_of(live, ["n00"] * 20, clients=1))
        return max(counts.values()) <= 0.7 * 20

    start = time.monotonic()
    eventually(is_spread)
    print(f"it spread in {time.monotonic() - start:.1f} s")
    eventually(lambda: len(live.cluster()["placement"]["n00"]) == 2)


def test_load_then_list_and_ask_through_every_ingress_and_replica(zoo, live):
    assert len({live.cluster()["ingress"]["pid"] for _ in range(40)}) == 2
    for seed in range(2):
        adapter = zoo.adapter("llama", "all-r24", seed)
        assert live.load("new", adapter, load_inplace=True)[0] == 200
        assert all("new" in [card.id for card in live.client.models.list()] for _ in range(6))
        answers = {}

        def ask(_, answers=answers):
            raw = live.client.completions.with_raw_response.create(
                model="new", prompt=PROMPT, max_tokens=60, temperature=0, logprobs=0,
                extra_body={"ignore_eos": True, "return_token_ids": True},
            )  # fmt: skip
            answers[raw.headers["x-polyrank-replica"]] = raw.parse()
            return raw.headers["x-polyrank-adapter"]

        with ThreadPoolExecutor(20) as pool:
            assert set(pool.map(ask, range(40))) == {checked_digest(adapter)}
        assert len(answers) == 2
        for response in answers.values():
            assert_parity(response, zoo.model("llama"), adapter, PROMPT)
    with pytest.raises(openai.NotFoundError):
        live.complete("nwe", PROMPT)


def test_a_flood_gets_429s_and_starves_no_other_adapter(live):
    statuses, done = Counter(), threading.Event()

    def flood(_):
        for _ in range(200):
            try:
                if not done.is_set():
                    live.complete("n01", PROMPT, 100, logprobs=None)
            except openai.RateLimitError as error:
                statuses[error.response.headers["retry-after"], error.code] += 1
                time.sleep(0.3)

    with ThreadPoolExecutor(clients := 2 * (MAX_NUM_SEQS + QUEUE) + 6) as pool:
        floods = pool.map(flood, range(clients))
        try:
            eventually(lambda: statuses)
            for name in NAMES[2:5]:
                assert live.complete(name, PROMPT).usage.completion_tokens == 8
            assert live.complete("n01", PROMPT, extra={"priority": -1}).usage.completion_tokens == 8
        finally:
            done.set()
        list(floods)
    assert list(statuses) == [("1", "queue_full")]


def test_a_tenants_limit_usage_and_traffic_span_the_ingresses(live):
    north = live.client.with_options(api_key="north-key")

    def status(fields):
        try:
            return north.completions.create(model="n02", prompt=PROMPT, **fields) and 200
        except openai.RateLimitError as error:
            return error.code

    def seen(route):
        return north.get(route, cast_to=object)

    long = {"max_tokens": 480, "n": 4, "extra_body": {"ignore_eos": True}}
    with ThreadPoolExecutor(9) as pool:
        assert Counter(pool.map(status, [long] * 9)) == {200: 3, "rate_limit_exceeded": 6}
    with ThreadPoolExecutor(3) as pool:  # clients that keep to the limit are never refused
        assert set(pool.map(status, [{"max_tokens": 2}] * 30)) == {200}
    eventually(lambda: all(seen("/usage")["data"][0]["requests"] == 33 for _ in range(6)))
    eventually(lambda: list(seen("/cluster")["traffic"]) == ["n02"])


def test_the_commands(zoo, live, capsys, tmp_path):
    def run(*arguments, status=0):
        assert polyrank.main([*map(str, arguments), "--url", live.url, "--api-key", KEY]) == status
        return "".join(capsys.readouterr())

    source = shutil.copytree(zoo.adapter("llama", "all-r3"), tmp_path / "source")
    assert checked_digest(source) in run("adapters", "add", "up/é ?", source, "--pin")
    assert "already loaded" in run("adapters", "add", "up/é ?", source, status=1)
    run("adapters", "add", "up/é ?", source, "--replace")
    shutil.rmtree(source)
    assert "no adapter folder" in run("adapters", "add", "x", source, status=1)

    large = zoo.adapter("llama", "r512")
    assert "--max-upload-size" in run("adapters", "add", "large", large, status=1)
    assert polyrank.main(["status", "--url", live.url]) == 1
    assert "the key is missing" in capsys.readouterr().err

    def card():
        return json.loads(run("adapters", "list", "--json"))[-1]

    assert eventually(lambda: card()["replicas"])  # with no request, since it is pinned
    assert "up/é ?" in run("adapters", "list")
    run("adapters", "unpin", "up/é ?")
    assert not card()["pinned"]
    run("adapters", "remove", "removable")
    assert "no model or adapter named" in run("adapters", "remove", "removable", status=1)
    assert run("status").count(" ready ") == 2
    assert polyrank.main(["status", "--url", f"127.0.0.1:{free_port()}"]) == 1


def test_a_killed_ingress_is_replaced_while_the_other_serves(zoo, live):
    def pids():
        with suppress(OSError, ValueError):
            return {live.cluster()["ingress"]["pid"] for _ in range(20)}
        return set()

    os.kill(killed := pids().pop(), signal.SIGKILL)
    (survivor,) = eventually(pids)
    assert_parity(
        live.complete("n00", PROMPT), zoo.model("llama"), zoo.adapter("llama", "o"), PROMPT
    )
    eventually(lambda: pids() - {killed, survivor}, seconds=300)
    eventually(lambda: all(len(live.ready_replicas()) == 2 for _ in range(10)))


def test_the_registry_survives_a_power_cut_and_replicas_follow_the_queue(zoo, flags, bucket):
    adapter, flags = zoo.adapter("llama", "all-r3", 5), (*flags, "--state-dir", "s3://state/cut")
    with serving(*flags, "--lora-modules", f"{NAMES[0]}={adapter}", env=bucket) as live:
        for version in adapter, zoo.adapter("llama", "o"):
            assert live.load("last", version, load_inplace=True)[0] == 200
        live.complete("last", PROMPT)
        time.sleep(2 * FLUSH_S)
        assert (
            live.call("/v1/adapters/last", {"digest": checked_digest(adapter)}, "PATCH")[0] == 200
        )
        processes = live.descendants()
        kill_tree(live.process.pid)
        eventually(lambda: not alive(processes))

    with serving(*flags, "--replicas", "1:2", "--scale-down-delay", 1, env=bucket) as live:
        assert json.loads(live.call("/v1/usage")[1])["data"][0]["completion_tokens"] == 8
        assert_parity(live.complete("last", PROMPT), zoo.model("llama"), adapter, PROMPT)
        assert not {card.id for card in live.client.models.list()} & set(NAMES)
        assert len(live.ready_replicas()) == 1
        expected = live.complete("last", PROMPT, 300).choices[0].token_ids

        def stream_until(condition, clients):
            done = threading.Event()

            def client(_):
                while not done.is_set():
                    assert live.complete("last", PROMPT, 300).choices[0].token_ids == expected

            with ThreadPoolExecutor(clients) as pool:
                ends = pool.map(client, range(clients))
                try:
                    eventually(lambda: time.sleep(0.5) or condition(), seconds=300)
                finally:
                    done.set()
                list(ends)

        stream_until(lambda: len(live.ready_replicas()) == 2, clients=MAX_NUM_SEQS + QUEUE // 2)
        ranks = [psutil.Process(r["ranks"][0]["pid"]) for r in live.ready_replicas()]
        stream_until(lambda: len(alive(ranks)) == 1, clients=3)
        assert live.cluster()["ingress"]["failovers"] == 0
