"""The Serve deployment that owns one tensor-parallel group, and fails if any of its ranks fails.

Serve starts, scales and replaces replicas. Requests do not go through Serve handles: each ingress
connects directly to the replica's `ReplicaServer`.
"""

import asyncio
import os
from functools import partial
from typing import Any

import ray
from ray import serve

from cluster.config import ServiceConfig
from cluster.control.messages import ROUND_S, STATUS_S, ReplicaFailure, ReplicaInfo
from cluster.control.scaling import pressure
from cluster.logs import logger
from cluster.serve.controller import call_controller
from cluster.serve.group import FROZEN_S, WorkerGroup
from cluster.serve.update import is_superseded
from cluster.transport.replica_server import ReplicaServer
from worker.messages import Ping

# Seconds for which a stopping replica keeps serving its adapters, while other replicas load them.
HANDOVER_S = 5


class Replica:
    """Starts a `WorkerGroup`, connects it to the ingresses, and sends heartbeats to the controller.

    The constructor returns once the model is loaded.
    """

    async def __init__(self, config: ServiceConfig, controller: Any) -> None:  # type: ignore[misc]
        self._config, self._controller, self._group = config, controller, WorkerGroup(config)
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
        """Raise if the group has failed, so that Serve replaces the replica and all its ranks.

        Serve does not itself monitor the actors that a replica creates.
        """
        if failure := self._server.failure:
            raise RuntimeError(failure.cause)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve's hook for custom autoscaling metrics, which `by_pressure` reads."""
        return {"pressure": pressure(self._server.core.stats, self._config.engine.max_num_seqs)}

    async def __del__(self) -> None:
        """Shut down gracefully: hand the adapters over, and then finish the open requests.

        Serve waits for this up to its graceful shutdown timeout. Requests that are still open then
        fail over to other replicas.
        """
        if self._watcher is None or self._watcher.done():
            return
        core = self._server.core
        core.state = "leaving"
        for _ in range(HANDOVER_S):
            if core.assignment.adapters or core.is_needed:
                await asyncio.sleep(1)
        # The old ingresses cannot use replicas with the new signature. So the last old replica
        # serves them until Serve has replaced them too, which it does once no old one is running.
        superseded = partial(is_superseded, self._config, self._controller)
        while core.is_needed and not self._server.failure and await superseded():
            await asyncio.sleep(ROUND_S)
        core.state = "draining"
        self._server.report()
        while True:
            await asyncio.sleep(STATUS_S)
            if not core.open:
                return

    async def _watch(self, controller: Any) -> None:
        """Run the background tasks until one ends, which means that the replica has failed.

        Then tell the ingresses, and kill the ranks.
        """
        monitors = (
            self._group.ended(), self._group.frozen(), self._report(), self._forward_outputs(),
            self._send_heartbeats(controller),
        )  # fmt: skip
        tasks = list(map(asyncio.create_task, monitors))
        ended = (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0].pop()
        error = ended.exception()
        self._server.fail(failure := ReplicaFailure(repr(error)) if error else ended.result())
        logger.warning("Replica %s is lost: %s", self._server.core.info.id, failure.cause)
        self._group.kill()
        for task in tasks:
            task.cancel()

    async def _forward_outputs(self) -> ReplicaFailure:
        await self._server.forward_outputs()
        return await self._group.ended()

    async def _report(self) -> ReplicaFailure:
        """Send statuses to the ingresses, until the engine fails to answer for `--step-timeout`."""
        timeout = self._config.step_timeout
        while self._server.unanswered * STATUS_S <= timeout:
            self._server.report()
            await asyncio.sleep(STATUS_S)
        # A frozen rank is detected after `FROZEN_S`. If that time has passed, the ranks are alive
        # and a request may have caused the hang.
        crashed = timeout > FROZEN_S
        return ReplicaFailure(f"a step took longer than --step-timeout, {timeout:g} s", crashed)

    async def _send_heartbeats(self, controller: Any) -> ReplicaFailure:
        core = self._server.core
        while True:
            if reply := await call_controller(controller.heartbeat, core.heartbeat()):
                core.apply(reply)
            await asyncio.sleep(ROUND_S)
