"""A replica's logic: it shares one engine among the ingresses, and reports load and usage."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cluster.control.load_counter import LoadCounter
from cluster.control.messages import (
    Asked,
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

# The work of a prompt token relative to an output token. It is less, because many prompt tokens
# share one step.
PROMPT_TOKEN_WEIGHT = 0.25

Ingress = TypeVar("Ingress", bound=Hashable)  # identifies an ingress's connection


class ReplicaCore(Generic[Ingress]):
    """Tracks which ingress owns each open request. `ReplicaServer` does the I/O for it."""

    def __init__(
        self,
        info: ReplicaInfo,
        stats: SchedulerStats,
        to_engine: Callable[[Request | Abort | AdapterAssignment], None],
    ) -> None:
        self.info, self.stats, self.assignment = info, stats, AdapterAssignment()
        self.state: State = "ready"
        self.paused = False
        self.open: dict[str, tuple[Ingress, Adapter | None]] = {}  # by request id
        self.ingresses: dict[Ingress, LoadCounter] = {}  # the load from each connected ingress
        self.epoch = 0  # of the last `HeartbeatReply` that was applied
        self._relieved = False  # as that reply said
        self._to_engine, self._total = to_engine, LoadCounter()
        self._usage: defaultdict[Adapter | None, Usage] = defaultdict(Usage)
        self._asked = Counter[Asked]()

    @property
    def is_needed(self) -> bool:
        """Whether an ingress is connected that may have no other replica to send requests to."""
        return bool(self.ingresses) and not self._relieved

    def connect(self, ingress: Ingress) -> None:
        self.ingresses[ingress] = LoadCounter()

    def disconnect(self, ingress: Ingress) -> None:
        """Forget an ingress, and abort its open requests."""
        for request_id in [
            request_id for request_id, (owner, _) in self.open.items() if owner == ingress
        ]:
            self.receive(ingress, Abort(request_id))
        del self.ingresses[ingress]

    def receive(self, ingress: Ingress, message: Request | Abort) -> None:
        """Record a request or an abort from an ingress, and pass it to the engine."""
        if isinstance(message, Request):
            self.open[message.id] = ingress, message.adapter
            self.ingresses[ingress].add(message.adapter)
            self._total.add(message.adapter)
            usage = self._usage[message.adapter]
            usage.requests += 1
            usage.tokens += PROMPT_TOKEN_WEIGHT * len(message.prompt)
            if message.adapter and not message.adapter.parts:
                self._asked[message.tenant, message.name] += 1
        elif message.id in self.open:
            self._close(message.id)
        self._to_engine(message)

    def by_ingress(self, outputs: list[EngineCoreOutput]) -> dict[Ingress, list[EngineCoreOutput]]:
        """Group one step's outputs by the ingress that owns each request.

        This also counts their tokens and closes finished requests, so call it once for each step.
        Outputs of aborted requests are dropped.
        """
        grouped = defaultdict(list)
        for output in outputs:
            if output.id in self.open:
                ingress, adapter = self.open[output.id]
                grouped[ingress].append(output)
                self._usage[adapter].tokens += not output.progress
                if output.finish:
                    self._close(output.id)
        return grouped

    def status(self, ingress: Ingress) -> ReplicaStatus:
        others = self._total.minus(self.ingresses[ingress])
        return ReplicaStatus(self.state, self.stats, others, self.paused)

    def heartbeat(self) -> Heartbeat:
        """Build the next heartbeat, and reset the usage counts that it reports."""
        usage = {adapter: Usage() for _, adapter in self.open.values()} | self._usage
        self._usage.clear()
        asked, self._asked = self._asked, Counter()
        return Heartbeat(
            self.info, self.state, self.stats, self.assignment, usage, self.epoch, asked
        )

    def apply(self, reply: HeartbeatReply) -> None:
        """Pass the controller's assignment to the engine, unless the reply is stale."""
        if reply.epoch > self.epoch:
            self.epoch, self.assignment = reply.epoch, reply.assignment
            self._relieved = reply.relieved
            self._to_engine(reply.assignment)

    def _close(self, request_id: str) -> None:
        ingress, adapter = self.open.pop(request_id)
        self.ingresses[ingress].remove(adapter)
        self._total.remove(adapter)
