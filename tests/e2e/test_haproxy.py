"""The production profile. HAProxy listens on every interface, so it gets a network of its own."""

import json
import shutil
import subprocess
import sys
import tempfile

import psutil
import pytest
import yaml

from tests.e2e.live import KEY, ROOT, assert_parity, eventually, serving
from tests.tiny import random_prompt

PRIVATE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def serve_and_ask(model, adapter, folder):
    patches = yaml.safe_load((ROOT / "k8s/overlays/gpu-production/haproxy.yaml").read_text())
    profile = {own["value"]["name"]: own["value"]["value"] for own in patches if "value" in own}
    for name in "CONFIG_FILE_LOC", "SOCKET_PATH", "SERVER_STATE_FILE", "METRICS_SOCKET_PATH":
        profile[f"RAY_SERVE_HAPROXY_{name}"] = f"{folder}/{name.lower()}"
    flags = "--dtype", "float32", "--cache-memory", "256MiB", "--api-key", KEY
    flags += "--admin-key", KEY
    with serving(model, *flags, env=profile) as live:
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


@pytest.mark.slow
def test_requests_go_through_haproxy(zoo, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*PRIVATE, "true"]).returncode:
        pytest.skip("needs a network namespace")
    model = shutil.copytree(zoo.model("llama"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 30_000}))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        program = sys.executable, "-m", __name__, model, zoo.adapter("llama", "all-r3"), folder
        assert subprocess.run([*PRIVATE, *program], cwd=ROOT).returncode == 0


if __name__ == "__main__":
    serve_and_ask(*sys.argv[1:])
