"""Whole clusters under seeded random faults. `simulate(seed)` replays one."""

from collections import Counter

import pytest

from cluster.control.messages import OverloadedError
from tests.control.world import POISON, World
from tests.engine.fake_ranks import expected_tokens

SEEDS, GROUPS = 400, 4


def simulate(seed):
    world = World(seed)
    world.every(1, world.misbehave, lambda: world.faulty)
    world.load(40)
    world.run(40)
    world.faulty = False
    for _ in range(200):
        world.run(1)
        if len(world.endings) == len(world.requests) and is_whole(world):
            break
    check_requests(world)
    check_nothing_is_left(world)
    check_placement_settles(world)
    return world


def is_whole(world):
    healthy = {r.id for r in world.replicas if r.core.state == "ready" and not r.stuck}
    return (
        world.controller
        and len(healthy) == world.size
        and all(set(ingress.dispatcher.replicas) == healthy for ingress in world.ingresses)
        and not any(link.cut for ingress in world.ingresses for link in ingress.links.values())
    )


def check_requests(world):
    assert world.endings.keys() == world.requests.keys()
    for name, request in world.requests.items():
        tokens, expected, ending = world.tokens[name], expected_tokens(request), world.endings[name]
        assert tokens == (expected if ending == "answered" else expected[: len(tokens)])
        if isinstance(ending, OverloadedError):
            assert not tokens
            assert world.queue < 1024
        if request.prompt[0] == POISON:
            assert world.poisonings[name] <= (2 if world.poison_raises else 3) + world.seen["cuts"]
        kind = "poison" if request.prompt[0] == POISON else "request"
        world.seen[f"{kind} {ending if isinstance(ending, str) else type(ending).__name__}"] += 1


def check_nothing_is_left(world):
    world.run(3)
    for replica in world.replicas:
        stats = replica.scheduler.stats()
        assert (stats.running, stats.waiting, stats.kv_pages, replica.core.open) == (0, 0, 0, {})
    for ingress in world.ingresses:
        assert not ingress.dispatcher.inflight_requests
        for peer in ingress.dispatcher.replicas.values():
            assert (peer.own.sequences, peer.own.pages, peer.others) == (0, 0, (0, 0))


def check_placement_settles(world):
    world.run(20)
    loads = [replica.scheduler.stats().loads for replica in world.replicas]
    moves = world.controller.placement.moves
    world.run(10)
    assert world.controller.placement.moves == moves
    assert [replica.scheduler.stats().loads for replica in world.replicas] == loads
    resident = {digest for r in world.replicas for digest in r.scheduler.stats().resident}
    assert resident >= {adapter.digest for adapter in world.pinned}
    names = {replica.id for replica in world.replicas}
    for ingress in world.ingresses:
        routes = ingress.dispatcher.routes
        assert all(names >= set(own) for own in routes.values())
        assert all(routes.get(adapter.digest) for adapter in world.pinned)
        world.seen["routes"] += len(routes)


@pytest.mark.parametrize("group", range(GROUPS))
def test_simulation(group):
    seen = Counter()
    for seed in range(group, SEEDS, GROUPS):
        print("seed", seed)
        seen += simulate(seed).seen
    print(seen)
    events = (
        "request answered", "request hung up", "request OverloadedError", "resumed streams",
        "poison UnavailableError", "stale orders", "stale views", "drains", "routes",
    )  # fmt: skip
    assert all(seen[event] > 5 for event in events)


def test_one_fault_at_a_time_fails_no_request():
    for seed in range(60):
        print("seed", seed)
        world = World(seed, queues=[1024])
        world.faulty = False
        for fault in "kill", "hang", "silence", "drain", "cut", "controller":
            world.rates = {fault: 1}
            world.load(8)
            world.run(5)
            world.misbehave()
            while len(world.endings) < len(world.requests) or not is_whole(world):
                world.run(3)
                assert world.now < 1000
        check_requests(world)
        assert set(world.endings.values()) == {"answered"}
