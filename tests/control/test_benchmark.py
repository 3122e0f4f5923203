"""The placement benchmark, at a small size."""

from dataclasses import replace

import pytest

from benchmarks.placement import reality, scale
from benchmarks.placement.ablation import RULES, ablate
from benchmarks.placement.costs import Costs
from benchmarks.placement.hardware import LLAMA_8B
from benchmarks.placement.replica import Machine
from benchmarks.placement.workload import P_8B, pooled

COSTS = Costs(0.02, 0.003, 0.003, 4e-5, 1e-5, 0.05, 0.002, (14, 27, 53, 106), 0)
SMALL = replace(P_8B, replicas=4, adapters=100, warm_up=300, measured=600, tokens=(8, 64), p99_s=2)


def test_a_lone_request_takes_what_its_costs_add_up_to():
    free = Machine(Costs(0.02, 0, 0, 0, 0, 0, 0, (1,), 0), 1000)
    alone = replace(SMALL, machine=free, adapters=5, tokens=(50, 50), warm_up=1, measured=40)
    outcome = scale.simulate(alone, scale.LEAST_LOADED, 0.02)
    assert outcome.p99_s == pytest.approx(0.02 * 50, abs=0.021)


def test_a_gpu_step_costs_the_floor_of_workload_g():
    """5.7 ms for 32 sequences of 512 tokens, and 6.6 ms with 32 adapters of rank 16."""
    pages = LLAMA_8B.pages_by_rank[1]
    assert pages == 40
    for adapters, seconds in (0, 5.7e-3), (32, 6.6e-3):
        step = LLAMA_8B.of_step(32, 0, adapters * pages, 0, 32 * 512)
        assert step == pytest.approx(seconds, rel=0.01)


def test_every_policy_runs_and_ours_saves_loads_and_prefills():
    patient = replace(SMALL, p99_s=20)
    blind, *others = (scale.simulate(patient, tunings[0], 40) for tunings in scale.RIVALS)
    ours = scale.simulate(patient, scale.OURS, 40)
    assert all(outcome.p99_s <= 20 for outcome in others)
    assert ours.loads < 0.6 * blind.loads
    assert ours.cached > blind.cached


def test_the_search_ends_just_within_the_limit_and_below_the_pooled_rate():
    found = scale.highest_rate(SMALL, scale.OURS, 100)
    assert found.p99_s <= 2 < scale.simulate(SMALL, scale.OURS, 1.2 * found.rate).p99_s
    assert scale.simulate(pooled(SMALL, True), scale.LEAST_LOADED, found.rate).p99_s < found.p99_s


def test_the_ablation_finds_every_rule():
    outcomes = dict(ablate(replace(SMALL, warm_up=100, measured=200, p99_s=20), 40))
    assert outcomes.keys() == RULES.keys()
    assert outcomes["Nothing"] != outcomes["Adapters in the batch"]


def test_the_prediction_for_two_replicas():
    ours, blind = (reality.predict(COSTS, routing) for routing in ("placement", "least-loaded"))
    assert ours.loads < blind.loads
    assert ours.tokens_per_second > blind.tokens_per_second
