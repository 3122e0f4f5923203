"""Rank 0's step: plan, broadcast, launch, and read back."""

import pickle
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe

from lora.checkpoint.lowering import Weights
from lora.group import Group
from worker.messages import Request, Update
from worker.rank_plan import Blueprint
from worker.runner.grammar_masks import Guides
from worker.runner.readback import Readback
from worker.runner.runner import Runner
from worker.scheduler.scheduler import Scheduler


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
        self._reports = [own_reports, *followers]  # each rank's word on the adapters it has loaded
        self._config, self._followers, self._guides = config, followers, Guides()
        self.news = [*self._reports, self._guides.bell]
        self.idle = True  # nothing more can happen until a request or some news comes
        self._in_flight: deque[Readback] = deque()
        self._load_errors: dict[str, list[str]] = defaultdict(list)
        self._refused: list[Update] = []

    def submit(self, request: Request) -> None:
        if not self._config.prefix_caching:
            request = replace(request, cache_salt=request.id)
        try:
            self.scheduler.add(request)
        except ValueError as error:
            self._refused.append(Update(request.id, finish="error", error=str(error)))
        self._guide(request.id, request.output, is_first=True)

    def step(self) -> list[Update]:
        updates, self._refused = self._refused + self._collect_loads(), []
        for mask in self._guides.collect():
            updates += self.scheduler.masked(*mask)
        step = self.scheduler.schedule()
        updates += self.scheduler.shed(self._config.max_queued_requests)
        self.idle = not (step or self._in_flight or updates)
        if step:
            message = pickle.dumps(replace(step, masks={})) if self._followers else b""
            for follower in self._followers:
                follower.send_bytes(message)
            readback = self.runner.launch(step)
            if step.chunks:
                self._in_flight.append(readback)
        # When pipelined, the step just launched stays in flight while the one before it is read.
        keep = 1 if self.runner.pipelined and step.chunks else 0
        while len(self._in_flight) > keep:
            for update in self.scheduler.complete(self._in_flight.popleft().wait()):
                updates.append(update)
                self._guide(update.id, (update.token,), is_first=False)
        return updates

    def _guide(self, request_id: str, tokens: Sequence[int], is_first: bool) -> None:
        if (sequence := self.scheduler.sequences.get(request_id)) and sequence.guide:
            self._guides.start(request_id, sequence.guide, tokens, is_first)

    def _collect_loads(self) -> list[Update]:
        updates = []
        for rank in self._reports:
            while rank.poll():
                digest, error = rank.recv()
                self._load_errors[digest].append(error)
                if len(self._load_errors[digest]) == len(self._reports):
                    updates += self.scheduler.loaded(digest, max(self._load_errors.pop(digest)))
        return updates
