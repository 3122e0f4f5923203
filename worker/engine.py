"""Rank 0's step: plan, broadcast, launch, and read back."""

import pickle
from collections import defaultdict, deque
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe

from lora.group import Group
from lora.lowering import Weights
from worker.blueprint import Blueprint
from worker.messages import Request, Update
from worker.readback import Readback
from worker.runner import Runner
from worker.scheduler import Scheduler


class Engine:
    def __init__(
        self,
        blueprint: Blueprint,
        weights: Weights,
        group: Group | None = None,
        followers: Sequence[Connection] = (),
    ) -> None:
        config = blueprint.config
        own_reports, own_sender = Pipe(duplex=False)
        self.runner = Runner(blueprint, weights, group or Group(), own_sender)
        self.scheduler = Scheduler(
            self.runner.capacity, config.max_num_seqs, blueprint.adapter_slots, config.token_budget
        )
        self.reports = [own_reports, *followers]  # each rank's word on the adapters it has loaded
        self.idle = True  # nothing more can happen until a request or a report comes
        self._followers, self._queue_limit = followers, config.max_queued_requests
        self._in_flight: deque[Readback] = deque()
        self._load_errors: dict[str, list[str]] = defaultdict(list)
        self._refused: list[Update] = []

    def submit(self, request: Request) -> None:
        try:
            self.scheduler.add(request)
        except ValueError as error:
            self._refused.append(Update(request.id, finish="error", error=str(error)))

    def step(self) -> list[Update]:
        updates, self._refused = self._refused + self._collect_loads(), []
        step = self.scheduler.schedule()
        updates += self.scheduler.shed(self._queue_limit)
        self.idle = not (step or self._in_flight or updates)
        if step:
            message = pickle.dumps(step) if self._followers else b""
            for follower in self._followers:
                follower.send_bytes(message)
            readback = self.runner.launch(step)
            if step.chunks:
                self._in_flight.append(readback)
        # When pipelined, the step just launched stays in flight while the one before it is read.
        keep = 1 if self.runner.pipelined and step.chunks else 0
        while len(self._in_flight) > keep:
            updates += self.scheduler.complete(self._in_flight.popleft().wait())
        return updates

    def _collect_loads(self) -> list[Update]:
        updates = []
        for rank in self.reports:
            while rank.poll():
                digest, error = rank.recv()
                self._load_errors[digest].append(error)
                if len(self._load_errors[digest]) == len(self.reports):
                    updates += self.scheduler.loaded(digest, max(self._load_errors.pop(digest)))
        return updates
