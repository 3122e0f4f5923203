"""`polyrank bench` beside its peers, on a tiny model."""

import json

import psutil
import pytest

import polyrank
from deploy.bench import comparison
from deploy.bench.peft_batch import MixedBatch
from deploy.bench.traffic import Traffic


@pytest.mark.slow
def test_every_case_runs_and_no_ray_runs_beside_a_peer(zoo, tmp_path, monkeypatch, capfd):
    def raylets():
        children = psutil.Process().children(recursive=True)
        return {
            p.pid
            for p in psutil.process_iter(["name"])
            if p.info["name"] == "raylet" and p in children
        }

    def watched(*arguments):
        beside.append(raylets())
        return run(*arguments)

    before, beside, run = raylets(), [], MixedBatch.run
    monkeypatch.setattr(MixedBatch, "run", watched)
    for name in comparison.WORKLOADS:
        monkeypatch.setitem(comparison.WORKLOADS, name, Traffic(4, 2, output_tokens=3))
    output, plot = tmp_path / "figures.json", tmp_path / "plot.svg"
    flags = "--model", zoo.model("llama"), "--rounds", 2, "--json", output, "--plot", plot
    assert polyrank.main(["bench", *map(str, flags)]) == 0
    assert beside == [before] * 3  # the warm-up and two rounds
    figures = json.loads(output.read_text())
    rates = figures["tokens_per_second"]
    assert {key: len(own) for key, own in rates.items()} == dict.fromkeys(
        ("engine", "adapters", "base", "single", "peft"), 2
    )
    ratios = [ours / theirs for ours, theirs in zip(rates["adapters"], rates["peft"], strict=True)]
    assert figures["polyrank_over"]["peft"] == pytest.approx(sum(ratios) / 2)
    assert "PEFT" in capfd.readouterr().out
    assert plot.read_text().startswith("<?xml")
