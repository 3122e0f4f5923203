"""Tenants' shares and limits across a simulated cluster's replicas and ingresses."""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack

import pytest

from cluster.control.messages import SILENCE_S, RateLimitError
from cluster.control.rate_limits import LimitReport, RateLimiter
from cluster.control.traffic import REPORTED_ADAPTERS, TrafficMeter
from cluster.generation.admission import Admission
from cluster.tenants import Tenant
from tests.control.world import World
from worker.messages import Request, SamplingParams


@pytest.mark.parametrize("seed", range(4))
def test_shares_of_a_cluster_are_within_a_tenth_of_the_weights(seed):
    world, weights, names = World(seed, queues=[1024]), {"a": 1, "b": 3, "c": 2}, {}
    world.faulty, draw, seats = False, world.draw, world.size * world.max_num_seqs
    adapters = {"a": world.adapters, "b": world.adapters[:1], "c": [None]}
    clients = {"a": 8 * seats, "b": 3 * seats, "c": 4 * seats}

    def refill():
        counts = Counter(names[name] for name in names.keys() - world.endings.keys())
        for tenant, weight in weights.items():
            for _ in range(clients[tenant] - counts[tenant]):
                names[name := str(len(names))] = tenant
                prompt, sampling = draw.choices(range(40), k=10), SamplingParams(draw.randint(2, 8))
                adapter = draw.choice(adapters[tenant])
                request = Request(name, prompt, adapter, sampling, tenant=tenant, weight=weight)
                draw.choice(world.ingresses).dispatcher.submit(request)

    world.run(5)
    world.every(0.5, refill, lambda: True)
    world.run(20)
    earlier = set(world.endings)
    world.run(120)
    tokens = Counter()
    for name in world.endings.keys() - earlier:
        tokens[names[name]] += 10 + len(world.tokens[name])
    for tenant, weight in weights.items():
        assert tokens[tenant] / tokens.total() == pytest.approx(weight / 6, 0.1)


@pytest.mark.parametrize("seed", range(20))
def test_tokens_a_minute_hold_over_any_ingresses(seed):
    draw, limiter, tenant, total = random.Random(seed), RateLimiter(), Tenant("t", 1, None, 600), 0
    retry_at = None
    for now in range(600):
        report = LimitReport(str(draw.randrange(3)), {}, {}, [(tenant, 30)])
        (refusal,) = limiter.decide(report, now)
        if refusal:
            assert retry_at is None or now < retry_at
            retry_at = now + refusal.retry_after_s
        else:
            output, retry_at = draw.randint(1, 50), None
            limiter.decide(LimitReport(report.ingress, {}, {tenant: output}, []), now)
            total += 30 + output
    assert total == pytest.approx(600 * 11, abs=80)  # ten minutes, and the full bucket at first


def test_a_dead_ingress_frees_its_requests_and_a_new_limiter_learns_the_open_ones():
    limiter, tenant = RateLimiter(), Tenant("t", max_concurrency=2)
    limiter.decide(LimitReport("dead", {"t": 2}, {}, []), 0)
    ask = LimitReport("alive", {}, {}, [(tenant, 0)])
    assert "max_concurrency is 2" in limiter.decide(ask, 1)[0].cause
    assert limiter.decide(ask, SILENCE_S + 1) == [None]


@pytest.mark.parametrize("is_up", [True, False])
def test_concurrency_holds_across_ingresses_with_or_without_the_controller(is_up):
    draw, limiter, tenant = random.Random(0), RateLimiter(), Tenant("t", max_concurrency=6)
    seen, running = Counter(), set()

    async def ask_shared(report):
        await asyncio.sleep(draw.random() / 500)
        verdicts = limiter.decide(report, 0) if is_up else None
        await asyncio.sleep(draw.random() / 500)
        return verdicts

    async def request(ingress, seconds):
        with ExitStack() as held:
            await ingress.open(tenant, held)
            running.add(held)
            held.callback(running.remove, held)
            seen[len(running)] += 1
            await asyncio.sleep(seconds)

    async def main():
        ingresses = [Admission(ask_shared, 3) for _ in range(3)]
        calls = (request(draw.choice(ingresses), draw.random() / 20) for _ in range(100))
        impatient = (asyncio.wait_for(call, draw.choice([0.001, 0.003, 9])) for call in calls)
        ends = await asyncio.gather(*impatient, return_exceptions=True)
        assert {type(end) for end in ends} == {type(None), TimeoutError, RateLimitError}
        await asyncio.sleep(0.2)
        # No place has leaked, so all six are free again.
        await asyncio.gather(*(request(ingress, 0.3) for ingress in ingresses * 2))

    asyncio.run(main())
    assert max(seen) == 6


def test_an_ingress_that_took_more_than_its_part_does_not_lock_the_tenant_out_later():
    tenant, answers = Tenant("t", tokens_per_minute=600), iter([True, True, False])

    async def ask_shared(report):
        return [None] * len(report.asks) if next(answers) else None

    async def main():
        ingress = Admission(ask_shared, 2)
        await ingress.take_prompts(tenant, 10)
        ingress.spend(tenant, 10_000)
        await ingress.take_prompts(tenant, 10)
        with pytest.raises(RateLimitError) as refused:
            await ingress.take_prompts(tenant, 300)
        assert refused.value.retry_after_s <= 60

    asyncio.run(main())


def test_one_tenants_traffic_does_not_crowd_out_anothers():
    meter = TrafficMeter()
    for _ in range(300):
        meter.tick()
        meter.add({("big", str(index)): 100 + index for index in range(50)} | {("small", "x"): 2})
    assert len(rates := meter.busiest()) == REPORTED_ADAPTERS + 1
    assert (rates["small", "x"], rates["big", "49"]) == pytest.approx((2, 149), 0.01)
