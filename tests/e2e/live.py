"""A real `polyrank serve`, on a real Ray, for tests."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import openai
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.tiny import TOLERANCE, reference_logprobs

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, str(ROOT / "polyrank.py")]
KEY = "test-key"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not come true in time"
        time.sleep(0.05)
    return result


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def shadowing_folder(folder):
    """A user's project, whose modules have the names of our packages."""
    (folder / "lora").mkdir(parents=True)
    for name in ("worker.py", "deploy.py", "cluster.py", "lora/__init__.py"):
        (folder / name).write_text("raise SystemExit('a module of the user was imported')\n")
    return folder


class Live:
    def __init__(self, process, port, log, prefix=""):
        self.process, self.port, self._log, self._prefix = process, port, log, prefix
        self.url = f"http://127.0.0.1:{port}{prefix}/v1"
        self.client = openai.OpenAI(base_url=self.url, api_key=KEY, max_retries=0, timeout=120)

    @property
    def log(self):
        return Path(self._log).read_text()

    def call(self, path, body=None, method=None):
        """The status and text of a raw request."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        try:
            connection.request(
                method or ("POST" if data else "GET"),
                self._prefix + path,
                data,
                HEADERS,
            )
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def abandoned(self, path, body):
        """Send a request, read nothing, and hang up at the end of the `with` block."""
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", path, json.dumps(body), HEADERS)
        return closing(connection)

    def healthy(self):
        assert self.process.poll() is None, self.log
        with suppress(OSError):
            return self.call("/health")[0] == 200

    def metric(self, name):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return sum(
            sample.value for family in families for sample in family.samples if sample.name == name
        )

    def cluster(self):
        return json.loads(self.call("/v1/cluster")[1])

    def ready_replicas(self):
        return [replica for replica in self.cluster()["replicas"] if replica["state"] == "ready"]

    def load(self, name, path, **fields):
        return self.call(
            "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)} | fields
        )

    def unload(self, name):
        return self.call("/v1/unload_lora_adapter", {"lora_name": name})

    def complete(self, model, prompt, max_tokens=8, extra=(), **fields):
        """Greedy, of a known length, and with the token ids and their log-probabilities."""
        extra = {"ignore_eos": True, "return_token_ids": True} | dict(extra)
        fields = {"temperature": 0, "logprobs": 0} | fields
        return self.client.completions.create(
            model=model, prompt=prompt, max_tokens=max_tokens, extra_body=extra, **fields
        )

    def replica_of(self, model, prompt, max_tokens=8):
        raw = self.client.completions.with_raw_response.create(
            model=model, prompt=prompt, max_tokens=max_tokens, extra_body={"ignore_eos": True}
        )
        return raw.headers["x-polyrank-replica"]

    def descendants(self, root=None):
        return psutil.Process(root or self.process.pid).children(recursive=True)

    def ranks(self, root=None):
        return [p for p in alive(self.descendants(root)) if "RankActor" in "".join(p.cmdline())]

    def interrupt(self):
        """As Ctrl-C does, to the whole foreground process group."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)


@contextmanager
def serving(*arguments, command=COMMAND, cwd=ROOT, env=(), port=None, prefix=""):
    port = port or free_port()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "POLYRANK_"))}
    with tempfile.NamedTemporaryFile("w") as log, tempfile.TemporaryDirectory() as state_home:
        environment["XDG_STATE_HOME"] = state_home
        process = subprocess.Popen(
            [*command, "serve", *map(str, arguments), "--port", str(port), "--device", "cpu"],
            stdout=log, stderr=log, cwd=cwd, env=environment | dict(env), start_new_session=True,
        )  # fmt: skip
        live = Live(process, port, log.name, prefix)
        try:
            eventually(lambda: live.healthy() and "Ready at" in live.log, seconds=600)
            yield live
        finally:
            live.client.close()
            process.terminate()
            process.wait(60)
            print(live.log)


def assert_parity(responses, model, adapter, prompt):
    """A completion, or a stream's chunks, from `Live.complete` against transformers + PEFT."""
    choices = [
        response.choices[0]
        for response in (responses if isinstance(responses, list) else [responses])
    ]
    tokens = [token for choice in choices for token in choice.token_ids]
    found = torch.tensor([value for choice in choices for value in choice.logprobs.token_logprobs])
    expected = reference_logprobs(model, adapter, prompt + tokens)[-len(tokens) :]
    assert (found - expected[range(len(tokens)), tokens]).abs().max() < TOLERANCE
    assert (found - expected.max(1).values).abs().max() < TOLERANCE
