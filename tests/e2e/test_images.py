"""Images on a real Ray."""

import json
import subprocess

import psutil
import pytest
from openai.types.chat import ChatCompletion

from tests.api.test_batch import read_rows
from tests.e2e.live import COMMAND, eventually, serving
from tests.tiny import save_adapter
from tests.vision import ASK, ask, assert_right, chat, data_url, picture, save_vision_model

pytestmark = pytest.mark.slow

FILE = picture(0)
FLAGS = "--dtype", "float32", "--cache-memory", "8MiB"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"), "qwen3.5")


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), model)


def test_a_stream_with_an_image_outlives_its_replica(model, adapter):
    with serving(model, *FLAGS, "--replicas", 2, "--lora-modules", f"a={adapter}") as live:
        eventually(lambda: len(live.ready_replicas()) == 2)
        ranks = {own["id"]: psutil.Process(own["ranks"][0]["pid"]) for own in live.ready_replicas()}
        whole = ask(live.client, "a", data_url(FILE), max_tokens=300)
        assert_right(whole, model, adapter, [FILE])
        stream = ask(live.client, "a", data_url(FILE), max_tokens=300, stream=True)
        ranks[stream.response.headers["x-polyrank-replica"]].kill()
        tokens = [token for chunk in stream for token in getattr(chunk.choices[0], "token_ids", [])]
        assert tokens == whole.choices[0].token_ids
        assert live.cluster()["ingress"]["failovers"] == 1


def test_a_batch_reads_images_from_the_media_path(model, adapter, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    body = {"model": "a", "messages": chat((tmp_path / "a.png").as_uri())} | ASK
    body |= body.pop("extra_body")
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    command = [*COMMAND, "batch", model, "-i", "in", "-o", "out", "--address", "local", *FLAGS]
    command += ["--lora-modules", f"a={adapter}", "--allowed-local-media-path", "."]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    (row,) = read_rows(tmp_path / "out")
    assert_right(ChatCompletion.model_validate(row["response"]["body"]), model, adapter, [FILE])
