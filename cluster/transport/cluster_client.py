"""`Engines` over a channel to each replica: a dispatcher, with real sockets and a real clock."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import closing, suppress

from cluster.config import ServiceConfig
from cluster.control.dispatch import Dispatcher, Limits
from cluster.control.messages import (
    STATUS_S,
    Failure,
    Member,
    Progress,
    Readings,
    Status,
    UnavailableError,
    View,
)
from cluster.control.routing import ByPlacement, LeastLoaded
from cluster.transport.channel import Channel, dial
from cluster.transport.client import Overview
from worker.messages import Abort, Capacity, Ping, Request

logger = logging.getLogger("polyrank")

PATIENCE_S = 2  # for a fresh status, from a replica in the middle of a long step


class Fleet:
    def __init__(self, config: ServiceConfig) -> None:
        engine, self._wait_s = config.engine, config.failover_timeout
        router = (
            ByPlacement(engine.max_num_seqs) if config.routing == "placement" else LeastLoaded()
        )
        limits = Limits(engine.max_queued_requests, self._wait_s, config.replicas.least)
        self.dispatcher = Dispatcher(self, router, limits, config.signature)
        self.signature = config.signature
        self.controller_pid: int | None = None
        self._view = View()
        self._readings: dict[str, Readings] = {}
        self._capacity: Capacity | None = None
        self._started = asyncio.Event()
        self._inboxes: dict[str, asyncio.Queue[Progress | UnavailableError]] = {}
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._channels: dict[str, Channel] = {}
        self._fresh: dict[str, asyncio.Future[None]] = {}
        self._clock = asyncio.create_task(self._keep_time())

    def follow(self, view: View) -> None:
        self.dispatcher.follow(view)
        self._view = view
        if peers := self.dispatcher.peers.values():
            self._capacity = min((peer.member.capacity for peer in peers), key=lambda c: c.pages)
            self._started.set()

    # As `Engines`:

    @property
    def ready(self) -> bool:
        return bool(self.dispatcher.ready)

    async def capacity(self) -> Capacity:
        if self._capacity is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._started.wait(), self._wait_s)
        if self._capacity is None:
            raise UnavailableError("no replica has started")
        return self._capacity

    async def generate(self, request: Request) -> AsyncGenerator[Progress]:
        inbox = self._inboxes[request.id] = asyncio.Queue()
        try:
            self.dispatcher.submit(request)
            while isinstance(news := await inbox.get(), Progress):
                yield news
                if news.update.finish:
                    return
            raise news
        finally:
            self.dispatcher.cancel(request.id)
            del self._inboxes[request.id]

    async def refresh(self) -> None:
        for replica, channel in self._channels.items():
            self._fresh.setdefault(replica, asyncio.get_running_loop().create_future())
            channel.send(Ping())
        if self._fresh:
            await asyncio.wait(list(self._fresh.values()), timeout=PATIENCE_S)

    def overview(self) -> Overview:
        dispatcher = self.dispatcher
        replicas = {peer.member: peer.status for peer in dispatcher.peers.values() if peer.status}
        return Overview(
            replicas,
            dispatcher.homes,
            self.controller_pid,
            self._view.moves,
            dispatcher.failovers,
            self._view.traffic,
            dict(self._readings),
        )

    # As the dispatcher's `Wires`:

    def connect(self, member: Member) -> None:
        self._readers[member.id] = asyncio.create_task(self._read(member))

    def disconnect(self, replica: str) -> None:
        self._readers.pop(replica).cancel()
        self._channels.pop(replica, None)
        self._readings.pop(replica, None)
        self._refreshed(replica)

    def send(self, replica: str, message: Request | Abort) -> None:
        self._channels[replica].send(message)

    def deliver(self, request_id: str, news: Progress | UnavailableError) -> None:
        self._inboxes[request_id].put_nowait(news)

    async def _read(self, member: Member) -> None:
        failure = Failure("its connection closed")
        with suppress(OSError, EOFError), closing(await dial(member.address)) as channel:
            self._channels[member.id] = channel
            async for message in channel:
                if isinstance(message, Failure):
                    failure = message
                    break
                if isinstance(message, Readings):
                    self._readings[member.id] = message
                    continue
                self.dispatcher.receive(member.id, message)
                if isinstance(message, Status):
                    self._refreshed(member.id)
        if sequences := self.dispatcher.peers[member.id].own.sequences:
            logger.warning("Replica %s left %d sequences: %s", member.id, sequences, failure.cause)
        self.dispatcher.receive(member.id, failure)

    def _refreshed(self, replica: str) -> None:
        if fresh := self._fresh.pop(replica, None):
            fresh.set_result(None)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(STATUS_S)
            self.dispatcher.tick()
