"""Ray's own commands on a real head, from a folder whose modules have the names of our packages."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
import torch
from openai.types import Completion

import polyrank
from cluster.serve.runtime import private_environment
from tests.e2e.live import (
    COMMAND,
    KEY,
    ROOT,
    Live,
    assert_parity,
    eventually,
    free_port,
    serving,
    shadowing_folder,
)
from tests.e2e.manifests import needs_kubectl, serve_config
from tests.e2e.nodes import kill_tree
from tests.heads import outputs, save_head
from tests.tiny import TOLERANCE, byte_tokenizer, random_prompt, reference_model

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
PROMPT = random_prompt(20)


@pytest.fixture(scope="module")
def cluster(zoo, tmp_path_factory):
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
            environment |= {"RAY_ADDRESS": f"127.0.0.1:{port}", "RAY_AUTH_MODE": "token"}
            yield SimpleNamespace(
                run=run, live=live, project=project, settings=settings, environment=environment
            )
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
            process.wait()


@pytest.fixture
def head(cluster):
    """Each test starts with no Serve on the cluster."""
    yield cluster
    cluster.run("serve", "shutdown", "--yes")
    eventually(lambda: not cluster.live.ranks() and not is_listening(cluster.live.port))


def is_listening(port):
    return port in [own.laddr.port for own in psutil.net_connections() if own.status == "LISTEN"]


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
    eventually(lambda: not is_listening(port))


def test_a_jobs_service_outlives_it_and_a_batch_until_serve_run_replaces_it(zoo, head, tmp_path):
    output = head.run(
        "ray", "job submit", "--working-dir", ".", "--",
        "polyrank", "serve", "--config", "polyrank.yaml", "--port", head.live.port, "--detach",
    )  # fmt: skip
    assert "succeeded" in output
    model, adapter = zoo.model("llama"), zoo.adapter("llama", "o")
    assert_parity(head.live.complete("a", PROMPT), model, adapter, PROMPT)
    assert head.live.load("kept", adapter)[0] == 200

    check_batch(zoo, head, "kept", tmp_path / "out")
    eventually(lambda: len(head.live.ranks()) == 1)
    assert head.live.healthy()

    head.run(
        "serve", "run", "--non-blocking", "--name", "polyrank", "polyrank:build_app",
        "config=polyrank.yaml", "served-model-name=second",
    )  # fmt: skip
    eventually(lambda: "second" in head.live.call("/v1/models")[1])
    assert_parity(head.live.complete("second:kept", PROMPT), model, adapter, PROMPT)


def test_only_replace_takes_a_services_place_and_no_old_replica_answers_for_the_new(zoo, head):
    def serve(*flags):
        command = [*COMMAND, "serve", new, "--served-model-name", "new", "--detach", *flags]
        command += ["--dtype", "float32", "--cache-memory", "8MiB"]
        return subprocess.Popen(
            [*map(str, command)], env=environment, stderr=subprocess.PIPE, text=True
        )

    def refusal(*flags):
        with serve(*flags) as process:
            last = process.stderr.read().splitlines()[-1]
        assert process.returncode == 1
        return last

    old, new, port = zoo.model("llama"), zoo.model("qwen3"), head.live.port
    environment = head.environment | {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}
    flags = "--served-model-name", "old", "--dtype", "float32", "--cache-memory", "8MiB"
    with serving(old, *flags, "--api-key", KEY, env=environment, port=port) as live:
        assert "give --replace" in refusal("--port", free_port())
        assert f"already listens at 127.0.0.1:{port}" in refusal("--replace", "--port", free_port())
        assert_parity(live.complete("old", PROMPT), old, None, PROMPT)

        answers = []
        with serve("--replace", "--port", port) as replacing:
            while replacing.poll() is None:
                with suppress(openai.NotFoundError):
                    answers.append(live.complete("new", PROMPT))
                time.sleep(0.05)
            assert f"Ready at http://127.0.0.1:{port}/v1" in replacing.stderr.read()
        assert live.process.wait(60) == 0
        assert "Another command has replaced" in live.log
    for answer in [*answers[:3], head.live.complete("new", PROMPT)]:
        assert_parity(answer, new, None, PROMPT)


@needs_kubectl
def test_serve_deploy_takes_the_config_of_a_rayservice(zoo, head):
    model, adapter = str(zoo.model("llama")), zoo.adapter("llama", "o")
    (keys := head.project / "admin").write_text(f"another\n{KEY}\n")
    config = serve_config("cpu-trial")
    (application,) = config["applications"]
    application["args"] |= {"model": model, "cache-memory": "8MiB"}
    application["deployments"] = serve_config("gpu-production")["applications"][0]["deployments"]
    # What the pods have in their environment, and a folder that would shadow our packages.
    variables = {
        "POLYRANK_STATE_DIR": head.settings["state-dir"],
        "POLYRANK_ADMIN_KEY_FILE": str(keys),
    }
    variables |= {"POLYRANK_DTYPE": "float32", "PYTHONPATH": str(head.project)}
    application["runtime_env"] = {"env_vars": variables}
    options = {"host": "127.0.0.1", "port": head.live.port}
    config |= {"proxy_location": "HeadOnly", "http_options": options}
    (head.project / "serve.yaml").write_text(json.dumps(config))
    head.run("serve", "deploy", "serve.yaml")

    eventually(head.live.healthy, seconds=300)
    add = ["adapters", "add", "b", str(adapter), "--url", head.live.url, "--admin-key", KEY]
    assert polyrank.main(add) == 0
    assert_parity(head.live.complete(f"{model}:b", PROMPT), model, adapter, PROMPT)
    assert head.live.load("path", adapter)[0] == 403  # Serve may be listening anywhere


def greedy_answer(model, adapter, question, length):
    tokenizer, messages = byte_tokenizer(), [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    output = reference_model(model, adapter).generate(
        input_ids=torch.tensor([prompt]), max_new_tokens=length, do_sample=False
    )
    return tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)


def test_services_with_their_own_names_share_a_cluster_and_do_not_disturb_each_other(zoo, head):
    def service(name, model):
        flags = "--name", name, "--route-prefix", f"/{name}", "--served-model-name", name
        flags += "--dtype", "float32", "--cache-memory", "8MiB", "--admin-key", f"{name}-admin"
        return model, *flags, "--api-key", KEY

    def keep_streaming():
        while not done.is_set():
            streams.append(list(one.complete("a", PROMPT, 60, stream=True)))
            time.sleep(0.2)

    models, adapter = (zoo.model("llama"), zoo.model("qwen3")), zoo.adapter("llama", "o")
    where = {"env": head.environment, "port": head.live.port}
    unnamed = {name: value for name, value in head.environment.items() if name != "RAY_ADDRESS"}
    streams, done = [], threading.Event()
    first = *service("one", models[0]), "--lora-modules", f"a={adapter}", "--log-requests"
    with serving(*first, **where, prefix="/one") as one, ThreadPoolExecutor() as pool:
        streaming = pool.submit(keep_streaming)
        try:
            second = *service("two", models[1]), "--address", "auto"
            with serving(*second, env=unnamed, port=head.live.port, prefix="/two") as two:
                assert_parity(two.complete("two", PROMPT), models[1], None, PROMPT)
                assert two.metric("polyrank_generated_tokens_total") == 8
                assert [card.id for card in two.client.models.list()] == ["two"]
                remove = "adapters", "remove", "a", "--url", one.url, "--admin-key", "two-admin"
                assert polyrank.main(remove) == 1
                assert "Ready at" in two.log
                assert two.url in two.log
                command = *COMMAND, "serve", *service("three", models[1]), "--route-prefix", "/one"
                refused = subprocess.run(command, env=head.environment, capture_output=True)
                assert b"one already answers at /one" in refused.stderr
            eventually(lambda: len(head.live.ranks()) == 1)
        finally:
            done.set()
        streaming.result()
        # A caller that times out can still find its request.
        with pytest.raises(openai.APITimeoutError):
            one.complete("a", "x", 500, n=128, timeout=1, extra_headers={"X-Request-Id": "late"})
        eventually(lambda: re.search(r'"request_id": "late".*"status": 499', one.log))
    texts = {"".join(chunk.choices[0].text for chunk in chunks) for chunks in streams}
    assert len(texts) == 1 < len(streams)
    assert_parity(streams[-1], models[0], adapter, PROMPT)


def test_a_users_application_calls_the_handle_and_routes_questions(zoo, head, tmp_path):
    model, folders = zoo.model("llama"), [zoo.adapter("llama", kind) for kind in ("o", "dora")]
    shutil.copytree(folders[0], tmp_path / "adapters" / "pirate")
    arguments = {"model": str(model), "lora_dir": str(tmp_path / "adapters"), "dtype": "float32"}
    arguments |= {
        "cache_memory": "8MiB",
        "state_dir": str(tmp_path / "state"),
        "log_requests": True,
    }
    save_head(embedder := tmp_path / "embedder", model, "FEATURE_EXTRACTION")
    words = json.dumps(arguments), folders[1], embedder, head.live.port, head.live.process.pid
    done = subprocess.run(
        [sys.executable, "-m", "tests.e2e.handle_user", *map(str, words)],
        env=head.environment, cwd=ROOT, capture_output=True, text=True, timeout=600,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    seen = json.loads(re.search("SEEN (.*)", done.stdout)[1])
    assert_parity(Completion.model_validate(seen["whole"]), model, folders[1], [5, 6, 7])
    chunks = [Completion.model_construct(**chunk) for chunk in seen["chunks"]]
    assert_parity(chunks, model, folders[1], [5, 6, 7])
    assert sum(len(chunk.choices[0].token_ids) for chunk in chunks) == 500
    vector = outputs(model, embedder, "FEATURE_EXTRACTION", [5, 6, 7])[-1]
    unit = (vector / vector.norm()).tolist()
    assert seen["vector"]["data"][0]["embedding"] == pytest.approx(unit, abs=TOLERANCE)
    assert "messages" in seen["bad"]
    assert "no model or adapter named 'b'" in seen["unloaded"]
    assert len(re.findall(r'"route": "a Serve handle", "status": 499', done.stderr)) == 2
    assert '"change": "load", "adapter": "b"' in done.stderr
    for question, adapter in ("Ahoy", folders[0]), ("Hello", None):
        expected = 200, greedy_answer(model, adapter, question, 60)
        assert head.live.call(f"/ask?question={question}") == expected


def test_ray_data_pushes_a_dataset_with_an_adapter_column_through_llm(zoo, cluster, tmp_path):
    model, folders = zoo.model("llama"), {None: None}
    for name, kind in ("pirate", "o"), ("json", "dora"):
        folders[name] = shutil.copytree(zoo.adapter("llama", kind), tmp_path / name)
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "dataset.py", model, tmp_path], text=True,
        env=cluster.environment | {"POLYRANK_DTYPE": "float32"}, cwd=cluster.project, timeout=600,
    )  # fmt: skip
    rows = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert len(rows) == 8
    for row in rows:
        if row["adapter"] == "misspelt":
            assert "no model or adapter named 'misspelt'" in row["error"]
        else:
            assert row["answer"] == greedy_answer(
                model, folders[row["adapter"]], row["question"], 24
            )
