"""Images on a real Ray."""

import psutil
import pytest

from tests.e2e.live import eventually, serving
from tests.tiny import save_adapter
from tests.vision import ask, assert_right, data_url, picture, save_vision_model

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
