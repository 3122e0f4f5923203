"""The command `polyrank batch`, on a real Ray."""

import subprocess

import pytest
from openai.types import Completion

from tests.api.test_batch import line, read_rows
from tests.e2e.live import COMMAND, assert_parity, eventually
from tests.e2e.nodes import kill_tree
from tests.tiny import random_prompt


@pytest.mark.slow
def test_the_command_resumes_after_a_kill(zoo, tmp_path):
    model, adapters = zoo.model("llama"), {name: zoo.adapter("llama", name) for name in "oq"}
    fields = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    asked = [("oq"[n % 2], random_prompt(10, n)) for n in range(400)]
    (tmp_path / "in").write_text(
        "".join(line(str(n), model=m, prompt=p, **fields) + "\n" for n, (m, p) in enumerate(asked))
    )
    command = [*COMMAND, "batch", model, "-i", "in", "-o", "out", "--address", "local"]
    command += ["--dtype", "float32", "--max-num-seqs", "4", "--cache-memory", "8MiB"]
    command += ["--lora-modules", *(f"{name}={path}" for name, path in adapters.items())]
    output = tmp_path / "out"
    forgetful = subprocess.run(command[:-3], cwd=tmp_path, capture_output=True, text=True)
    assert (forgetful.returncode, "every row failed" in forgetful.stderr) == (1, True)

    with subprocess.Popen(command, cwd=tmp_path) as first:
        eventually(lambda: first.poll() or b'"error":null' in output.read_bytes(), 300)
        kill_tree(first.pid)
    kept = output.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < 399

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert (done.returncode, "400 of 400 rows, 0 errors" in done.stderr) == (0, True), done.stderr
    assert output.read_bytes().startswith(kept)
    rows = read_rows(output)
    assert [row["custom_id"] for row in rows] == list(map(str, range(400)))
    for index in 0, 1, 398, 399:
        (name, prompt), body = asked[index], rows[index]["response"]["body"]
        assert_parity(Completion.model_validate(body), model, adapters[name], prompt)
