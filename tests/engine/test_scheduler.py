"""The production scheduler against a model of the ranks, under seeded random load and faults.

The fake ranks write into each page who wrote it, and read every page that a real kernel would. So
a page that is given away too early, or a wrong prefix hit, shows as a wrong read.
"""

import random
from collections import Counter, deque

from lora.directory import NO_ADAPTER
from worker.messages import PAGE_TOKENS, Adapter, Capacity, Logprobs, Request, Sampling
from worker.queue import PRIORITY_TURNS
from worker.scheduler import PATIENCE, Scheduler
from worker.step import Outcome

STOP = 0


def fold(state, token):
    return hash((state, token))


def start_state(adapter):
    return int(adapter.digest) if adapter else -5


def expected_tokens(request):
    state, tokens = start_state(request.adapter), []
    for token in request.prompt:
        state = fold(state, token)
    while len(tokens) < request.sampling.max_tokens and STOP not in tokens:
        tokens.append(state % 40)
        state = fold(state, tokens[-1])
    return tokens


class FakeRanks:
    def __init__(self):
        self.memory, self.slots, self.seats, self.tables, self.loading = {}, {}, {}, {}, {}

    def run(self, step):
        for sources, targets in step.copies:
            self.memory |= {
                target: self.memory[source] for source, target in zip(sources, targets, strict=True)
            }
        for load in step.loads:
            assert load.adapter.digest not in self.loading
            self.loading[load.adapter.digest] = self.slots[load.slot] = load
            self.memory |= dict.fromkeys(load.pages, load.adapter.digest)
        for seating in step.seatings:
            self.seats[seating.seat] = seating.slot, list(seating.tokens), seating.state_pages
        assert len({edit[:2] for edit in step.page_edits}) == len(step.page_edits)
        self.tables |= {(seat, index): page for seat, index, page in step.page_edits}
        # As in a real layer, all of a step's KV is written before any is read.
        states = {chunk.seat: self.write(chunk) for chunk in step.chunks}
        outcome = Outcome()
        for seat, start, rows, samples, scored in step.chunks:
            for position, state in enumerate(states[seat]):
                assert self.memory[self.tables[seat, position // PAGE_TOKENS]][position] == state
            if samples:
                outcome.tokens[seat] = states[seat][-1] % 40
                self.seats[seat][1][start + rows :] = [outcome.tokens[seat]]
            outcome.prompt_logprobs[seat] = [Logprobs(0, start + i, []) for i in range(scored)]
        for load in [*self.loading.values(), *(self.load_of(chunk) for chunk in step.chunks)]:
            assert not load or all(self.memory[page] == load.adapter.digest for page in load.pages)
        return outcome

    def load_of(self, chunk):
        slot = self.seats[chunk.seat][0]
        return None if slot == NO_ADAPTER else self.slots[slot]

    def write(self, chunk):
        load, (_, tokens, state_pages) = self.load_of(chunk), self.seats[chunk.seat]
        assert not load or load.adapter.digest not in self.loading
        assert len(tokens) >= chunk.start + chunk.rows
        states = [start_state(load and load.adapter)]
        for position, token in enumerate(tokens[: chunk.start + chunk.rows]):
            states.append(fold(states[-1], token))
            if position >= chunk.start:
                page = self.tables[chunk.seat, position // PAGE_TOKENS]
                if position % PAGE_TOKENS == 0:
                    self.memory[page] = {}
                self.memory[page][position] = states[-1]
        for index, page in enumerate(state_pages):
            assert chunk.start == 0 or self.memory[page] == (index, states[chunk.start])
            self.memory[page] = index, states[-1]
        return states[1:]


class Simulation:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.capacity = Capacity(
            draw.randint(6, 60), 1, 120, state_pages=draw.choice([0, 0, 1, 1, 3])
        )
        self.seats, self.budget = draw.randint(1, 12), draw.choice([3, 7, 16, 50, 300])
        self.scheduler = Scheduler(self.capacity, self.seats, draw.randint(1, 8), self.budget)
        self.depth = draw.randint(0, 1)
        self.rates = {name: draw.choice([0, 0.02, 0.2]) for name in ("abort", "bad load")}
        sizes = [draw.randint(1, self.capacity.pages // draw.randint(1, 6)) for _ in range(10)]
        self.adapters = [None] + [
            Adapter(str(i), "", min(n, self.capacity.pages - 4)) for i, n in enumerate(sizes)
        ]
        self.stems = [draw.choices(range(40), k=80) for _ in range(3)]
        self.ranks, self.in_flight = FakeRanks(), deque()
        self.requests, self.updates, self.aborted = {}, {}, set()

    def arrive(self):
        draw = self.draw
        adapter = draw.choice(self.adapters[: draw.choice([2, 11])])
        room = self.capacity.room(adapter)
        prompt = [*draw.choice(self.stems)[: draw.randint(0, 80)], draw.randrange(40)][: room - 1]
        sampling = Sampling(
            max_tokens=draw.randint(1, room - len(prompt)),
            stop_tokens=frozenset([STOP]),
            prompt_logprobs=draw.choice([None, None, 0]),
        )
        request = Request(
            str(len(self.requests)), prompt, adapter, sampling, draw.choice([0, 0, 0, -1, 1])
        )
        self.requests[request.id], self.updates[request.id] = request, []
        self.scheduler.add(request)

    def tick(self, faults):
        draw, scheduler, updates = self.draw, self.scheduler, []
        if faults and scheduler.sequences and draw.random() < self.rates["abort"]:
            self.aborted.add(victim := draw.choice(list(scheduler.sequences)))
            scheduler.abort(victim)
        for digest in [digest for digest in self.ranks.loading if draw.random() < 0.3]:
            del self.ranks.loading[digest]
            updates += scheduler.loaded(
                digest, "bad" * (faults and draw.random() < self.rates["bad load"])
            )
        step = scheduler.schedule()
        assert sum(chunk.rows for chunk in step.chunks) <= self.budget
        # The engine sleeps after an empty step, so something must be due that will wake it.
        assert step or self.in_flight or self.ranks.loading or not scheduler.sequences
        outcome = self.ranks.run(step)
        self.in_flight += [outcome] * bool(step.chunks)
        while len(self.in_flight) > self.depth * bool(step.chunks):
            updates += scheduler.complete(self.in_flight.popleft())
        for update in updates:
            assert update.id not in self.aborted
            self.updates[update.id].append(update)
        self.check_conservation()

    def check_conservation(self):
        scheduler = self.scheduler
        residents = scheduler.adapters.residents.values()
        held = Counter(page for owner in [*scheduler.running, *residents] for page in owner.pages)
        held.update(page for sequence in scheduler.running for page in sequence.state)
        assert scheduler.pages.users == [held[page] for page in range(self.capacity.pages)]
        assert scheduler.pages.available == self.capacity.pages - len(held)
        assert (
            len({sequence.seat for sequence in scheduler.running})
            == len(scheduler.running)
            <= self.seats
        )
        for resident in residents:
            assert resident.users == sum(s.adapter is resident for s in scheduler.running)
        assert len(residents) <= 1 or scheduler.adapters.held_pages <= 0.75 * self.capacity.pages


def simulate(seed):
    simulation = Simulation(seed)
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


def test_simulation():
    seen = Counter()
    for seed in range(300):
        print("seed", seed)
        simulation = simulate(seed)
        assert simulation.scheduler.stats().kv_pages == 0
        seen["preemptions"] += simulation.scheduler.stats().preemptions
        for name, updates in simulation.updates.items():
            request, endings = simulation.requests[name], [u.finish for u in updates if u.finish]
            tokens, expected = [u.token for u in updates if not u.error], expected_tokens(request)
            assert len(endings) == (name not in simulation.aborted)
            assert tokens == (
                expected if endings in (["stop"], ["length"]) else expected[: len(tokens)]
            )
            if tokens and request.sampling.prompt_logprobs is not None:
                assert [s.rank for s in updates[0].prompt_logprobs] == list(
                    range(len(request.prompt) - 1)
                )
            seen["snapshot hits"] += bool(
                simulation.capacity.state_pages and tokens and updates[0].cached_tokens
            )
            seen.update(endings + ["prefix hits"] * bool(tokens and updates[0].cached_tokens))
    assert all(
        seen[event] > 30
        for event in ("preemptions", "prefix hits", "snapshot hits", "stop", "length", "error")
    )


def turn(scheduler):
    """One step whose loads succeed at once. Returns the requests that got a token."""
    step = scheduler.schedule()
    for load in step.loads:
        scheduler.loaded(load.adapter.digest, "")
    outcome = Outcome(tokens={chunk.seat: 1 for chunk in step.chunks})
    return [update.id for update in scheduler.complete(outcome)] if step.chunks else []


def test_priority_orders_the_queue_and_ages():
    scheduler, served = Scheduler(Capacity(10, 1, 100), 1, 1, 100), []
    scheduler.add(Request("low", [1], None, Sampling(1), priority=1))
    for index in range(PRIORITY_TURNS + 10):
        scheduler.add(Request(str(index), [1], None, Sampling(1)))
        served += turn(scheduler)
    assert served.index("low") == PRIORITY_TURNS


def test_a_request_without_adapter_room_is_overtaken_only_for_a_while():
    scheduler, (a, b) = (
        Scheduler(Capacity(100, 1, 100), 50, 4, 100),
        (Adapter(n, "", 50) for n in "ab"),
    )
    scheduler.add(Request("first", [1], a, Sampling(5)))
    scheduler.add(Request("lone", [1], b, Sampling(1)))
    for index in range(PATIENCE + 10):
        scheduler.add(Request(str(index), [1], a, Sampling(5)))
        if "lone" in turn(scheduler):
            break
    assert PATIENCE < index < PATIENCE + 9


def test_decoding_goes_before_a_long_prompt():
    scheduler = Scheduler(Capacity(100, 1, 1000), 4, 1, 16)
    scheduler.add(Request("stream", [1], None, Sampling(50)))
    turn(scheduler)
    scheduler.add(Request("long", [2] * 600, None, Sampling(1), priority=-1))
    assert all(turn(scheduler) == ["stream"] for _ in range(30))
