"""A Serve replica: it owns one tensor-parallel group, and lives only as long as all its ranks.

Serve starts, scales and replaces it. Requests come over its own channel, and not through Serve.
"""

import asyncio
import logging
import os
from functools import partial
from typing import Any

import ray
from ray import serve

from cluster.config import ServiceConfig
from cluster.control.messages import ROUND_S, STATUS_S, ReplicaFailure, ReplicaInfo
from cluster.control.scaling import pressure
from cluster.serve.controller import ask
from cluster.serve.group import FROZEN_S, WorkerGroup
from cluster.transport.replica_server import ReplicaServer
from worker.messages import Ping

logger = logging.getLogger("polyrank")

HANDOVER_S = 5  # for its adapters to be warmed elsewhere, before it stops taking their requests


class Replica:
    async def __init__(self, config: ServiceConfig, controller: Any) -> None:  # type: ignore[misc]
        self._config, self._group = config, WorkerGroup(config)
        self._watcher: asyncio.Task[None] | None = None
        engine = await self._group.start()
        engine.send(Ping())
        messages = aiter(engine)
        capacity = await self._group.unless_one_ends(anext(messages))
        stats = await self._group.unless_one_ends(anext(messages))
        describe = partial(
            ReplicaInfo,
            id=serve.get_replica_context().replica_id.unique_id,
            node=ray.get_runtime_context().get_node_id(),
            pid=os.getpid(),
            rank_pids=tuple(await self._group.pids()),
            capacity=capacity,
            signature=config.signature,
        )
        self._server = ReplicaServer(engine, stats, ray.util.get_node_ip_address(), describe)
        self._watcher = asyncio.create_task(self._watch(controller))

    async def check_health(self) -> None:
        """Serve does not watch a replica's actors. When this raises, it replaces them all."""
        if failure := self._server.failure:
            raise RuntimeError(failure.cause)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"pressure": pressure(self._server.core.stats, self._config.engine.max_num_seqs)}

    async def __del__(self) -> None:
        """Serve waits for this, up to its timeout. What is open then goes on elsewhere."""
        if self._watcher is None or self._watcher.done():
            return
        core = self._server.core
        core.state = "leaving"
        for _ in range(HANDOVER_S):
            if core.assignment.adapters:
                await asyncio.sleep(1)
        core.state = "draining"
        self._server.report()
        while True:
            await asyncio.sleep(STATUS_S)
            if not core.open:
                return

    async def _watch(self, controller: Any) -> None:
        """Each duty goes on until it finds that the replica is lost."""
        duties = (
            self._group.ended(), self._group.frozen(), self._report(), self._carry(),
            self._beat(controller),
        )  # fmt: skip
        tasks = list(map(asyncio.create_task, duties))
        ended = (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0].pop()
        error = ended.exception()
        self._server.fail(failure := ReplicaFailure(repr(error)) if error else ended.result())
        logger.warning("Replica %s is lost: %s", self._server.core.info.id, failure.cause)
        self._group.kill()
        for task in tasks:
            task.cancel()

    async def _carry(self) -> ReplicaFailure:
        await self._server.forward_outputs()
        return await self._group.ended()

    async def _report(self) -> ReplicaFailure:
        timeout = self._config.step_timeout
        while self._server.unanswered * STATUS_S <= timeout:
            self._server.report()
            await asyncio.sleep(STATUS_S)
        # Had a rank been frozen we would know by now, so it may be a request that hangs them.
        crashed = timeout > FROZEN_S
        return ReplicaFailure(f"a step took longer than --step-timeout, {timeout:g} s", crashed)

    async def _beat(self, controller: Any) -> ReplicaFailure:
        core = self._server.core
        while True:
            if reply := await ask(controller.heartbeat, core.heartbeat()):
                core.apply(reply)
            await asyncio.sleep(ROUND_S)
