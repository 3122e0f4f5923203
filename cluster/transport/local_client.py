"""Running one replica as child processes on this machine, with no Ray and no failover."""

import asyncio
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait

from cluster.config import INSTALL_ROOT
from cluster.control.dispatch import DispatchLimits
from cluster.control.messages import (
    STATUS_S,
    ReplicaFailure,
    ReplicaInfo,
    RoutingTable,
    UnavailableError,
)
from cluster.control.routing import LeastLoaded
from cluster.transport.channel import from_connection
from cluster.transport.cluster_client import ClusterClient
from cluster.transport.cores import usable_cores
from cluster.transport.replica_server import ReplicaServer
from worker.config import EngineConfig
from worker.distributed.link import connect
from worker.messages import Capacity, Ping

ENDED = "a rank ended; its own message has the cause"


@contextmanager
def local_group(config: EngineConfig) -> Iterator[tuple[Connection, Capacity]]:
    """Start a process for each rank, and block until the model is loaded.

    Yields the connection to rank 0 and the engine's capacity, and kills the ranks on exit. Raises
    `UnavailableError` if a rank exits while it starts.
    """
    size = config.tensor_parallel_size
    threads = max(1, usable_cores() // size)
    with ExitStack() as stack:
        pipes = [stack.enter_context(_rank_process()) for _ in range(size)]
        try:
            for index, pipe in enumerate(pipes):
                pipe.send((config, index, threads))
            address = pipes[0].recv()
            for pipe in pipes[1:]:
                pipe.send(address)
            link = stack.enter_context(connect(address, "client"))
            # The ranks send nothing more on their pipes, so a readable pipe means that one exited.
            if link not in wait([link, *pipes]):
                raise EOFError
            capacity = link.recv()
        except (EOFError, ConnectionError) as error:
            raise UnavailableError(ENDED) from error
        yield link, capacity


@contextmanager
def _rank_process() -> Iterator[Connection]:
    """Start one rank's process, and yield a pipe to it."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "worker.distributed.process", str(theirs.fileno())],
            cwd=INSTALL_ROOT,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
            pass_fds=[theirs.fileno()],
            # So that Ctrl-C in a notebook stops the cell, and not the ranks.
            start_new_session=True,
        )
    with process, ours:
        try:
            yield ours
        finally:
            process.kill()


@asynccontextmanager
async def local_client(
    config: EngineConfig, link: Connection, capacity: Capacity
) -> AsyncIterator[ClusterClient]:
    """A client for the ranks of `local_group`, which run as a cluster of one replica."""

    async def report() -> None:
        while True:
            await asyncio.sleep(STATUS_S)
            server.report()

    async def forward() -> None:
        await server.forward_outputs()
        server.fail(ReplicaFailure(ENDED))

    with ExitStack() as stack:
        (engine := stack.enter_context(closing(await from_connection(link)))).send(Ping())
        describe = partial(
            ReplicaInfo, "local", "", pid=os.getpid(), rank_pids=(), capacity=capacity
        )
        server = ReplicaServer(engine, await anext(aiter(engine)), "127.0.0.1", describe)
        stack.callback(server.listener.close)
        for background in report, forward:
            stack.callback(asyncio.create_task(background()).cancel)
        # A lost replica is never replaced here, so requests do not wait for another.
        limits = DispatchLimits(config.max_queued_requests, wait_s=0, replicas=1)
        client = stack.enter_context(closing(ClusterClient(LeastLoaded(), limits)))
        client.apply_routing_table(RoutingTable(epoch=1, replicas=(server.core.info,)))
        while client.dispatcher.replicas and not client.ready:
            await asyncio.sleep(0.001)
        yield client
