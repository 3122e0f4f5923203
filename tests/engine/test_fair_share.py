"""Tenants' shares of one scheduler, in seeded simulation. The cluster's are in tests/control."""

import random
from collections import Counter
from itertools import count

import pytest

from tests.engine.fake_ranks import check_conservation
from worker.messages import Adapter, Capacity, Request, SamplingParams
from worker.scheduler.scheduler import Scheduler
from worker.scheduler.step import ModelRunnerOutput


class Load:
    """Closed-loop clients. `tokens` counts each request's prompt and output, as its client sees."""

    def __init__(self, seed, max_num_seqs=16, pages=2000, budget=256, slots=64):
        self.scheduler = Scheduler(Capacity(pages, 1, 1000), max_num_seqs, slots, budget)
        self.draw, self.ids, self.max_num_seqs = random.Random(seed), count(), max_num_seqs
        self.tenants, self.requests, self.open = {}, {}, Counter()
        self.tokens, self.started, self.rows = Counter(), set(), 0

    def add(self, tenant, weight=1, adapters=1, prompt=30, output=30, priority=0):
        draw, name = self.draw, str(next(self.ids))
        adapter = Adapter(f"{tenant}{draw.randrange(adapters)}", "", 2)
        tokens = draw.choices(range(1000), k=draw.randint(prompt // 2 + 1, prompt))
        sampling = SamplingParams(draw.randint(output // 2 + 1, output))
        self.requests[name] = request = Request(
            name, tokens, adapter, sampling, priority, tenant=tenant, weight=weight
        )
        self.open[tenant] += 1
        self.scheduler.add(request)
        return name

    def run(self, steps):
        before = self.tokens.copy()
        for _ in range(steps):
            for tenant, (clients, shape) in self.tenants.items():
                while self.open[tenant] < clients:
                    self.add(tenant, **shape)
            step = self.scheduler.schedule()
            self.rows += sum(chunk.rows for chunk in step.chunks)
            for load in step.loads:
                self.scheduler.on_adapter_loaded(load.adapter.digest, "")
            result = ModelRunnerOutput(tokens={chunk.req_index: 1 for chunk in step.chunks})
            for output in self.scheduler.complete(result) if step.chunks else ():
                request = self.requests[output.id]
                self.tokens[request.tenant] += 1 + len(request.prompt) * (
                    output.id not in self.started
                )
                self.started.add(output.id)
                self.open[request.tenant] -= bool(output.finish)
        check_conservation(self.scheduler, self.max_num_seqs)
        return self.tokens - before


@pytest.mark.parametrize("seed", range(8))
def test_shares_are_within_a_tenth_of_the_weights_whatever_each_brings(seed):
    draw = random.Random(seed)
    # The scarce thing is the batch, the arena, the token budget or the adapters' slots.
    scarce = [{}, {"pages": 80}, {"budget": 32}, {"slots": 6}][seed % 4]
    load, weights = Load(seed, **scarce), {}
    for tenant in "abcd"[: draw.randint(2, 4)]:
        weights[tenant] = draw.choice([1, 1, 2, 5])
        load.tenants[tenant] = draw.choice([20, 60]), {
            "weight": weights[tenant], "adapters": draw.choice([1, 30]),
            "prompt": draw.choice([8, 100]), "output": draw.choice([4, 40]),
            "priority": draw.choice([0, -5]),
        }  # fmt: skip
    load.run(200)
    tokens = load.run(2000)
    for tenant, weight in weights.items():
        assert tokens[tenant] / tokens.total() == pytest.approx(weight / sum(weights.values()), 0.1)
    assert load.rows < 1.1 * load.tokens.total()  # little is computed twice


def test_an_idle_tenants_share_goes_to_the_others_and_is_not_saved_up():
    alone, load = Load(0), Load(0)
    alone.tenants["a"] = load.tenants["a"] = 40, {}
    load.add("b", weight=9)
    assert load.run(1000)["a"] > 0.95 * alone.run(1000)["a"]
    load.tenants["b"] = 40, {}
    tokens = load.run(300)
    assert tokens["b"] == pytest.approx(tokens["a"], 0.2)


@pytest.mark.parametrize("scarce", [{}, {"pages": 300}, {"slots": 4}], ids=str)
def test_a_light_tenant_does_not_wait_for_a_floods_long_answers(scarce):
    load = Load(0, **scarce)
    load.tenants["flood"] = 100, {"adapters": 4, "prompt": 200, "output": 700}
    load.run(40)
    for _ in range(8):
        name = load.add("light", output=4)
        load.run(2)  # one step to load its adapter
        assert name in load.started
        load.run(40)
    assert load.scheduler.stats().preemptions > 0


def test_a_full_queue_turns_away_the_tenant_that_floods_it_with_any_number_of_adapters():
    load = Load(0, max_num_seqs=1)
    for _ in range(30):
        load.add("flood", adapters=1000, priority=-1)
    own = {load.add("light") for _ in range(5)}
    rejected = {output.id for output in load.scheduler.reject_overflow(10)}
    assert (len(rejected), rejected & own) == (25, set())


def test_a_floods_accepted_sequences_do_not_fill_the_queue_for_others():
    load = Load(0, max_num_seqs=1)
    for _ in range(12):
        load.scheduler.sequences[load.add("flood")].accepted = True
    load.add("light")
    assert load.scheduler.reject_overflow(10) == []


def test_a_few_long_answers_that_hold_every_adapters_slot_make_way():
    load = Load(0, slots=4)
    for _ in range(4):
        load.add("flood", adapters=10**6, output=900)
    load.run(10)
    name = load.add("light")
    load.run(2)
    assert name in load.started


def test_nothing_is_preempted_for_an_adapters_slot_that_a_third_tenant_also_holds():
    load = Load(0, max_num_seqs=64, slots=2)
    for index, tenant in enumerate(["third"] * 2 + ["flood"] * 50):
        adapter, sampling = Adapter(str(index % 2), "", 1), SamplingParams(100)
        load.requests[f"r{index}"] = Request(f"r{index}", [1], adapter, sampling, tenant=tenant)
        load.scheduler.add(load.requests[f"r{index}"])
    load.run(10)
    load.add("light")
    load.run(10)
    assert (len(load.scheduler.running), load.scheduler.stats().preemptions) == (52, 0)
