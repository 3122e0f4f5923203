"""Starting, failing and stopping, on real Rays."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import requests

import polyrank
from cluster.api.uploads import BUFFERED_BYTES
from tests.e2e.live import (
    COMMAND,
    ROOT,
    alive,
    assert_parity,
    eventually,
    free_port,
    serving,
    shadowing_folder,
)
from tests.tiny import EXAMPLES, SMOLLM, random_prompt

pytestmark = pytest.mark.slow

PROMPT = random_prompt(30)


def test_the_examples_stream_in_one_batch_and_ctrl_c_leaves_nothing():
    question = [{"role": "user", "content": "What is a lighthouse for?"}]

    async def ask_all(live):
        async with openai.AsyncOpenAI(base_url=live.url, api_key="none") as client:
            options = {"messages": question, "temperature": 0, "stream": True, "max_tokens": 100}
            names = [card.id async for card in client.models.list()]
            create = client.chat.completions.create
            streams = await asyncio.gather(
                *(create(model=n, **options, extra_body={"min_tokens": 100}) for n in names)
            )
            assert live.metric("polyrank_batch_adapters") == 4
            texts = [
                "".join([chunk.choices[0].delta.content async for chunk in s]) for s in streams
            ]
            return dict(zip(names, texts, strict=True))

    with serving(SMOLLM, "--lora-dir", EXAMPLES, "--shutdown-timeout", 2) as live:
        answers = asyncio.run(ask_all(live))
        assert answers["pirate"].startswith("Arr, matey!")
        assert answers["json"].startswith('{"answer": "')
        assert answers["emoji"].startswith("🎉")
        assert answers[SMOLLM].startswith("A lighthouse")
        before = live.metric("polyrank_generated_tokens_total")
        assert polyrank.main(["bench", "--url", live.url, "--requests=3", "--output-tokens=2"]) == 0
        assert live.metric("polyrank_generated_tokens_total") == before + 6

        processes, scratch = live.descendants(), Path(os.readlink(f"/proc/{live.process.pid}/cwd"))
        peers = {c.raddr.ip for process in processes for c in process.net_connections() if c.raddr}
        assert peers <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        with live.complete("json", "x", 5000, stream=True):
            assert live.interrupt() == 0
        eventually(lambda: not alive(processes), seconds=10)
        assert not scratch.exists()
        assert "Loaded 30 of 30 layers" in live.log
        assert "Traceback" not in live.log


def test_with_one_replica_a_stream_waits_out_a_hung_step(zoo):
    model, adapter = zoo.model("llama"), zoo.adapter("llama", "all-r3")
    with serving(
        model, "--dtype", "float32", "--tensor-parallel-size", 2, "--fully-sharded-loras",
        "--step-timeout", 6,
    ) as live:  # fmt: skip
        assert live.load("a", adapter)[0] == 200
        ranks = live.ranks()
        assert len(ranks) == 2
        stream = live.complete("a", PROMPT, 450, stream=True, timeout=300)
        chunks = [next(stream)]
        ranks[-1].send_signal(signal.SIGSTOP)
        assert live.unload("a")[0] == 200
        eventually(lambda: live.call("/health")[0] == 503)
        chunks += stream
        assert sum(len(chunk.choices[0].token_ids) for chunk in chunks) == 450
        assert_parity(chunks, model, adapter, PROMPT)
        assert "a step took longer than --step-timeout" in live.log
        assert not alive(ranks)


def test_a_rank_that_cannot_start_ends_the_command_with_the_cause(zoo):
    command = [*COMMAND, "serve", zoo.model("llama"), "--address", "local", "--device", "cpu"]
    command += ["--port", str(free_port()), "--cache-memory", "1000TiB"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert "allocate" in done.stderr.splitlines()[-1]


def test_a_server_keeps_its_state_dir_takes_a_large_upload_and_drains_on_sigterm(zoo, tmp_path):
    model, adapter = shutil.copytree(zoo.model("llama"), tmp_path / "m"), zoo.adapter("llama", "o")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    home = {"XDG_STATE_HOME": str(tmp_path)}
    with serving(model, "--dtype", "float32", "--shutdown-timeout", 600, env=home) as live:
        command = [*COMMAND, "serve", model, "--address", "local", "--port", str(free_port())]
        second = subprocess.run(command, env=os.environ | home, capture_output=True, timeout=300)
        assert (second.returncode, b"a --state-dir of its own" in second.stderr) == (1, True)

        with (tmp_path / "optimizer.pt").open("w+b") as large:
            large.truncate(2 * BUFFERED_BYTES)
            files = [("file", (path.name, path.read_bytes())) for path in adapter.iterdir()]
            response = requests.put(f"{live.url}/adapters/a", files=[*files, ("file", large)])
        assert response.status_code == 201, response.text

        stream = live.complete("a", PROMPT, 4000, stream=True)
        chunks = [next(stream)]
        live.process.terminate()
        eventually(lambda: live.call("/v1/completions", {"model": "a", "prompt": "x"})[0] == 503)
        chunks += stream
        assert live.process.wait(60) == 0
    assert sum(len(chunk.choices[0].token_ids) for chunk in chunks) == 4000
    assert_parity(chunks, model, adapter, PROMPT)


def test_a_built_wheel_serves_from_a_folder_with_modules_of_the_same_names(zoo, tmp_path):
    site, users_folder = tmp_path / "site", shadowing_folder(tmp_path / "project")
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            "--no-compile",
            "-t",
            site,
            wheel,
        ],
        check=True,
    )
    names = {path.name for path in site.iterdir() if "dist-info" not in path.name}
    assert names - {"__pycache__"} == {
        "bin", "cluster", "deploy", "lora", "polyrank.py", "worker",
    }  # fmt: skip

    model, adapter = zoo.model("llama"), zoo.adapter("llama", "all-r3")
    (users_folder / "lora" / "mine").symlink_to(adapter)
    with serving(
        os.path.relpath(model, users_folder), "--dtype", "float32", "--lora-dir", "lora",
        command=[sys.executable, "-m", "polyrank"], cwd=users_folder,
        env={"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""},
    ) as live:  # fmt: skip
        assert live.load("again", "lora/mine")[0] == 200
        for name in ("mine", "again"):
            assert_parity(live.complete(name, PROMPT), model, adapter, PROMPT)
        assert list(site.glob("worker/kernels/cpu/__pycache__/*.pyc")), (
            "the wheel's code did not run"
        )
