"""The controller's decisions, from made-up heartbeats."""

import random
from collections import Counter

import pytest

from cluster.control.controller import PlacementController
from cluster.control.messages import Heartbeat, ReplicaInfo, Usage
from cluster.control.replica_core import ReplicaCore
from worker.distributed.link import Address
from worker.messages import Adapter, AdapterAssignment, Capacity, SchedulerStats


class Cluster:
    """Replicas that warm whatever they are told to, after `lag` rounds."""

    def __init__(self, size, adapters, seed=0, pages=1000, lag=1):
        self.controller, self.draw, self.lag = PlacementController(), random.Random(seed), lag
        self.adapters, self.pinned, self.routes = adapters, [], {}
        self.replicas, self.states, self.holds, self.ages = {}, {}, {}, {}
        for _ in range(size):
            self.join(pages)

    def join(self, pages=1000):
        name = f"r{len(self.replicas)}"
        self.replicas[name] = ReplicaInfo(
            name, "", Address("", 0, b""), 0, (), Capacity(pages, 1, 99)
        )
        self.states[name] = "ready"
        self.holds[name] = AdapterAssignment()
        self.ages[name] = Counter()
        return name

    def resident(self, name):
        return frozenset(digest for digest, age in self.ages[name].items() if age > self.lag)

    def run(self, rounds, weights, rate=50):
        for _ in range(rounds):
            usage = {name: {} for name in self.replicas}
            ready = [name for name, state in self.states.items() if state == "ready"]
            count = sum(self.draw.random() < 0.1 for _ in range(round(rate * 10)))
            for adapter in self.draw.choices(self.adapters, weights, k=count):
                holders = [name for name in ready if adapter.digest in self.resident(name)]
                name = self.draw.choice(self.routes.get(adapter.digest) or holders or ready)
                self.ages[name][adapter.digest] += self.lag + 1
                used = usage[name].setdefault(adapter, Usage())
                used.requests += 1
                used.tokens += self.draw.randint(20, 100)
            for name, info in self.replicas.items():
                self.ages[name].update(adapter.digest for adapter in self.holds[name].adapters)
                stats = SchedulerStats(0, 0, 1000, 0, 0, 0, 0, 0, self.resident(name))
                beat = Heartbeat(info, self.states[name], stats, self.holds[name], usage[name], 0)
                self.holds[name] = self.controller.heartbeat(beat).assignment
            self.controller.tick()
            if (routes := self.controller.routing_table(0, self.pinned).routes) is not None:
                self.routes = routes
            for digest, names in self.routes.items():
                assert all(digest in self.resident(name) for name in names), "a route is cold"

    def loads(self, weights):
        loads = dict.fromkeys(self.replicas, 0)
        for adapter, weight in zip(self.adapters, weights, strict=True):
            for name in self.routes[adapter.digest]:
                loads[name] += weight / len(self.routes[adapter.digest]) / sum(weights)
        return [load * len(loads) for load in loads.values()]


def adapters(count, sizes=(10,)):
    return [Adapter(str(index), "", sizes[index % len(sizes)]) for index in range(count)]


@pytest.mark.parametrize("seed", range(12))
def test_steady_demand_moves_nothing(seed):
    draw = random.Random(seed)
    size, count = draw.choice([2, 4, 8]), draw.choice([16, 40])
    skew, rate = draw.choice([0, 1]), draw.choice([3, 30])
    weights = [rank**-skew for rank in range(1, count + 1)]
    cluster = Cluster(size, adapters(count, (5, 10, 20)), seed)
    cluster.run(240, weights, rate * size)
    moves = cluster.controller.placement.moves
    cluster.run(200, weights, rate * size)
    assert cluster.controller.placement.moves == moves
    assert max(cluster.loads(weights)) < 1.5


def test_evenly_used_adapters_get_one_copy_each():
    cluster = Cluster(4, adapters(32))
    cluster.run(60, [1] * 32, rate=200)
    assert {len(names) for names in cluster.routes.values()} == {1}
    assert max(cluster.loads([1] * 32)) <= 1.25


def test_a_hot_adapter_spreads_within_seconds_and_shrinks_when_it_cools():
    cluster, even = Cluster(4, adapters(32)), [1] * 32
    cluster.run(60, even)
    cluster.run(10, [1] + [0] * 31)
    assert len(cluster.routes["0"]) == 4
    cluster.run(60, even)
    assert len(cluster.routes["0"]) == 1


def test_a_trickle_is_not_spread_over_the_cluster_though_it_is_all_the_work():
    cluster = Cluster(8, adapters(1))
    cluster.run(100, [1], rate=0.1)
    assert len(cluster.routes["0"]) <= 2


def test_a_new_replica_takes_the_most_load_for_the_fewest_bytes():
    cluster, even = Cluster(1, adapters(16, (5, 40)), lag=3), [1] * 16
    cluster.run(60, even)
    new = cluster.join()
    cluster.run(2, even)
    assert cluster.holds[new].adapters
    assert all(names == ("r0",) for names in cluster.routes.values())  # until they are warm
    cluster.run(30, even)
    assert max(cluster.loads(even)) <= 1.25
    assert {adapter.pages for adapter in cluster.holds[new].adapters} == {5}


def test_a_leaving_replica_keeps_its_adapters_until_they_are_warm_elsewhere():
    cluster, even = Cluster(3, adapters(18), lag=3), [1] * 18
    cluster.run(60, even)
    own = {digest for digest, names in cluster.routes.items() if "r2" in names}
    cluster.states["r2"] = "leaving"
    cluster.run(2, even)
    assert any(cluster.routes[digest] == ("r2",) for digest in own)
    cluster.run(5, even)
    assert cluster.holds["r2"] == AdapterAssignment()
    assert len(cluster.routes) == 18
    assert not any("r2" in names for names in cluster.routes.values())


def test_a_new_controller_carries_on_the_plan():
    cluster, weights = Cluster(4, adapters(32)), [12] + [1] * 31
    cluster.run(90, weights)
    before, cluster.controller = cluster.routes, PlacementController()
    cluster.run(20, weights)
    assert {d: set(names) for d, names in cluster.routes.items()} == {
        d: set(names) for d, names in before.items()
    }


def test_a_small_arena_is_planned_for_the_adapters_most_worth_it_and_the_pinned():
    cluster, weights = Cluster(1, adapters(21), pages=100), [20] * 5 + [1] * 15 + [0]
    cluster.pinned = cluster.adapters[-1:]
    cluster.run(60, weights)
    assert {adapter.digest for adapter in cluster.holds["r0"].adapters} == {*"01234", "20"}
    assert cluster.holds["r0"].pinned == {"20"}
    cluster.pinned = None  # as from a new ingress, which has not read the pins yet
    cluster.run(3, weights)
    assert cluster.holds["r0"].pinned == {"20"}


def test_of_replicas_that_stop_together_the_last_stays_for_its_ingress():
    controller, cores = PlacementController(), []
    for info in Cluster(2, []).replicas.values():
        cores.append(ReplicaCore(info, SchedulerStats(0, 0, 9, 0, 0, 0, 0, 0, frozenset()), id))
        cores[-1].connect("ingress")
    for state in "ready", "ready", "leaving":
        for core in cores:
            core.state = state
            core.apply(controller.heartbeat(core.heartbeat()))
    assert [core.is_needed for core in cores] == [False, True]
    cores[1].disconnect("ingress")
    assert not cores[1].is_needed
