"""The placement benchmark, at a small size."""

import pytest

from benchmarks.placement import reality, scale
from benchmarks.placement.costs import Costs

COSTS = Costs(0.02, 0.003, 0.003, 4e-5, 1e-5, 0.05, 0.002, (14, 27, 53, 106), 0)
SMALL = scale.Scenario(COSTS, 20, replicas=4, pages=1500, adapters=200, warm_up_s=40, measured_s=80)


def test_a_lone_request_takes_what_its_costs_add_up_to():
    free = Costs(0.02, 0, 0, 0, 0, 0, 0, (1,), 0)
    alone = scale.Scenario(free, 20, replicas=64, adapters=5, warm_up_s=0, measured_s=3000)
    least_loaded = next(scale.policies())
    assert scale.simulate(alone, least_loaded, 0.2).p99_s == pytest.approx(0.02 * 96, abs=0.021)


def test_every_policy_runs_and_ours_saves_loads():
    first_of_each = {policy.name: policy for policy in reversed(list(scale.policies()))}
    loads = {name: scale.simulate(SMALL, own, 5).loads for name, own in first_of_each.items()}
    assert len(loads) == 4
    assert loads[scale.OURS] < 0.6 * loads["Least loaded"]
    assert loads[scale.OURS] < loads["Bounded-load hashing"]


def test_the_search_ends_just_within_the_bound():
    policy = next(scale.policies())
    found = scale.highest_rate(SMALL, policy, None)
    assert found.p99_s <= 20 < scale.simulate(SMALL, policy, 1.05 * found.rate).p99_s


def test_the_prediction_for_two_replicas():
    ours, blind = (reality.predict(COSTS, routing) for routing in ("placement", "least-loaded"))
    assert ours.loads < blind.loads
    assert ours.tokens_per_second > blind.tokens_per_second
