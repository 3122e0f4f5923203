"""A replica's sockets: a relay between its engine's channel and those of the ingresses."""

from collections.abc import Callable

from cluster.control.messages import ReplicaFailure, ReplicaInfo
from cluster.control.replica_core import ReplicaCore
from cluster.transport.channel import Channel, listen
from cluster.transport.request_metrics import RequestMetrics
from worker.messages import Abort, AdapterAssignment, Ping, Request, SchedulerStats


class ReplicaServer:
    def __init__(
        self,
        engine: Channel,
        stats: SchedulerStats,
        host: str,
        describe: Callable[..., ReplicaInfo],
    ) -> None:
        """Start to listen on `host`. `describe(address=...)` gives this replica's info."""
        self.listener = listen(host, self._serve)
        info = describe(address=self.listener.address)
        self.core = ReplicaCore[Channel](info, stats, self._to_engine)
        self.failure: ReplicaFailure | None = None
        self.unanswered = 0  # reports since the engine last answered a ping
        self._engine, self._metrics = engine, RequestMetrics()
        self._asking: set[Channel] = set()

    async def forward_outputs(self) -> None:
        """Until the engine's channel closes."""
        async for message in self._engine:
            if isinstance(message, SchedulerStats):
                self.core.stats, self.unanswered = message, 0
                while self._asking:
                    self._tell(self._asking.pop())
            else:
                self._metrics.received(message)
                for ingress, outputs in self.core.by_ingress(message).items():
                    ingress.send(outputs)

    async def _serve(self, ingress: Channel) -> None:
        if self.failure:
            return
        self.core.connect(ingress)
        try:
            self._tell(ingress)
            async for message in ingress:
                if isinstance(message, Ping):
                    ingress.send(self._metrics.read())
                    self._asking.add(ingress)
                    self._engine.send(message)
                else:
                    self.core.receive(ingress, message)
        finally:
            self._asking.discard(ingress)
            self.core.disconnect(ingress)

    def report(self) -> None:
        """Show the ingresses that this replica lives, however long its engine's step."""
        self.unanswered += 1
        self._engine.send(Ping())
        for ingress in self.core.ingresses.keys() - self._asking:
            self._tell(ingress)
        for ingress in self._asking:  # it wants no stale status, but must not think us silent
            ingress.send([])

    def fail(self, failure: ReplicaFailure) -> None:
        self.failure = failure
        for ingress in self.core.ingresses:
            ingress.send(failure)
            ingress.close()

    def _to_engine(self, message: Request | Abort | AdapterAssignment) -> None:
        self._metrics.sent(message)
        self._engine.send(message)

    def _tell(self, ingress: Channel) -> None:
        ingress.send(self.core.status(ingress))
