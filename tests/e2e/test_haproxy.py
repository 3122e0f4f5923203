"""The production profile. HAProxy listens on every interface, so it gets a network of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml
from openai.types import Completion

from tests.api.test_batch import line, read_rows
from tests.e2e.live import COMMAND, KEY, ROOT, assert_parity, eventually, serving
from tests.e2e.nodes import ray_nodes
from tests.tiny import random_prompt

PRIVATE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def production_profile(folder):
    patches = yaml.safe_load((ROOT / "k8s/overlays/gpu-production/haproxy.yaml").read_text())
    profile = {own["value"]["name"]: own["value"]["value"] for own in patches}
    for name in "CONFIG_FILE_LOC", "SOCKET_PATH", "SERVER_STATE_FILE", "METRICS_SOCKET_PATH":
        profile[f"RAY_SERVE_HAPROXY_{name}"] = f"{folder}/{name.lower()}"
    return profile


def serve_and_ask(model, adapter, folder):
    flags = "--dtype", "float32", "--cache-memory", "256MiB", "--api-key", KEY
    flags += "--admin-key", KEY
    with serving(model, *flags, env=production_profile(folder)) as live:
        assert "haproxy" in map(psutil.Process.name, live.descendants())
        assert live.load("a", adapter)[0] == 200
        prompt = random_prompt(20)
        assert_parity(list(live.complete("a", prompt, stream=True)), model, adapter, prompt)
        assert live.call("/v1/completions", {"model": "a", "prompt": "x" * (5 << 20)})[0] == 400
        body = {"model": "a", "prompt": "x", "max_tokens": 29_000, "ignore_eos": True, "n": 8}
        with live.abandoned("/v1/completions", body | {"stream": True}):
            eventually(lambda: live.metric("vllm:num_requests_running") == 8)
        # Left alone, they would run for minutes.
        eventually(lambda: live.metric("vllm:num_requests_running") == 0, seconds=30)


def run_batch(model, folder):
    """On a cluster that has no Serve yet, which the job must shut down again as it ends."""
    os.environ.update(production_profile(folder))
    fields = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    Path(folder, "in").write_text(
        line("one", model=model, prompt=(prompt := random_prompt(9)), **fields)
    )
    command = [*COMMAND, "batch", model, "-i", "in", "-o", "out", "--device", "cpu"]
    command += ["--dtype", "float32", "--cache-memory", "8MiB"]
    with ray_nodes(folder, 1) as nodes:
        done = subprocess.run(
            command, env=os.environ | nodes.environment, cwd=folder, stderr=subprocess.PIPE,
            text=True, timeout=600,
        )  # fmt: skip
    print(done.stderr)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
    (row,) = read_rows(Path(folder, "out"))
    assert_parity(Completion.model_validate(row["response"]["body"]), model, None, prompt)


def in_own_network(function, *arguments):
    """Call one of this module's functions, with a temporary folder as its last argument."""
    if not shutil.which("unshare") or subprocess.run([*PRIVATE, "true"]).returncode:
        pytest.skip("needs a network namespace")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        program = sys.executable, "-m", __name__, function.__name__, *arguments, folder
        assert subprocess.run([*PRIVATE, *program], cwd=ROOT).returncode == 0


@pytest.mark.slow
def test_a_batch_job_ends_cleanly(zoo):
    in_own_network(run_batch, zoo.model("llama"))


@pytest.mark.slow
def test_requests_go_through_haproxy(zoo, tmp_path):
    model = shutil.copytree(zoo.model("llama"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 30_000}))
    in_own_network(serve_and_ask, model, zoo.adapter("llama", "all-r3"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
