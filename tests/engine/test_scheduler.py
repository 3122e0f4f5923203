"""The production scheduler against a model of the ranks, under seeded random load and faults."""

import random
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from itertools import chain

import pytest

from benchmarks.real_models import real_config
from tests.engine.fake_ranks import (
    STOP,
    FakeRanks,
    check_conservation,
    expected_states,
    expected_tokens,
    features_of,
    noisy_oracle,
)
from worker.config import EngineConfig
from worker.messages import (
    Adapter,
    AdapterAssignment,
    Capacity,
    Image,
    KVGroup,
    PoolingParams,
    Request,
    SamplingParams,
    SpeculationCosts,
)
from worker.models.families import spec_of
from worker.rank_plan import RankPlan
from worker.scheduler.admission import MAX_OVERTAKEN_STEPS
from worker.scheduler.drafter import Drafter
from worker.scheduler.queue import PRIORITY_TURNS
from worker.scheduler.scheduler import Scheduler
from worker.scheduler.step import ModelRunnerOutput


class Simulation:
    def __init__(self, seed, speculation):
        self.draw = draw = random.Random(seed)
        window = draw.choice([1, 2, 16, 17, 25, 40])
        groups = draw.choice([
            (KVGroup(),), (KVGroup(16, window),), (KVGroup(16, window), KVGroup(48)),
            (KVGroup(32), KVGroup(32, window)),
        ])  # fmt: skip
        self.image_size, self.uncut = draw.choice([(0, 0), (0, 0), (20, 0), (20, 20), (3, 3)])
        groups = tuple(group._replace(image_tokens=self.uncut) for group in groups)
        self.image_budget, self.encoding = draw.choice([0, 30, 1000]), deque()
        self.capacity = Capacity(
            draw.randint(6, 60), 1, 120, state_pages=draw.choice([0, 1, 1, 1, 3]), kv_groups=groups,
            long_rope_after=draw.choice([0, 0, 0, 32, 50]),
        )  # fmt: skip
        most = self.capacity.pages - self.capacity.sequence_pages(2)
        self.max_num_seqs, self.budget = draw.randint(1, 12), draw.choice([3, 7, 16, 50, 300])
        self.scheduler = Scheduler(
            self.capacity, self.max_num_seqs, draw.randint(1, 8), self.budget, self.image_budget,
            speculation,
        )  # fmt: skip
        self.depth = draw.randint(0, 1)
        self.rates = {name: draw.choice([0, 0.02, 0.2]) for name in ("abort", "bad load", "plan")}
        sizes = [draw.randint(1, self.capacity.pages // draw.randint(1, 6)) for _ in range(10)]
        self.adapters = [None] + [
            Adapter(str(i), "", min(n, most), adapts_tower=i % 2 == 0) for i, n in enumerate(sizes)
        ]
        self.spans = [(at, at + draw.randint(1, self.image_size or 1)) for at in (0, 20, 45)]
        self.stems = [draw.choices(range(40), k=80) for _ in range(3)]
        self.ranks, self.in_flight = FakeRanks(groups), deque()
        self.requests, self.updates, self.aborted = {}, {}, set()
        self.tenants = [("", 1)] if seed % 2 else [("a", 0.1), ("b", 1), ("c", 10)]

    def arrive(self):
        draw = self.draw
        adapter = draw.choice(self.adapters[: draw.choice([2, 11])])
        room = self.capacity.room(adapter)
        prompt = [*draw.choice(self.stems)[: draw.randint(0, 80)], draw.randrange(40)][: room - 1]
        sampling = SamplingParams(
            max_tokens=draw.randint(1, room - len(prompt)),
            stop_tokens=frozenset([STOP]),
            prompt_logprobs=draw.choice([None, None, 0]),
        )
        images = tuple(
            Image(f"{draw.random() < 0.2} {end - start}", b"", start, end, 1, end - start)
            for start, end in self.spans
            if self.image_size and end <= len(prompt) and draw.random() < 0.9
        )
        priority = draw.choice([0, 0, 0, -1, 1])
        request = Request(
            str(len(self.requests)), prompt, adapter, sampling, priority, images=images
        )
        tenant, weight = draw.choice(self.tenants)
        request = replace(request, tenant=tenant, weight=weight)
        if draw.random() < 0.15:
            first = draw.choice([0, len(prompt) - 1, draw.randrange(len(prompt))])
            pooling = PoolingParams(range(first, draw.randint(first + 1, len(prompt))))
            request = replace(request, sampling=SamplingParams(), pooling=pooling)
        self.requests[request.id], self.updates[request.id] = request, []
        self.scheduler.add(request)

    def tick(self, faults):
        draw, scheduler, updates = self.draw, self.scheduler, []
        if faults and scheduler.sequences and draw.random() < self.rates["abort"]:
            self.aborted.add(victim := draw.choice(list(scheduler.sequences)))
            scheduler.abort(victim)
        if faults and draw.random() < self.rates["plan"] / 10:
            scheduler.pages.withdraw_all()
        if faults and draw.random() < self.rates["plan"]:
            planned = draw.sample(self.adapters[1:], draw.randint(0, 5))
            scheduler.adapters.assign(
                AdapterAssignment(tuple(planned), frozenset(a.digest for a in planned[:1]))
            )
        for digest in [digest for digest in self.ranks.loading if draw.random() < 0.3]:
            del self.ranks.loading[digest]
            updates += scheduler.on_adapter_loaded(
                digest, "bad" * (faults and draw.random() < self.rates["bad load"])
            )
        while self.encoding and draw.random() < 0.4:
            entry = self.encoding.popleft()
            error = "bad" * (faults and draw.random() < self.rates["bad load"])
            features = features_of(entry.image, entry.adapter) if entry.users else None
            updates += scheduler.on_image_encoded(entry, None if error else features, error)
        step = scheduler.schedule()
        self.encoding += step.to_encode
        assert sum(chunk.rows for chunk in step.chunks) <= self.budget + max(0, self.uncut - 1)
        assert scheduler.images.cache.held <= max(self.image_budget, 3 * self.image_size)
        # The engine sleeps after an empty step, so something must be due that will wake it.
        due = self.in_flight or self.ranks.loading or self.encoding
        assert step or due or not scheduler.sequences
        outcome = self.ranks.run(step)
        self.in_flight += [outcome] * bool(step.chunks)
        while len(self.in_flight) > self.depth * bool(step.chunks and not step.has_drafts):
            updates += scheduler.complete(self.in_flight.popleft())
        for update in updates:
            assert update.id not in self.aborted
            self.updates[update.id].append(update)
        check_conservation(scheduler, self.max_num_seqs)


def simulate(seed, speculation, monkeypatch):
    simulation = Simulation(seed, speculation)
    truth = partial(expected_tokens, long_rope_after=simulation.capacity.long_rope_after)
    monkeypatch.setattr(Drafter, "propose", noisy_oracle(truth, random.Random(seed)))
    load = simulation.draw.choice([0.05, 0.3])
    for _ in range(150):
        if simulation.draw.random() < load:
            simulation.arrive()
        simulation.tick(faults=True)
    for _ in range(20_000):
        if not simulation.scheduler.sequences:
            break
        simulation.tick(faults=False)
    return simulation


@pytest.mark.parametrize("speculation", [None, SpeculationCosts(50, 40)], ids=["plain", "drafts"])
def test_simulation(speculation, monkeypatch):
    seen = Counter()
    for seed in range(350):
        print("seed", seed)
        simulation = simulate(seed, speculation, monkeypatch)
        assert simulation.scheduler.stats().kv_pages == len(simulation.scheduler.sequences) == 0
        assert simulation.scheduler.images.cache.held <= simulation.image_budget
        if speculation:
            drafted, accepted = simulation.scheduler.stats().drafts
            seen.update(accepted=accepted, rejected=drafted - accepted)
        seen["preemptions"] += simulation.scheduler.stats().preemptions
        for name, updates in simulation.updates.items():
            request, endings = simulation.requests[name], [u.finish for u in updates if u.finish]
            if request.pooling and endings == ["stop"]:
                ((*chunks,),) = (update.pooled for update in updates)
                states = expected_states(request, simulation.capacity.long_rope_after)
                assert list(chain(*chunks)) == states
                seen["pooled in chunks"] += len(chunks) > 1
                continue
            tokens = [u.token for u in updates if not u.error]
            expected = expected_tokens(request, limit := simulation.capacity.long_rope_after)
            assert len(endings) == (name not in simulation.aborted)
            assert tokens == (
                expected if endings in (["stop"], ["length"]) else expected[: len(tokens)]
            )
            if tokens and request.sampling.prompt_logprobs is not None:
                assert [s.rank for s in updates[0].prompt_logprobs] == list(
                    range(len(request.prompt) - 1)
                )
            has_hit = bool(tokens and updates[0].cached_tokens)
            has_window = any(group.window for group in simulation.capacity.kv_groups)
            seen["prefix hits"] += has_hit
            seen["snapshot hits"] += has_hit and simulation.capacity.state_pages > 0
            seen["window hits"] += has_hit and has_window
            seen["image hits"] += has_hit and bool(request.images)
            seen["changes of RoPE"] += 0 <= limit - len(request.prompt) < len(tokens) - 1
            seen.update(endings)
    assert len(seen) == (12 if speculation else 10)
    assert min(seen.values()) > 30, seen


def turn(scheduler):
    """One step whose loads succeed at once. Returns the requests that got a token."""
    step = scheduler.schedule()
    for load in step.loads:
        scheduler.on_adapter_loaded(load.adapter.digest, "")
    outcome = ModelRunnerOutput(tokens={chunk.req_index: 1 for chunk in step.chunks})
    return [update.id for update in scheduler.complete(outcome)] if step.chunks else []


@pytest.mark.parametrize("name", ["Gemma-3-4B", "Gemma-3-27B"])
def test_32k_tokens_on_gemma_3_take_under_0_3_of_the_pages_of_full_attention(name):
    config = EngineConfig("", "cuda")
    capacity = RankPlan(config, spec=spec_of(real_config(name))).capacity_of(10_000)
    scheduler, held, tokens = Scheduler(capacity, 1, 1, config.token_budget), [], 32_768
    scheduler.add(Request("long", [2] * (tokens - 100), None, SamplingParams(100)))
    while scheduler.sequences:
        turn(scheduler)
        held.append(scheduler.stats().kv_pages)
    assert held[-2] <= capacity.sequence_pages(tokens) < 0.21 * tokens / 16
    assert max(held) < 0.3 * tokens / 16  # in the prefill, a window also spans a whole chunk


def test_a_full_arena_does_not_cut_a_windows_prefill_into_tiny_chunks():
    capacity = Capacity(1030, 1, 20_000, kv_groups=(KVGroup(16, 4096),))  # four windows just fit
    scheduler, rows = Scheduler(capacity, 8, 1, 8192), []
    for index in range(8):
        scheduler.add(Request(str(index), [index] * 16_384, None, SamplingParams(1)))
    while scheduler.sequences:
        chunks = scheduler.schedule().chunks
        scheduler.complete(ModelRunnerOutput(tokens={chunk.req_index: 1 for chunk in chunks}))
        rows += [chunk.rows for chunk in chunks]
    assert set(rows) == {2048}


def test_priority_orders_the_queue_and_ages():
    scheduler, served = Scheduler(Capacity(10, 1, 100), 1, 1, 100), []
    scheduler.add(Request("low", [1], None, SamplingParams(1), priority=1))
    for index in range(PRIORITY_TURNS + 10):
        scheduler.add(Request(str(index), [1], None, SamplingParams(1)))
        served += turn(scheduler)
    assert served.index("low") == PRIORITY_TURNS


def test_a_request_without_adapter_room_is_overtaken_only_for_a_while():
    scheduler = Scheduler(Capacity(100, 1, 100), 50, 4, 100)
    (a, b) = (Adapter(n, "", 50) for n in "ab")
    scheduler.add(Request("first", [1], a, SamplingParams(5)))
    scheduler.add(Request("lone", [1], b, SamplingParams(1)))
    for index in range(MAX_OVERTAKEN_STEPS + 10):
        scheduler.add(Request(str(index), [1], a, SamplingParams(5)))
        if "lone" in turn(scheduler):
            break
    assert MAX_OVERTAKEN_STEPS < index < MAX_OVERTAKEN_STEPS + 9


def test_decoding_goes_before_a_long_prompt():
    scheduler = Scheduler(Capacity(100, 1, 1000), 4, 1, 16)
    scheduler.add(Request("stream", [1], None, SamplingParams(50)))
    turn(scheduler)
    scheduler.add(Request("long", [2] * 600, None, SamplingParams(1), priority=-1))
    assert all(turn(scheduler) == ["stream"] for _ in range(30))


def test_a_short_prompt_does_not_wait_for_the_end_of_a_long_one():
    scheduler = Scheduler(Capacity(100, 1, 1000), 4, 1, 16)
    scheduler.add(Request("long", [2] * 600, None, SamplingParams(1)))
    turn(scheduler)
    scheduler.add(Request("short", [1, 1], None, SamplingParams(1)))
    assert turn(scheduler) == ["short"]


@pytest.mark.parametrize("is_sweep", [False, True])
def test_a_flood_delays_another_adapter_by_one_turn(is_sweep):
    scheduler, served = Scheduler(Capacity(100, 1, 100), 1, 4, 100), []
    flood, other = Adapter("flood", "", 1), Adapter("other", "", 1)
    for index in range(500):
        mixture = Adapter(str(index), "", 1, parts=((flood, index),))
        scheduler.add(Request(str(index), [1], mixture if is_sweep else flood, SamplingParams(1)))
    for _ in range(100):
        turn(scheduler)
    scheduler.add(Request("other", [1], other, SamplingParams(1)))
    scheduler.add(Request("urgent", [1], flood, SamplingParams(1), priority=-1))
    scheduler.add(Request("resumed", [1], flood, SamplingParams(2), output=(1,)))
    for _ in range(10 if is_sweep else 6):  # each mixture also takes a step to load
        served += turn(scheduler)
    assert is_sweep or served[:2] == ["urgent", "resumed"]
    assert "other" in served


def test_a_full_queue_turns_away_the_flood_and_not_the_newcomer():
    scheduler = Scheduler(Capacity(100, 1, 100), 1, 4, 100)
    for index in range(5):
        scheduler.add(Request(str(index), [1], None, SamplingParams(50)))
    turn(scheduler)
    assert scheduler.reject_overflow(4) == []
    scheduler.add(Request("other", [1], Adapter("other", "", 1), SamplingParams(1)))
    scheduler.add(Request("begun", [1], None, SamplingParams(1), accepted=True))
    assert [(update.id, update.finish) for update in scheduler.reject_overflow(4)] == [
        ("3", "full"),
        ("4", "full"),
    ]


def test_planned_adapters_are_warmed_and_evicted_last_and_pinned_ones_come_back():
    scheduler = Scheduler(Capacity(40, 1, 1000), 1, 8, 1000)
    pinned, planned, *others = (Adapter(name, "", 10) for name in "abcde")
    assignment = AdapterAssignment((pinned, planned), frozenset("a"))

    def resident_after(*requests):
        scheduler.adapters.assign(assignment)
        for request in requests:
            scheduler.add(request)
        for _ in range(10):
            turn(scheduler)
        return "".join(sorted(scheduler.stats().resident))

    assert resident_after() == "ab"
    assert resident_after(*(Request(a.digest, [1], a, SamplingParams(1)) for a in others)) == "abe"
    assert resident_after(Request("long", [1] * 400, None, SamplingParams(1))) == "a"
    assert resident_after(Request("all", [2] * 630, None, SamplingParams(1))) == ""
    assert resident_after() == "a"
