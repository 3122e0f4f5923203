"""Two replicas at TP 2 on a real Ray of three nodes, losing parts under streaming load."""

import json
import os
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.e2e.live import alive, assert_parity, eventually, serving, shadowing_folder
from tests.e2e.nodes import kill_tree, ray_nodes
from tests.tiny import random_prompt

pytestmark = pytest.mark.slow

ADAPTERS = {"a": "all-r3", "b": "o", "c": "q", "base": None}
# Sampled, penalised and constrained streams too: their state must be rebuilt as well.
PATTERN = "([a-z]{7}-[0-9]é){10}"
STYLES = [
    {},
    {"temperature": 0.8, "seed": 7, "frequency_penalty": 0.5},
    {"extra": {"regex": PATTERN, "ignore_eos": False}},
]
CALLS = [(name, style) for name in ADAPTERS for style in range(len(STYLES))]
TOKENS = 120


def stream(live, name, style):
    prompt = random_prompt(20 + style)
    return list(live.complete(name, prompt, TOKENS, stream=True, timeout=300, **STYLES[style]))


def answer(chunks):
    choices = [chunk.choices[0] for chunk in chunks]
    return [token for c in choices for token in c.token_ids], "".join(c.text for c in choices)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shadowing_folder(tmp_path_factory.mktemp("user"))


@pytest.fixture(scope="module")
def nodes(folder):
    with ray_nodes(folder, 0, 1, 1) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def live(zoo, nodes, folder):
    with serving(
        zoo.model("llama"), "--served-model-name", "base", "--dtype", "float32", "--replicas", 2,
        "--tensor-parallel-size", 2, "--cache-memory", "8MiB", cwd=folder, env=nodes.environment,
    ) as live:  # fmt: skip
        for name in "abc":
            assert live.load(name, zoo.adapter("llama", ADAPTERS[name]))[0] == 200
        yield live


@pytest.fixture(scope="module")
def undisturbed(zoo, live):
    with ThreadPoolExecutor(len(CALLS)) as pool:
        streams = dict(zip(CALLS, pool.map(lambda call: stream(live, *call), CALLS), strict=True))
    for name, kind in ADAPTERS.items():
        adapter = zoo.adapter("llama", kind)
        assert_parity(streams[name, 0], zoo.model("llama"), adapter, random_prompt(20))
        assert re.fullmatch(PATTERN, answer(streams[name, 2])[1])
    return {call: answer(chunks) for call, chunks in streams.items()}


def used(live):
    rows = [
        row for row in json.loads(live.call("/v1/usage")[1])["data"] if row["model"] in ADAPTERS
    ]
    return Counter(
        {key: sum(row[key] for row in rows) for key in ("requests", "completion_tokens")}
    )


@pytest.fixture
def under_load(live, undisturbed):
    """Every client streams without a pause, and each answer must be the undisturbed one."""

    @contextmanager
    def load():
        done, answers = threading.Event(), Counter()

        def client(call):
            while not done.is_set() and answers[call] < 1000:
                assert answer(stream(live, *call)) == undisturbed[call]
                answers[call] += 1

        eventually(lambda: len(live.ready_replicas()) == 2, seconds=300)
        before = used(live)
        with ThreadPoolExecutor(len(CALLS)) as pool:
            clients = [pool.submit(client, call) for call in CALLS]
            try:
                eventually(lambda: sum(r["running"] for r in live.ready_replicas()) > 6)
                yield max(live.ready_replicas(), key=lambda replica: replica["running"])
            finally:
                done.set()
        for ended in clients:
            ended.result()
        tokens = sum(count * len(undisturbed[call][0]) for call, count in answers.items())
        assert used(live) - before == Counter(requests=answers.total(), completion_tokens=tokens)

    return load


def failovers(live):
    return live.cluster()["ingress"]["failovers"]


@pytest.mark.parametrize(("rank", "number"), [(1, signal.SIGKILL), (0, signal.SIGSTOP)])
def test_a_rank_is_killed_or_stopped(live, under_load, rank, number):
    before = failovers(live)
    with under_load() as busiest:
        ranks = [psutil.Process(own["pid"]) for own in busiest["ranks"]]
        ranks[rank].send_signal(number)
    assert failovers(live) > before
    assert live.metric("polyrank_failovers_total") > 0
    assert live.healthy()
    eventually(lambda: not alive(ranks))
    eventually(lambda: live.cluster()["starting_replicas"] == 1)


def test_the_controller_is_killed(zoo, live, under_load):
    adapter = zoo.adapter("llama", "all-r24")
    with under_load():
        placed = eventually(lambda: live.cluster()["placement"])
        os.kill(pid := live.cluster()["controller"]["pid"], signal.SIGKILL)
        assert live.load("meanwhile", adapter)[0] == 200
        response = live.complete("meanwhile", prompt := random_prompt(9))
    assert_parity(response, zoo.model("llama"), adapter, prompt)
    eventually(lambda: (live.cluster()["controller"] or {}).get("pid", pid) != pid)
    eventually(
        lambda: live.complete("meanwhile", [5]) and "meanwhile" in live.cluster()["placement"]
    )
    assert live.cluster()["placement"].keys() >= placed.keys()
    assert {card.id for card in live.client.models.list()} == {*ADAPTERS, "meanwhile"}


def test_a_node_is_removed(live, nodes, under_load):
    before = failovers(live)
    with under_load() as busiest:
        kill_tree(nodes.raylets[busiest["node"]].pid)
    assert failovers(live) > before
    eventually(lambda: len(live.ready_replicas()) == 2, seconds=300)
    assert busiest["node"] not in {replica["node"] for replica in live.ready_replicas()}


def test_ctrl_c_leaves_the_cluster_running(zoo, folder):
    with (
        ray_nodes(folder, 0, 1) as nodes,
        serving(zoo.model("llama"), "--cache-memory", "8MiB", env=nodes.environment) as live,
    ):
        assert live.ranks() == []  # they are the cluster's processes, not ours
        ranks = [psutil.Process(own["pid"]) for r in live.ready_replicas() for own in r["ranks"]]
        assert ranks
        assert live.interrupt() == 0
        eventually(lambda: not alive(ranks))
        assert len(alive(nodes.raylets.values())) == 2
