"""The Serve deployment that answers HTTP. It keeps nothing that another could not learn again."""

import asyncio
import logging
from typing import Any

from fastapi import FastAPI

from cluster.adapters.registry import AdapterRegistry
from cluster.api.app import create_app
from cluster.api.drain import Drain
from cluster.config import ServiceConfig
from cluster.control.messages import ROUND_S
from cluster.serve.controller import ask
from cluster.serve.listener import check_not_exposed
from cluster.serve.runtime import hold_state_dir
from cluster.text.chat_template import RENDERERS
from cluster.transport.cluster_client import ClusterClient
from worker.messages import Adapter

POLL_S = 0.05


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ServiceConfig, controller: Any, _replicas: Any
    ) -> None:
        """`_replicas` only makes them part of the application."""
        logger = logging.getLogger("polyrank")
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO)
        check_not_exposed(config)
        RENDERERS.start()
        self._registry, self._cluster_client = (
            AdapterRegistry(config),
            ClusterClient.for_service(config),
        )
        self._lock, self._drain = hold_state_dir(config), Drain()
        self._app = create_app(config, self._cluster_client, self._registry, self._drain)
        self._follower = asyncio.create_task(
            follow(controller, self._cluster_client, self._registry)
        )
        # Beside running replicas, a new ingress should know them before Serve sends it requests.
        await self.linked(1, ROUND_S)

    async def linked(self, replicas: int, seconds: float) -> None:
        """Return once so many replicas are ready, or the time is up."""
        for _ in range(round(seconds / POLL_S)):
            if len(self._cluster_client.dispatcher.ready) < replicas:
                await asyncio.sleep(POLL_S)

    async def drain(self) -> None:
        """Take no more requests, and return once the open ones are answered."""
        await self._drain.finish()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        if self._follower.done():
            self._follower.result()


async def follow(controller: Any, cluster_client: ClusterClient, registry: AdapterRegistry) -> None:
    pinned = asyncio.create_task(registry.pinned_adapters())
    known: list[Adapter] = []
    while True:
        if pinned.done():  # a slow state dir must not keep us from learning of replicas
            known = pinned.result()
            pinned = asyncio.create_task(registry.pinned_adapters())
        answer = await ask(
            controller.routing_table,
            cluster_client.signature,
            cluster_client.dispatcher.epoch,
            known,
        )
        routing_table, cluster_client.controller_pid = answer or (None, None)
        if routing_table:
            cluster_client.follow(routing_table)
        await asyncio.sleep(ROUND_S if cluster_client.ready else ROUND_S / 4)
