"""`Engines` that are one group of child processes, with no Ray and no failover."""

import asyncio
import os
import subprocess
import sys
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, Pipe, wait

from cluster.config import INSTALL_ROOT
from cluster.control.messages import ReplicaOutput, UnavailableError
from cluster.transport.channel import adopt
from cluster.transport.client import ClusterOverview
from worker.config import EngineConfig
from worker.distributed.link import connect
from worker.messages import Abort, Capacity, EngineCoreOutput, Request

ENDED = "a rank ended; its own message has the cause"


@contextmanager
def local_group(config: EngineConfig) -> Iterator[tuple[Connection, Capacity]]:
    """The link to rank 0, once the model is loaded."""
    size = config.tensor_parallel_size
    threads = max(1, len(os.sched_getaffinity(0)) // size)
    with ExitStack() as held:
        pipes = [held.enter_context(_rank_process()) for _ in range(size)]
        try:
            for index, pipe in enumerate(pipes):
                pipe.send((config, index, threads))
            address = pipes[0].recv()
            for pipe in pipes[1:]:
                pipe.send(address)
            link = held.enter_context(connect(address, "client"))
            if link not in wait([link, *pipes]):  # a pipe has no more to say but that it closed
                raise EOFError
            capacity = link.recv()
        except (EOFError, ConnectionError) as error:
            raise UnavailableError(ENDED) from error
        yield link, capacity


@contextmanager
def _rank_process() -> Iterator[Connection]:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "worker.distributed.process", str(theirs.fileno())],
            cwd=INSTALL_ROOT,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C stops a notebook's cell, and not its model
        )
    with process, ours:
        try:
            yield ours
        finally:
            process.kill()


class LocalClient:
    def __init__(self, link: Connection, capacity: Capacity) -> None:
        self._link, self._capacity = link, capacity
        self._inboxes: dict[str, asyncio.Queue[EngineCoreOutput | None]] = {}
        self.ready = False

    async def start(self) -> None:
        """On the loop that will use it."""
        self._channel, self.ready = await adopt(self._link), True
        self._reader = asyncio.create_task(self._read())

    async def capacity(self) -> Capacity:
        return self._capacity

    async def generate(self, request: Request) -> AsyncGenerator[ReplicaOutput]:
        inbox = self._inboxes[request.id] = asyncio.Queue()
        self._channel.send(request)
        try:
            while self.ready and (output := await inbox.get()):
                yield ReplicaOutput("local", output)
                if output.finish:
                    return
            raise UnavailableError(ENDED)
        finally:
            self._channel.send(Abort(request.id))
            del self._inboxes[request.id]

    async def refresh(self) -> None:
        """There are no replicas to ask."""

    def overview(self) -> ClusterOverview:
        return ClusterOverview({}, {}, None, 0, 0)

    async def _read(self) -> None:
        try:
            async for outputs in self._channel:
                for output in outputs:
                    if inbox := self._inboxes.get(output.id):
                        inbox.put_nowait(output)
        finally:
            self.ready = False
            self._channel.close()
            for inbox in self._inboxes.values():
                inbox.put_nowait(None)
