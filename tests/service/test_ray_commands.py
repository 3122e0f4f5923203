"""Ray's own commands on a real head, from a folder whose modules have the names of our packages."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from openai.types import Completion

from cluster.serve.runtime import private_environment
from tests.service.live import KEY, Live, assert_parity, eventually, free_port, shadowing_folder
from tests.service.manifests import needs_kubectl, serve_config
from tests.service.nodes import kill_tree
from tests.tiny import random_prompt

BIN = Path(sys.executable).parent
PROMPT = random_prompt(20)


@pytest.fixture(scope="module")
def head(zoo, tmp_path_factory):
    project = shadowing_folder(tmp_path_factory.mktemp("project"))
    settings = {
        "model": str(zoo.model("llama")), "served-model-name": "base", "dtype": "float32",
        "lora-modules": {"a": str(zoo.adapter("llama", "o"))}, "cache-memory": "8MiB",
        "state-dir": str(tmp_path_factory.mktemp("state")), "admin-key": KEY,
    }  # fmt: skip
    (project / "polyrank.yaml").write_text(json.dumps(settings))
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        environment = os.environ | private_environment(Path(folder))
        environment |= {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
        port, dashboard, log = free_port(), free_port(), Path(folder, "head.log")
        command = [BIN / "ray", "start", "--head", "--block", f"--port={port}"]
        command += [f"--dashboard-port={dashboard}", "--object-store-memory=100000000"]
        command += [f"--dashboard-agent-listen-port={free_port()}"]
        command += [
            f"--ray-client-server-port={free_port()}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        with log.open("w") as output:
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

        def run(program, action, *arguments):
            address = f"127.0.0.1:{port}" if action == "run" else f"http://127.0.0.1:{dashboard}"
            done = subprocess.run(
                [BIN / program, *action.split(), "--address", address, *map(str, arguments)],
                env=environment | {"RAY_AUTH_MODE": "token"}, cwd=project,
                capture_output=True, text=True, timeout=600,
            )  # fmt: skip
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        try:
            eventually(lambda: "Ray runtime started" in log.read_text() or process.poll())
            assert process.poll() is None, log.read_text()
            live = Live(process, free_port(), log)
            yield SimpleNamespace(run=run, live=live, project=project, settings=settings)
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
            process.wait()


def check_batch(zoo, head, name, output, *flags):
    body = {"model": name, "prompt": PROMPT, "temperature": 0, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    line = {"custom_id": "one", "method": "POST", "url": "/v1/completions", "body": body}
    (head.project / "in.jsonl").write_text(json.dumps(line))
    head.run(
        "ray", "job submit", "--working-dir", ".", "--",
        "polyrank", "batch", "--config", "polyrank.yaml", "-i", "in.jsonl", "-o", output, *flags,
    )  # fmt: skip
    response = Completion.model_validate(json.loads(output.read_text())["response"]["body"])
    assert_parity(response, zoo.model("llama"), zoo.adapter("llama", "o"), PROMPT)


def test_a_batch_on_an_empty_cluster_does_not_fix_the_port(zoo, head, tmp_path):
    check_batch(zoo, head, "a", tmp_path / "out", "--port", port := free_port())
    eventually(
        lambda: (
            port
            not in [own.laddr.port for own in psutil.net_connections() if own.status == "LISTEN"]
        )
    )


def test_a_job_deploys_a_service_that_outlives_it(zoo, head):
    output = head.run(
        "ray", "job submit", "--working-dir", ".", "--",
        "polyrank", "serve", "--config", "polyrank.yaml", "--port", head.live.port, "--detach",
    )  # fmt: skip
    assert "succeeded" in output
    model, adapter = zoo.model("llama"), zoo.adapter("llama", "o")
    assert_parity(head.live.complete("a", PROMPT), model, adapter, PROMPT)
    assert head.live.load("kept", adapter)[0] == 200


def test_a_job_runs_a_batch_beside_it_and_leaves_nothing(zoo, head, tmp_path):
    check_batch(zoo, head, "kept", tmp_path / "out")
    eventually(lambda: len(head.live.ranks()) == 1)
    assert head.live.healthy()


def test_serve_run_replaces_it_from_the_same_settings(zoo, head):
    head.run(
        "serve", "run", "--non-blocking", "--name", "polyrank", "polyrank:build_app",
        "config=polyrank.yaml", "served-model-name=second",
    )  # fmt: skip
    eventually(lambda: "second" in head.live.call("/v1/models")[1])
    model, adapter = zoo.model("llama"), zoo.adapter("llama", "o")
    assert_parity(head.live.complete("second:kept", PROMPT), model, adapter, PROMPT)


@needs_kubectl
def test_serve_deploy_takes_the_config_of_a_rayservice(zoo, head):
    model, adapter = str(zoo.model("llama")), zoo.adapter("llama", "o")
    config = serve_config("cpu-trial")
    (application,) = config["applications"]
    application["args"] |= {"model": model, "cache-memory": "8MiB"}
    # What the pods have in their environment, and a folder that would shadow our packages.
    variables = {"POLYRANK_STATE_DIR": head.settings["state-dir"], "POLYRANK_ADMIN_KEY": KEY}
    variables |= {"POLYRANK_DTYPE": "float32", "PYTHONPATH": str(head.project)}
    application["runtime_env"] = {"env_vars": variables}
    options = {"host": "127.0.0.1", "port": head.live.port}
    config |= {"proxy_location": "HeadOnly", "http_options": options}
    (head.project / "serve.yaml").write_text(json.dumps(config))
    head.run("serve", "deploy", "serve.yaml")

    eventually(lambda: model in head.live.call("/v1/cluster")[1], seconds=300)
    assert_parity(head.live.complete(f"{model}:kept", PROMPT), model, adapter, PROMPT)
    assert head.live.load("path", adapter)[0] == 403  # Serve may be listening anywhere
