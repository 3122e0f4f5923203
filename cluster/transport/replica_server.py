"""The replica's side of the transport: it connects the engine to the ingresses."""

from collections.abc import Callable

from cluster.control.messages import Pause, ReplicaFailure, ReplicaInfo
from cluster.control.replica_core import ReplicaCore
from cluster.transport.channel import Channel, listen
from cluster.transport.request_metrics import RequestMetrics
from worker.messages import (
    Abort,
    AdapterAssignment,
    Ping,
    Request,
    ResetPrefixCache,
    SchedulerStats,
)


class ReplicaServer:
    """A `ReplicaCore` with channels to the engine and the ingresses, on one event loop.

    Its owner must run `forward_outputs`, and call `report` every `STATUS_S` seconds.
    """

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
        self.unanswered = 0  # calls of `report` since the engine last answered a ping
        self._engine, self._metrics = engine, RequestMetrics()
        # Ingresses that have sent a `Ping`. They get a status when the engine next sends its stats.
        self._awaiting_status: set[Channel] = set()

    async def forward_outputs(self) -> None:
        """Forward the engine's outputs and stats to the ingresses, until its channel closes."""
        async for message in self._engine:
            if isinstance(message, SchedulerStats):
                self.core.stats, self.unanswered = message, 0
                while self._awaiting_status:
                    self._send_status(self._awaiting_status.pop())
            else:
                self._metrics.received(message)
                for ingress, outputs in self.core.by_ingress(message).items():
                    ingress.send(outputs)

    async def _serve(self, ingress: Channel) -> None:
        """Handle one ingress's connection. When that closes, the ingress's requests are aborted."""
        if self.failure:
            return
        self.core.connect(ingress)
        try:
            self._send_status(ingress)
            async for message in ingress:
                if isinstance(message, Ping):
                    ingress.send(self._metrics.read())
                    self._awaiting_status.add(ingress)
                    self._engine.send(message)
                elif isinstance(message, Pause):
                    self.core.paused = message.paused
                    for each in self.core.ingresses:
                        self._send_status(each)
                elif isinstance(message, ResetPrefixCache):
                    self._engine.send(message)
                else:
                    self.core.receive(ingress, message)
        finally:
            self._awaiting_status.discard(ingress)
            self.core.disconnect(ingress)

    def report(self) -> None:
        """Ping the engine, and send a message to each ingress to show that the replica is alive.

        This does not wait for the engine, so a long step does not look like a lost replica.
        """
        self.unanswered += 1
        self._engine.send(Ping())
        for ingress in self.core.ingresses.keys() - self._awaiting_status:
            self._send_status(ingress)
        # These would take a stale status for the reply to their `Ping`, so they get an empty list
        # of outputs as a keep-alive.
        for ingress in self._awaiting_status:
            ingress.send([])

    def fail(self, failure: ReplicaFailure) -> None:
        """Tell every ingress that this replica is lost, disconnect them, and accept no new ones."""
        self.failure = failure
        for ingress in self.core.ingresses:
            ingress.send(failure)
            ingress.close()

    def _to_engine(self, message: Request | Abort | AdapterAssignment) -> None:
        self._metrics.sent(message)
        self._engine.send(message)

    def _send_status(self, ingress: Channel) -> None:
        ingress.send(self.core.status(ingress))
