"""The scripts in `examples`, on SmolLM2."""

import re
import subprocess
import sys

import pytest

from tests.api.rayless import serving_without_ray
from tests.e2e.live import ROOT
from tests.tiny import EXAMPLES, SMOLLM


@pytest.mark.slow
def test_the_loop_samples_scores_and_uploads_through_one_server(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside other tests, more threads only wait
    settings = {"served_model_name": SMOLLM, "dtype": "auto", "cache_memory": "256MiB"}
    with serving_without_ray(SMOLLM, lora_dir=EXAMPLES, **settings) as live:
        command = [sys.executable, ROOT / "examples" / "loop.py", live.url.removesuffix("/v1")]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        cards = live.client.get("/adapters", cast_to=object)["data"]
    digests, rewards = zip(*re.findall(r"\((\w+)\): mean reward (\S+)", printed), strict=True)
    assert len(set(digests)) == 3
    assert all(0 < float(reward) < 1 for reward in rewards)
    assert {card["name"]: card["digest"][:12] for card in cards}["policy"] == digests[-1]
