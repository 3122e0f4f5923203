"""A replica's part: it shares one engine among ingresses, and reports on it."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cluster.control.load_counter import Tally
from cluster.control.messages import Heartbeat, Member, Orders, State, Status, Usage
from worker.messages import Abort, Adapter, Hold, Request, Stats, Update

PROMPT_TOKEN = 0.25  # of the work of an output token, since a prompt's rows share their step

Ingress = TypeVar("Ingress", bound=Hashable)


class Relay(Generic[Ingress]):
    def __init__(
        self, member: Member, stats: Stats, to_engine: Callable[[Request | Abort | Hold], None]
    ) -> None:
        self.member, self.stats, self.hold = member, stats, Hold()
        self.state: State = "ready"
        self.open: dict[str, tuple[Ingress, Adapter | None]] = {}
        self.ingresses: dict[Ingress, Tally] = {}
        self.epoch = 0
        self._to_engine, self._total = to_engine, Tally()
        self._usage: defaultdict[Adapter | None, Usage] = defaultdict(Usage)

    def connect(self, ingress: Ingress) -> None:
        self.ingresses[ingress] = Tally()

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

    def sort(self, updates: list[Update]) -> dict[Ingress, list[Update]]:
        """One step's updates, as one message for each ingress."""
        sorted_out = defaultdict(list)
        for update in updates:
            if update.id in self.open:
                ingress, adapter = self.open[update.id]
                sorted_out[ingress].append(update)
                self._usage[adapter].tokens += 1
                if update.finish:
                    self._close(update.id)
        return sorted_out

    def status(self, ingress: Ingress) -> Status:
        return Status(self.state, self.stats, self._total.beyond(self.ingresses[ingress]))

    def heartbeat(self) -> Heartbeat:
        usage = {adapter: Usage() for _, adapter in self.open.values()} | self._usage
        self._usage.clear()
        return Heartbeat(self.member, self.state, self.stats, self.hold, usage, self.epoch)

    def obey(self, orders: Orders) -> None:
        if orders.epoch > self.epoch:
            self.epoch, self.hold = orders.epoch, orders.hold
            self._to_engine(orders.hold)

    def _close(self, name: str) -> None:
        ingress, adapter = self.open.pop(name)
        self.ingresses[ingress].remove(adapter)
        self._total.remove(adapter)
