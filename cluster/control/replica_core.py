"""A replica's part: it shares one engine among ingresses, and reports on it."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cluster.control.load_counter import LoadCounter
from cluster.control.messages import (
    Heartbeat,
    HeartbeatReply,
    ReplicaInfo,
    ReplicaStatus,
    State,
    Usage,
)
from worker.messages import (
    Abort,
    Adapter,
    AdapterAssignment,
    EngineCoreOutput,
    Request,
    SchedulerStats,
)

PROMPT_TOKEN = 0.25  # of the work of an output token, since a prompt's rows share their step

Ingress = TypeVar("Ingress", bound=Hashable)


class ReplicaCore(Generic[Ingress]):
    def __init__(
        self,
        info: ReplicaInfo,
        stats: SchedulerStats,
        to_engine: Callable[[Request | Abort | AdapterAssignment], None],
    ) -> None:
        self.info, self.stats, self.assignment = info, stats, AdapterAssignment()
        self.state: State = "ready"
        self.open: dict[str, tuple[Ingress, Adapter | None]] = {}
        self.ingresses: dict[Ingress, LoadCounter] = {}
        self.epoch = 0
        self._to_engine, self._total = to_engine, LoadCounter()
        self._usage: defaultdict[Adapter | None, Usage] = defaultdict(Usage)

    def connect(self, ingress: Ingress) -> None:
        self.ingresses[ingress] = LoadCounter()

    def disconnect(self, ingress: Ingress) -> None:
        for name in [name for name, (owner, _) in self.open.items() if owner == ingress]:
            self.receive(ingress, Abort(name))
        del self.ingresses[ingress]

    def receive(self, ingress: Ingress, message: Request | Abort) -> None:
        if isinstance(message, Request):
            self.open[message.id] = ingress, message.adapter
            self.ingresses[ingress].add(message.adapter)
            self._total.add(message.adapter)
            usage = self._usage[message.adapter]
            usage.requests += 1
            usage.tokens += PROMPT_TOKEN * len(message.prompt)
        elif message.id in self.open:
            self._close(message.id)
        self._to_engine(message)

    def by_ingress(self, outputs: list[EngineCoreOutput]) -> dict[Ingress, list[EngineCoreOutput]]:
        """One step's updates, as one message for each ingress."""
        sorted_out = defaultdict(list)
        for output in outputs:
            if output.id in self.open:
                ingress, adapter = self.open[output.id]
                sorted_out[ingress].append(output)
                self._usage[adapter].tokens += 1
                if output.finish:
                    self._close(output.id)
        return sorted_out

    def status(self, ingress: Ingress) -> ReplicaStatus:
        return ReplicaStatus(self.state, self.stats, self._total.beyond(self.ingresses[ingress]))

    def heartbeat(self) -> Heartbeat:
        usage = {adapter: Usage() for _, adapter in self.open.values()} | self._usage
        self._usage.clear()
        return Heartbeat(self.info, self.state, self.stats, self.assignment, usage, self.epoch)

    def apply(self, reply: HeartbeatReply) -> None:
        if reply.epoch > self.epoch:
            self.epoch, self.assignment = reply.epoch, reply.assignment
            self._to_engine(reply.assignment)

    def _close(self, name: str) -> None:
        ingress, adapter = self.open.pop(name)
        self.ingresses[ingress].remove(adapter)
        self._total.remove(adapter)
