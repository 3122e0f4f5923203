"""The placement controller as a Serve deployment, so that Serve restarts it if it dies."""

import asyncio
import math
import os
import time
from collections import defaultdict
from collections.abc import MutableMapping
from typing import Any

from cachetools import TTLCache
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from cluster.config import ServiceConfig
from cluster.control.controller import LISTENING_ROUNDS, PlacementController
from cluster.control.messages import ROUND_S, SILENCE_S, Heartbeat, HeartbeatReply, RoutingTable
from cluster.control.rate_limits import LimitReport, RateLimiter, Refusal
from cluster.serve.runtime import lock_default_state_dir
from cluster.state.header import check_shared
from cluster.state.storage import open_storage
from cluster.state.sweeper import Sweeper
from worker.messages import Adapter

CALL_TIMEOUT_S = 3  # seconds that `call_controller` waits for the controller's reply


class Controller:
    """Runs a `PlacementController` on a timer, the state dir's `Sweeper` and a `RateLimiter`.

    This is Polyrank's controller, which is unrelated to Serve's own controller actor.

    An update replaces the controller long before the replicas and ingresses. So it serves old and
    new ones alike, and keeps those of each `ServiceConfig.signature` apart.
    """

    async def __init__(self, config: ServiceConfig) -> None:  # type: ignore[misc]
        check_shared(open_storage(config.state_dir))
        self._lock = lock_default_state_dir(config, serve.get_replica_context().app_name)
        self._by_signature = defaultdict[str, PlacementController](PlacementController)
        # The start-up sets of the ingresses that have polled lately. The values are unused.
        self._startup_keys: MutableMapping[str, None] = TTLCache(math.inf, SILENCE_S)
        self._limiter = RateLimiter()
        self._background_tasks = asyncio.gather(self._plan(), self._sweep(Sweeper.of(config)))

    def reconfigure(self, _: dict[str, str]) -> None:
        """Do nothing. Serve requires this method of a deployment that has a `user_config`."""

    async def heartbeat(self, beat: Heartbeat) -> HeartbeatReply:
        return self._by_signature[beat.info.signature].heartbeat(beat)

    async def routing_table(
        self, signature: str, startup_key: str, epoch: int, pinned: list[Adapter] | None
    ) -> tuple[RoutingTable, int]:
        """Answer an ingress with its routing table and this process's id."""
        self._startup_keys[startup_key] = None
        return self._by_signature[signature].routing_table(epoch, pinned), os.getpid()

    async def check_limits(self, report: LimitReport) -> list[Refusal | None]:
        return self._limiter.decide(report, time.monotonic())

    async def check_health(self) -> None:
        """Raise if a background task has failed, so that Serve restarts the controller."""
        if self._background_tasks.done():
            self._background_tasks.result()

    async def _plan(self) -> None:
        while True:
            await asyncio.sleep(ROUND_S)
            for logic in self._by_signature.values():
                logic.tick()

    async def _sweep(self, sweeper: Sweeper) -> None:
        # First let heartbeats report which adapters are in use, so that their files are kept.
        await asyncio.sleep(LISTENING_ROUNDS * ROUND_S)
        await sweeper.run(self._in_use, self._startup_keys.keys)

    def _in_use(self) -> set[str]:
        return {digest for logic in self._by_signature.values() for digest in logic.in_use}


async def call_controller(method: Any, *arguments: object) -> Any:
    """Call a method of the controller's handle. Returns `None` if the call fails or times out."""
    try:
        answer = method.remote(*arguments)
        return await asyncio.wait_for(answer, CALL_TIMEOUT_S)
    except TimeoutError:
        answer.cancel()
    except (RayError, RayServeException):
        pass
    return None
