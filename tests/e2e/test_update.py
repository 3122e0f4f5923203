"""Updates and a node drain on a real Ray of three nodes, under streaming load."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml
from huggingface_hub import hf_hub_download

from tests.api.hub import hub_server
from tests.e2e.live import COMMAND, ROOT, Live, alive, assert_parity, eventually, free_port
from tests.e2e.manifests import DRAIN_VARIABLE, environment_of
from tests.e2e.nodes import ray_nodes
from tests.tiny import random_prompt

pytestmark = pytest.mark.slow

PROMPT = random_prompt(20)
MAX_ANSWERS = 5000  # for each client


@pytest.fixture
def cluster(zoo, tmp_path, monkeypatch):
    """The nodes must download the models' weights from a hub. The commands have them already."""

    def serve(model, *flags):
        # No request may wait out a replica's start, which takes longer than this timeout.
        command = [*COMMAND, "serve", model, "--failover-timeout", 5, "--detach", *flags]
        command += ["--served-model-name", "base", "--device", "cpu", "--dtype", "float32"]
        command += ["--cache-memory", "8MiB", "--port", live.port]
        return subprocess.run(
            [*map(str, command)], env=environment, stderr=subprocess.PIPE, text=True, timeout=600
        )

    with hub_server() as hub:
        for family in "llama", "qwen3":
            hub.push(name := f"owner/{family}", zoo.model(family))
            for file in zoo.model(family).glob("*.safetensors"):
                hf_hub_download(name, file.name, endpoint=hub.url, cache_dir=tmp_path / "command")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "nodes"))
        monkeypatch.setenv("RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT", "2")  # and not 3, to save time
        live = Live(None, free_port(), None)
        with ray_nodes(tmp_path, 0, 1, 1) as nodes, live.client:
            environment = os.environ | nodes.environment | {"RAY_AUTH_MODE": "token"}
            environment["HF_HUB_CACHE"] = str(tmp_path / "command")
            yield SimpleNamespace(
                serve=serve, hub=hub, live=live, raylets=nodes.raylets, environment=environment
            )


def stream(live, name):
    return list(live.complete(name, PROMPT, 60, stream=True))


def tokens(chunks):
    return [token for chunk in chunks for token in chunk.choices[0].token_ids]


@contextmanager
def under_load(live, expected):
    """A client streams from each name in `expected` throughout, and must get those tokens."""

    def client(name):
        for _ in range(MAX_ANSWERS):
            is_last = done.wait(0.1)
            assert tokens(stream(live, name)) == expected[name]
            if is_last:
                return
        raise AssertionError("the load ended before the disturbance did")

    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client, name) for name in expected]
        try:
            yield
        finally:
            done.set()
    for ended in clients:
        ended.result()


def drain(cluster, node):
    """Tell Ray what a worker pod's Ray tells it when the pod is evicted."""
    service = yaml.safe_load((ROOT / "k8s/base/rayservice.yaml").read_text())
    (workers,) = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    seconds = environment_of(workers["template"]["spec"])[DRAIN_VARIABLE]
    command = [Path(sys.executable).with_name("ray"), "drain-node", "--node-id", node]
    command += ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "evicted"]
    command += ["--deadline-remaining-seconds", seconds]
    subprocess.run(command, env=cluster.environment, check=True)


def test_a_lone_replica_fails_no_request_through_updates_and_a_drain(zoo, cluster):
    hub, live, adapter = cluster.hub, cluster.live, zoo.adapter("llama", "all-r3")
    first = "owner/llama", "--lora-modules", f"a={adapter}"

    def break_download(family):
        """With a status after which the hub's client does not itself try again."""
        hub.failures = {("GET", min(zoo.model(family).glob("*.safetensors")).name): 400}

    break_download("llama")
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(cluster.serve, *first)
        eventually(lambda: hub.failed or starting.done(), seconds=600)
        hub.failures = {}
    assert (starting.result().returncode, hub.failed) == (0, 1), starting.result().stderr
    answers = {name: stream(live, name) for name in ("base", "a")}
    assert_parity(answers["base"], zoo.model("llama"), None, PROMPT)
    assert_parity(answers["a"], zoo.model("llama"), adapter, PROMPT)
    (old,), old_ingress = live.ready_replicas(), live.cluster()["ingress"]["pid"]

    with under_load(live, {name: tokens(chunks) for name, chunks in answers.items()}):
        # An update to another model, whose download never succeeds.
        break_download("qwen3")
        broken = cluster.serve("owner/qwen3", "--replace")
        assert broken.returncode == 1
        assert "could not be fetched" in broken.stderr.splitlines()[-1], broken.stderr
        assert [replica["id"] for replica in live.ready_replicas()] == [old["id"]]
        assert live.cluster()["controller"]
        assert "give --replace" in cluster.serve(*first).stderr

        # An update to other engine settings, which the old ingress and replica cannot share.
        processes = [psutil.Process(pid) for pid in (old_ingress, old["pid"])]
        updated = cluster.serve(*first, "--replace", "--max-model-len", 300)
        assert updated.returncode == 0, updated.stderr
        assert live.client.models.retrieve("base").max_model_len == 300
        eventually(lambda: not alive(processes))

        (new,) = live.ready_replicas()
        drain(cluster, new["node"])
        eventually(lambda: not alive([cluster.raylets[new["node"]]]), seconds=300)
        (moved,) = live.ready_replicas()
        assert moved["node"] != new["node"]


def test_with_no_spare_gpu_an_update_ends_and_requests_wait_for_it(zoo, tmp_path):
    def serve(*flags):
        command = [sys.executable, "-m", "tests.e2e.gpu_claimant", "serve", zoo.model("llama")]
        command += ["--served-model-name", "base", "--device", "cpu", "--dtype", "float32"]
        command += ["--cache-memory", "8MiB", "--port", live.port, "--detach", *flags]
        # Less than the time for which Serve would let an old replica keep its GPU.
        subprocess.run([*map(str, command)], env=environment, cwd=ROOT, check=True, timeout=500)

    live = Live(None, free_port(), None)
    with ray_nodes(tmp_path, 1, gpus=1) as nodes, live.client:
        environment = os.environ | nodes.environment | {"RAY_AUTH_MODE": "token"}
        serve()
        with under_load(live, {"base": tokens(stream(live, "base"))}):
            serve("--replace", "--max-model-len", 300)
        assert live.client.models.retrieve("base").max_model_len == 300


def test_the_room_counts_a_services_own_gpus_and_no_others(tmp_path):
    with ray_nodes(tmp_path, 3, gpus=3) as nodes:
        environment = os.environ | nodes.environment | {"RAY_AUTH_MODE": "token"}
        command = [sys.executable, "-m", "tests.e2e.gpu_holder"]
        done = subprocess.run(
            command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=600
        )
    assert json.loads(done.stdout.splitlines()[-1]) == {"ours": [[3], [2]], "other": [[1], []]}
