"""The production control logic and schedulers, on a fake clock, network and ranks.

One seed decides the cluster's shape, its load, its fault rates and every delay.
"""

import heapq
import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count

from cluster.control.controller import PlacementController
from cluster.control.dispatch import Dispatcher, DispatchLimits
from cluster.control.messages import ROUND_S, STATUS_S, ReplicaFailure, ReplicaInfo, ReplicaOutput
from cluster.control.replica_core import ReplicaCore
from cluster.control.routing import ByPlacement
from tests.engine.fake_ranks import STOP, FakeRanks, check_conservation
from worker.distributed.link import Address
from worker.messages import Abort, Adapter, AdapterAssignment, Capacity, Request, SamplingParams
from worker.scheduler.scheduler import Scheduler

STEP_S = 0.25
POISON = 41  # a prompt that starts with it takes its replica down
WAIT_S = 30


class Link:
    """A TCP connection: in order, with delays, and silent while it is cut."""

    def __init__(self, world, ingress, replica):
        self.world, self.ingress, self.replica = world, ingress, replica
        self.open, self.cut, self._due = True, False, 0

    def carry(self, action):
        if not self.cut:
            self._due = max(self._due, self.world.now + self.world.delay())
            self.world.at(self._due, action)

    def to_ingress(self, message):
        def arrive():
            if self.open and self.ingress.alive:
                self.ingress.dispatcher.receive(self.replica.id, message)

        self.carry(arrive)

    def to_replica(self, message):
        def arrive():
            if self.replica.running and self in self.replica.core.ingresses:
                self.replica.core.receive(self, message)

        self.carry(arrive)

    def close(self):
        def arrive():
            if self in self.replica.core.ingresses:
                self.replica.core.disconnect(self)

        self.open = self.cut = False
        self.carry(arrive)


class Replica:
    def __init__(self, world):
        self.world, self.id = world, f"r{next(world.serials)}"
        self.scheduler = Scheduler(world.capacity, world.max_num_seqs, 8, 64)
        self.ranks, self.running, self.stuck = FakeRanks(world.capacity.kv_groups), True, False
        info = ReplicaInfo(self.id, "node", Address("", 0, b""), 0, (), world.capacity)
        self.core = ReplicaCore(info, self.scheduler.stats(), self.obey)
        for period, chore in (STEP_S, self.step), (STATUS_S, self.report), (ROUND_S, self.beat):
            world.every(period, chore, lambda: self.running)

    def obey(self, message):
        if isinstance(message, AdapterAssignment):
            self.scheduler.adapters.assign(message)
        elif isinstance(message, Abort):
            self.scheduler.abort(message.id)
        else:
            self.scheduler.add(message)

    def step(self):
        world, scheduler, updates = self.world, self.scheduler, []
        if self.stuck:
            return None
        for digest in [d for d in self.ranks.loading if world.draw.random() < 0.5]:
            del self.ranks.loading[digest]
            updates += scheduler.on_adapter_loaded(digest, "")
        step = scheduler.schedule()
        updates += scheduler.reject_overflow(world.queue)
        # A sequence whose adapter is loading waits too, but counts against a free seat.
        unaccepted = sum(not s.accepted for s in scheduler.waiting.sequences)
        assert unaccepted + len(scheduler.running) <= world.queue + world.max_num_seqs
        assert unaccepted <= world.queue or self.ranks.loading or step.loads
        req_indices = {chunk.req_index for chunk in step.chunks}
        for sequence in scheduler.running:
            if sequence.tokens[0] == POISON and sequence.req_index in req_indices:
                world.poisonings[sequence.request.id.partition("/")[0]] += 1
                return self.fail(ReplicaFailure("poisoned", crashed=world.poison_raises))
        if step:
            outcome = self.ranks.run(step)  # it checks every page that it reads
            updates += scheduler.complete(outcome) if step.chunks else []
            check_conservation(scheduler, world.max_num_seqs)
        for link, some in self.core.by_ingress(updates).items():
            link.to_ingress(some)
        return None

    def report(self):
        self.core.stats = self.scheduler.stats()
        for link in self.core.ingresses:
            link.to_ingress(self.core.status(link))

    def beat(self):
        def obey(reply):
            before = self.core.assignment, self.core.epoch
            self.core.apply(reply)
            if reply.epoch <= before[1]:
                self.world.seen["stale orders"] += 1
                assert self.core.assignment is before[0]

        beat = self.core.heartbeat()
        self.world.call(lambda controller: controller.heartbeat(beat), obey)

    def fail(self, failure):
        """With no `failure` it goes silent, as a frozen process or a lost node does."""
        if self.running:
            self.running = False
            for link in self.core.ingresses if failure else ():
                link.to_ingress(failure)
            self.world.after(self.world.draw.uniform(2, 12), self.world.start_replica)

    def hang(self):
        self.stuck = True
        self.world.after(8, lambda: self.fail(ReplicaFailure("a step took too long")))

    def drain(self):
        def leave():
            if not self.core.open:
                self.world.seen["drains"] += self.running
                self.fail(ReplicaFailure("its connection closed"))

        def stop_taking():
            self.core.state = "draining"
            self.world.every(STATUS_S, leave, lambda: self.running)

        if self.core.state == "ready":
            self.core.state = "leaving"
            self.world.after(5, stop_taking)


class Ingress:
    def __init__(self, world):
        self.world, self.alive, self.links = world, True, {}
        limits = DispatchLimits(world.queue, WAIT_S, world.size)
        self.dispatcher = Dispatcher(self, ByPlacement(world.max_num_seqs), limits)
        world.every(STATUS_S, self.dispatcher.tick, lambda: self.alive)
        world.every(ROUND_S, self.poll, lambda: self.alive)

    def poll(self):
        def apply_routing_table(routing_table):
            dispatcher = self.dispatcher
            epoch, routes, peers = dispatcher.epoch, dispatcher.routes, set(dispatcher.replicas)
            if self.alive:
                dispatcher.apply_routing_table(routing_table)
            if routing_table.epoch <= epoch:
                self.world.seen["stale views"] += 1
                assert (dispatcher.routes, set(dispatcher.replicas)) == (routes, peers)

        epoch = self.dispatcher.epoch
        self.world.call(
            lambda controller: controller.routing_table(epoch, self.world.pinned),
            apply_routing_table,
        )

    def die(self):
        self.alive = False
        for link in self.links.values():
            link.close()
        for name in self.dispatcher.inflight_requests:
            self.world.end(name, "hung up")

    def connect(self, info):
        replica = self.world.all_replicas[info.id]
        link = self.links[info.id] = Link(self.world, self, replica)

        def accept():
            if replica.running:
                replica.core.connect(link)
                link.to_ingress(replica.core.status(link))

        link.carry(accept)

    def disconnect(self, replica):
        self.links.pop(replica).close()

    def send(self, replica, message):
        if isinstance(message, Request):
            name, ready = message.id.partition("/")[0], self.dispatcher.ready
            assert (
                not self.dispatcher.inflight_requests[name].suspect
                or len(ready) > 1
                or self.world.size < 2
            )
            self.world.seen["resumed streams"] += bool(message.output)
        self.links[replica].to_replica(message)

    def deliver(self, name, news):
        assert name not in self.world.endings
        if not isinstance(news, ReplicaOutput):
            return self.world.end(name, news)
        self.world.tokens[name].append(news.output.token)
        return news.output.finish and self.world.end(name, "answered")


class World:
    def __init__(self, seed, queues=(2, 8, 1024)):
        self.draw = draw = random.Random(seed)
        self.now, self._events, self.serials = 0, [], count()
        self.size, self.max_num_seqs = draw.randint(1, 4), draw.choice([2, 4, 8])
        self.queue, self.rate = draw.choice(queues), draw.choice([0.3, 1]) * self.size
        self.capacity = Capacity(draw.randint(16, 48), 1, 100)
        self.adapters = [
            Adapter(str(i), "", draw.randint(1, 5)) for i in range(draw.randint(1, 12))
        ]
        self.pinned = self.adapters[: draw.choice([0, 0, 1])]
        self.popularity = [draw.paretovariate(1) for _ in range(len(self.adapters) + 1)]
        self.poison_raises, self.faulty = draw.random() < 0.5, True
        self.rates = {
            fault: draw.choice([0, 0, 0.03, 0.1])
            for fault in ("kill", "hang", "silence", "drain", "cut", "controller", "ingress")
        } | {"poison": draw.choice([0, 0, 0.01]), "cancel": draw.choice([0, 0.3])}
        self.flakiness = draw.choice([0, 0.1])
        self.requests, self.tokens, self.endings = {}, defaultdict(list), {}
        self.seen, self.poisonings = Counter(), Counter()
        self.all_replicas, self.controller = {}, None
        for _ in range(self.size):
            self.start_replica()
        self.start_controller()
        self.ingresses = [Ingress(self) for _ in range(draw.randint(1, 3))]

    @property
    def replicas(self):
        return [replica for replica in self.all_replicas.values() if replica.running]

    def at(self, time, action):
        heapq.heappush(self._events, (time, next(self.serials), action))

    def after(self, seconds, action):
        self.at(self.now + seconds, action)

    def every(self, period, action, condition):
        def turn():
            if condition():
                action()
                self.after(period, turn)

        self.after(self.draw.uniform(0, period), turn)

    def delay(self):
        return self.draw.expovariate(50)

    def run(self, seconds):
        end = self.now + seconds
        while self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = end

    def call(self, ask, answer):
        """To the controller. A flaky answer is lost, or comes again long after later ones."""
        if self.controller:
            reply, flaky = ask(self.controller), self.faulty and self.draw.random() < self.flakiness
            if not flaky or self.draw.random() < 0.5:
                self.after(self.delay(), lambda: answer(reply))
            if flaky:
                self.after(self.draw.uniform(0, 10), lambda: answer(reply))

    def start_replica(self):
        replica = Replica(self)
        self.all_replicas[replica.id] = replica

    def start_controller(self):
        self.controller = controller = PlacementController()
        self.every(ROUND_S, controller.tick, lambda: self.controller is controller)

    def arrive(self):
        draw = self.draw
        (adapter,) = draw.choices([None, *self.adapters], self.popularity)
        prompt = draw.choices(range(40), k=draw.randint(1, 40))
        if self.faulty and draw.random() < self.rates["poison"]:
            prompt[0] = POISON
        sampling = SamplingParams(draw.randint(1, 12), stop_tokens=frozenset([STOP]))
        request = Request(str(len(self.requests)), prompt, adapter, sampling)
        self.requests[request.id] = replace(request, priority=draw.choice([0, 0, 0, 1]))
        draw.choice(self.ingresses).dispatcher.submit(self.requests[request.id])

    def load(self, seconds):
        time = 0
        while (time := time + self.draw.expovariate(self.rate)) < seconds:
            self.after(time, self.arrive)

    def end(self, name, how):
        assert name not in self.endings
        self.endings[name] = how

    def misbehave(self):
        draw = self.draw
        for fault in [fault for fault, rate in self.rates.items() if draw.random() < rate]:
            ingress = draw.choice(self.ingresses)
            replica = draw.choice(self.replicas) if self.replicas else None
            if fault == "controller" and self.controller:
                self.controller = None
                self.after(draw.uniform(1, 12), self.start_controller)
            elif fault == "ingress":
                ingress.die()
                self.ingresses[self.ingresses.index(ingress)] = Ingress(self)
            elif fault == "cancel" and ingress.dispatcher.inflight_requests:
                name = draw.choice(list(ingress.dispatcher.inflight_requests))
                ingress.dispatcher.cancel(name)
                self.end(name, "hung up")
            elif fault == "cut" and ingress.links:
                draw.choice(list(ingress.links.values())).cut = True
                self.seen["cuts"] += 1
            elif fault in ("kill", "silence") and replica:
                replica.fail(ReplicaFailure("a rank died") if fault == "kill" else None)
            elif fault in ("hang", "drain") and replica:
                getattr(replica, fault)()
