"""A simulated replica. No model runs: a step only takes the time that its `CostModel` gives.

A prompt must be zeros, which stand for its adapter's system prompt, followed by repeats of one
number that names its conversation.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.placement.arena import Arena, HostCache
from benchmarks.placement.clock import Clock
from benchmarks.placement.hardware import CostModel
from cluster.control.load_counter import LoadCounter
from cluster.control.messages import ReplicaInfo
from cluster.control.replica_core import ReplicaCore
from worker.config import EngineConfig
from worker.messages import (
    BLOCK_TOKENS,
    Abort,
    Adapter,
    AdapterAssignment,
    EngineCoreOutput,
    Request,
    SchedulerStats,
)
from worker.scheduler.admission import MAX_OVERTAKEN_STEPS

LOADER_THREADS = 4  # as in `AdapterLoader`, which is not imported because it needs torch


@dataclass(frozen=True)
class Machine:
    """What one replica is made of."""

    costs: CostModel
    pages: int  # of the arena
    host_pages: int = 0
    max_num_seqs: int = EngineConfig.max_num_seqs
    token_budget: int = 8192


class Waiting(NamedTuple):
    request: Request
    arrival_step: int
    runs: list[tuple[Hashable, int]]  # the name and pages of its system prompt, and of the rest


class SimReplica(ReplicaCore[None]):
    """A `ReplicaCore` with a simulated engine, which sends only each request's last output.

    Unlike the engine, it admits in the order of arrival, runs a prompt in one step, and reserves
    an answer's pages at the start, so that it never preempts.
    """

    def __init__(
        self,
        info: ReplicaInfo,
        machine: Machine,
        clock: Clock,
        send: Callable[[list[EngineCoreOutput]], None],
    ) -> None:
        self._machine, self._clock, self._send = machine, clock, send
        self._arena, self._host = Arena(info.capacity), HostCache(machine.host_pages)
        self.adapters = self._arena.adapters
        self.prompt_tokens = self.cached_tokens = 0  # of all admitted requests
        self._waiting: list[Waiting] = []
        self._running: list[tuple[int, str, Waiting]] = []  # a heap, by the last step
        self._batch, self._row_pages, self._kv = LoadCounter(), 0, 0
        self._prompted = self._prompt_row_pages = 0  # of the step that is being scheduled
        self._loaders = [0.0] * LOADER_THREADS  # a heap of the times at which each thread is free
        self._stalled_until = 0.0
        self._steps, self._busy = 0, False
        self._changed = False  # whether a waiting request may have become able to start
        super().__init__(info, self.current_stats(), self._handle)
        self.connect(None)

    def current_stats(self) -> SchedulerStats:
        adapters, pool = self.adapters, self._arena.pool
        return SchedulerStats(
            len(self._running), len(self._waiting), pool.count,
            pool.count - pool.available - adapters.held_pages, adapters.held_pages,
            len(self._batch.users), 0, adapters.loads, adapters.ready,
        )  # fmt: skip

    def _handle(self, message: Request | Abort | AdapterAssignment) -> None:
        if isinstance(message, AdapterAssignment):
            self.adapters.assign(message)
        elif isinstance(message, Request):
            prompt = message.prompt
            shared = bisect_left(prompt, 1) // BLOCK_TOKENS
            pages = -(-(len(prompt) + message.sampling.max_tokens) // BLOCK_TOKENS)
            runs: list[tuple[Hashable, int]] = [(message.digest, shared)]
            runs.append((prompt[-1], pages - shared))
            self._waiting.append(Waiting(message, self._steps, runs))
        self._wake()

    def _wake(self) -> None:
        self._changed = True
        if not self._busy:
            self._start_step()

    def _start_step(self) -> None:
        decoded, row_pages = len(self._running), self._row_pages
        self._prompted = self._prompt_row_pages = 0
        if self._changed:
            self._changed = False
            self._admit()
            for load in self._arena.prefetch():
                self._load(load.adapter)
        self._busy = bool(self._running)
        if self._busy:
            seconds = self._machine.costs.of_step(
                decoded, self._prompted, self._batch.pages,
                row_pages + self._prompt_row_pages, self._kv,
            )  # fmt: skip
            self._stalled_until = max(self._stalled_until, self._clock.now) + seconds
            self._clock.at(self._stalled_until, self._end_step)

    def _admit(self) -> None:
        """Start the waiting requests that can run, and load adapters for others, as `Scheduler`."""
        arena, machine = self._arena, self._machine
        for waiting in list(self._waiting):
            if self._prompted >= machine.token_budget:
                self._changed = True
                return
            if len(self._running) == machine.max_num_seqs:
                return
            adapter = waiting.request.adapter
            assert adapter
            if not arena.within_adapter_limits(adapter):
                if self._steps - waiting.arrival_step > MAX_OVERTAKEN_STEPS:
                    return
                continue
            resident = self.adapters.residents.get(adapter.digest)
            if resident and not resident.ready:
                continue
            needed = sum(max(0, pages - arena.pool.busy_pages(run)) for run, pages in waiting.runs)
            if needed > arena.spare_pages(adapter):
                return
            if resident:
                self._start(waiting, adapter)
            else:
                self._load(arena.load_adapter(adapter).adapter)

    def _load(self, adapter: Adapter) -> None:
        def finish() -> None:
            self.adapters.mark_ready(adapter.digest)
            self._wake()

        costs, now = self._machine.costs, self._clock.now
        seconds = costs.of_load(adapter.pages, self._host.load(adapter))
        if costs.loads_stall:
            end = self._stalled_until = max(self._stalled_until, now) + seconds
        else:
            end = max(self._loaders[0], now) + seconds
            heapq.heapreplace(self._loaders, end)
        self._clock.at(end, finish)

    def _start(self, waiting: Waiting, adapter: Adapter) -> None:
        request = waiting.request
        self._waiting.remove(waiting)
        self.adapters.acquire(adapter.digest)
        (_, shared), (_, own) = waiting.runs
        shared_hit, own_hit = (self._arena.pool.open(*run) for run in waiting.runs)
        self._arena.allocate(shared + own - shared_hit - own_hit)
        hit = shared_hit + own_hit * (shared_hit == shared)
        cached = min(hit * BLOCK_TOKENS, len(request.prompt) - 1)
        self.prompt_tokens += len(request.prompt)
        self.cached_tokens += cached
        self._prompted += len(request.prompt) - cached
        self._prompt_row_pages += (len(request.prompt) - cached) * adapter.pages
        last_step = self._steps + request.sampling.max_tokens
        heapq.heappush(self._running, (last_step, request.id, waiting))
        self._batch.add(adapter)
        self._row_pages += adapter.pages
        self._kv += len(request.prompt)

    def _end_step(self) -> None:
        self._steps += 1
        self._kv += len(self._running)
        while self._running and self._running[0][0] <= self._steps:
            self._finish(heapq.heappop(self._running)[2])
        self._start_step()

    def _finish(self, ended: Waiting) -> None:
        request, adapter = ended.request, ended.request.adapter
        assert adapter
        for run, _ in reversed(ended.runs):
            self._arena.pool.close(run)
        self.adapters.release(adapter.digest)
        self._batch.remove(adapter)
        self._row_pages -= adapter.pages
        self._kv -= len(request.prompt) + request.sampling.max_tokens
        self._usage[adapter].tokens += request.sampling.max_tokens - 1  # the outputs not sent
        self._changed = True
        self._send(self.by_ingress([EngineCoreOutput(request.id, 0, "length")])[None])
