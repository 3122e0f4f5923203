"""A replica's sockets: a relay between its engine's channel and those of the ingresses."""

from cluster.control.messages import Failure, Member
from cluster.control.replica_core import Relay
from cluster.transport.channel import Channel
from cluster.transport.request_metrics import Meter
from worker.messages import Abort, Hold, Ping, Request, Stats


class Gateway:
    def __init__(self, engine: Channel, member: Member, stats: Stats) -> None:
        self.relay = Relay[Channel](member, stats, self._to_engine)
        self.failure: Failure | None = None
        self.unanswered = 0  # reports since the engine last answered a ping
        self._engine, self._meter = engine, Meter()
        self._asking: set[Channel] = set()

    async def carry_updates(self) -> None:
        """Until the engine's channel closes."""
        async for message in self._engine:
            if isinstance(message, Stats):
                self.relay.stats, self.unanswered = message, 0
                while self._asking:
                    self._tell(self._asking.pop())
            else:
                self._meter.received(message)
                for ingress, updates in self.relay.sort(message).items():
                    ingress.send(updates)

    async def serve(self, ingress: Channel) -> None:
        if self.failure:
            return
        self.relay.connect(ingress)
        try:
            self._tell(ingress)
            async for message in ingress:
                if isinstance(message, Ping):
                    ingress.send(self._meter.read())
                    self._asking.add(ingress)
                    self._engine.send(message)
                else:
                    self.relay.receive(ingress, message)
        finally:
            self._asking.discard(ingress)
            self.relay.disconnect(ingress)

    def report(self) -> None:
        """Show the ingresses that this replica lives, however long its engine's step."""
        self.unanswered += 1
        self._engine.send(Ping())
        for ingress in self.relay.ingresses.keys() - self._asking:
            self._tell(ingress)
        for ingress in self._asking:  # it wants no stale status, but must not think us silent
            ingress.send([])

    def fail(self, failure: Failure) -> None:
        self.failure = failure
        for ingress in self.relay.ingresses:
            ingress.send(failure)
            ingress.close()

    def _to_engine(self, message: Request | Abort | Hold) -> None:
        self._meter.sent(message)
        self._engine.send(message)

    def _tell(self, ingress: Channel) -> None:
        ingress.send(self.relay.status(ingress))
