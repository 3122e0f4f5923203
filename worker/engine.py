"""The engine core on rank 0, which schedules, broadcasts, launches and reads back each step."""

import pickle
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from multiprocessing.connection import Connection, Pipe
from operator import attrgetter

from lora.group import TPGroup
from worker.messages import (
    Abort,
    AdapterAssignment,
    EngineCoreOutput,
    EngineInput,
    Ping,
    Request,
    ResetPrefixCache,
    SchedulerStats,
)
from worker.rank_plan import RankPlan
from worker.runner.grammar_masks import MaskWorkers
from worker.runner.readback import Readback
from worker.runner.worker import Worker
from worker.scheduler.scheduler import Scheduler
from worker.weights.reader import BaseWeights


class Engine:
    """The scheduler and rank 0's worker, like vLLM's `EngineCore`. Use it from one thread.

    Pass client messages to `handle`, and call `step` in a loop. While `idle` is true, the caller
    may block until a client message arrives or a connection in `wakeups` is readable. `followers`
    are the connections to the other ranks of `group`.
    """

    def __init__(
        self,
        rank_plan: RankPlan,
        weights: BaseWeights,
        group: TPGroup | None = None,
        followers: Sequence[Connection] = (),
    ) -> None:
        config = rank_plan.config
        local_reports, local_sender = Pipe(duplex=False)
        self.worker = Worker(rank_plan, weights, group or TPGroup(), local_sender)
        row_bytes = rank_plan.spec.input_width * (2 if config.on_gpu else 4)
        self.scheduler = Scheduler(
            self.worker.capacity,
            config.max_num_seqs,
            rank_plan.adapter_slots,
            config.token_budget,
            image_tokens=config.encoder_cache_memory // row_bytes,
            speculation=rank_plan.speculation_costs,
        )
        self._reports = [local_reports, *followers]  # each rank's `AdapterLoadResult`s arrive here
        self._config, self._followers, self._mask_workers = config, followers, MaskWorkers()
        self._encoder = encoder = self.worker.encoder
        self.wakeups = [
            *self._reports,
            self._mask_workers.wakeup,
            *([encoder.wakeup] if encoder else []),
        ]
        self.idle = True  # no progress is possible until a message, or a thread's result, arrives
        self._in_flight: deque[Readback] = deque()
        # By digest, one entry for each rank that has finished the load; "" means success.
        self._load_errors: dict[str, list[str]] = defaultdict(list)
        self._refused: list[EngineCoreOutput] = []

    def handle(self, message: EngineInput | Ping) -> SchedulerStats | None:
        """Act on a client's message. Only a `Ping` has a reply."""
        match message:
            case Request():
                self.submit(message)
            case Abort():
                self.scheduler.abort(message.id)
            case AdapterAssignment():
                self.scheduler.adapters.assign(message)
            case ResetPrefixCache():
                self.scheduler.pages.withdraw_all()
                self.scheduler.speculator.histories.clear()
            case Ping():
                return self.scheduler.stats()
        return None

    def submit(self, request: Request) -> None:
        """Queue a request. If it can never run, the next `step` returns an error output for it."""
        if not self._config.prefix_caching:
            # A unique salt keeps the request from matching any cached prefix of another.
            request = replace(request, cache_salt=request.id)
        try:
            self.scheduler.add(request, time.monotonic())
        except ValueError as error:
            self._refused.append(EngineCoreOutput(request.id, finish="error", error=str(error)))
        self._start_mask(request.id, request.output, is_first=True)

    def step(self) -> list[EngineCoreOutput]:
        """Run one step, and return the requests' new outputs.

        When the worker is pipelined, the tokens returned are those of the previous step.
        """
        outputs, self._refused = self._refused + self._collect_loads(), []
        for mask in self._mask_workers.collect():
            outputs += self.scheduler.on_mask(*mask)
        for encoded in self._encoder.collect() if self._encoder else ():
            outputs += self.scheduler.on_image_encoded(*encoded)
        step = self.scheduler.schedule(time.monotonic())
        for entry in step.to_encode:
            assert self._encoder is not None
            self._encoder.start(entry)
        outputs += self.scheduler.reject_overflow(self._config.max_queued_requests)
        self.idle = not (step or self._in_flight or outputs)
        if step:
            message = (
                pickle.dumps(replace(step, masks={}, features={}, to_encode=[]))
                if self._followers
                else b""
            )
            for follower in self._followers:
                follower.send_bytes(message)
            readback = self.worker.launch(step)
            if step.chunks:
                self._in_flight.append(readback)
        outputs += self.scheduler.progress.take(time.monotonic())
        # When pipelined, the step just launched stays in flight while the one before it is read.
        keep = 1 if self.worker.pipelined and step.chunks and not step.has_drafts else 0
        while len(self._in_flight) > keep:
            outputs += self._complete(self._in_flight.popleft())
        return outputs

    def _complete(self, readback: Readback) -> list[EngineCoreOutput]:
        outputs = self.scheduler.complete(readback.wait())
        for request_id, own in groupby(outputs, attrgetter("id")):
            self._start_mask(request_id, [output.token for output in own], is_first=False)
        return outputs

    def _start_mask(self, request_id: str, tokens: Sequence[int], is_first: bool) -> None:
        """If the request is constrained and unfinished, start computing its mask after `tokens`."""
        if (sequence := self.scheduler.sequences.get(request_id)) and sequence.matcher:
            draft = sequence.draft.tokens
            self._mask_workers.start(request_id, sequence.matcher, tokens, draft, is_first)

    def _collect_loads(self) -> list[EngineCoreOutput]:
        """Read the ranks' load results, and report each load that every rank has finished."""
        outputs = []
        for rank in self._reports:
            while rank.poll():
                digest, error = rank.recv()
                self._load_errors[digest].append(error)
                if len(self._load_errors[digest]) == len(self._reports):
                    error = max(self._load_errors.pop(digest))
                    outputs += self.scheduler.on_adapter_loaded(digest, error)
        return outputs
