"""The Serve deployment that serves the HTTP API.

An ingress has no state that a replacement could not get from the controller and the state dir.
"""

import asyncio
from contextlib import suppress
from typing import Any

from fastapi import FastAPI
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from cluster.adapters.registry import AdapterRegistry
from cluster.api.app import create_app
from cluster.api.drain import Drain
from cluster.config import ServiceConfig
from cluster.control.messages import ROUND_S
from cluster.control.rate_limits import LimitReport
from cluster.generation.admission import Admission
from cluster.generation.metering import Metering
from cluster.logs import log_to_stderr
from cluster.serve.controller import call_controller
from cluster.serve.http_address import check_not_exposed
from cluster.serve.runtime import lock_default_state_dir
from cluster.serve.update import running_replicas
from cluster.state.storage import open_storage
from cluster.state.usage import UsageLedger
from cluster.text.chat_template import RENDERERS
from cluster.transport.cluster_client import ClusterClient
from worker.messages import Adapter

POLL_S = 0.05  # seconds between the checks in `Ingress.wait_for_replicas`


class Ingress:
    """Runs the FastAPI app, with its own registry cache and its own connections to the replicas."""

    async def __init__(  # type: ignore[misc]
        self, config: ServiceConfig, controller: Any, _replicas: Any
    ) -> None:
        """`_replicas` is unused. Binding it adds the `Replica` deployment to the application."""
        log_to_stderr()
        check_not_exposed(config)
        RENDERERS.start()
        self._registry = AdapterRegistry(config)
        self._cluster_client = ClusterClient.for_service(config)
        self._lock, self._drain = lock_default_state_dir(config), Drain()
        self._controller, self._ledger = controller, UsageLedger(open_storage(config.state_dir))
        admission = Admission(
            self._check_limits if config.ingresses > 1 else None, config.ingresses
        )
        self._app = create_app(
            config, self._cluster_client, self._registry, self._drain,
            Metering(self._ledger, admission),
        )  # fmt: skip
        self._follower = asyncio.gather(
            poll_controller(config, controller, self._cluster_client, self._registry),
            self._count_starting(config.replicas.least),
        )
        # Serve stops an old ingress once this constructor returns. In an update, the old ingresses
        # must go on serving until at least half of the running replicas are usable from here.
        while await running_replicas() > 2 * len(self._cluster_client.dispatcher.ready):
            await self.check_health()
            await asyncio.sleep(ROUND_S)

    async def wait_for_replicas(self, replicas: int, seconds: float) -> None:
        """Wait until `replicas` replicas are connected and ready, or for at most `seconds`."""
        for _ in range(round(seconds / POLL_S)):
            if len(self._cluster_client.dispatcher.ready) < replicas:
                await asyncio.sleep(POLL_S)

    async def drain(self) -> None:
        """Stop accepting requests, and return once the open ones have finished."""
        await self._drain.finish()
        await self._ledger.flush()

    async def __del__(self) -> None:
        """Serve calls this once a stopping ingress has finished its requests."""
        if hasattr(self, "_ledger"):  # the constructor may have failed
            await self._ledger.flush()

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Serve's hook for an ASGI app that is built in the constructor."""
        return self._app

    async def check_health(self) -> None:
        """Raise if polling the controller has failed, so that Serve restarts this ingress."""
        if self._follower.done():
            self._follower.result()

    async def _check_limits(self, report: LimitReport) -> Any:
        """Requests do not wait for a controller that did not answer the last poll."""
        is_up = self._cluster_client.controller_pid is not None
        return await call_controller(self._controller.check_limits, report) if is_up else None

    async def _count_starting(self, wanted: int) -> None:
        """Serve is asked only while replicas are missing."""
        while True:
            starting = 0
            if len(self._cluster_client.dispatcher.ready) < wanted:
                with suppress(RayError, RayServeException):
                    starting = await running_replicas(["STARTING"])
            self._cluster_client.starting = starting
            await asyncio.sleep(ROUND_S)


async def poll_controller(
    config: ServiceConfig, controller: Any, cluster_client: ClusterClient, registry: AdapterRegistry
) -> None:
    """Poll the controller forever: send it the pinned adapters, and apply its routing table."""
    pinned = asyncio.create_task(registry.pinned_adapters())
    known: list[Adapter] | None = None
    signature = config.signature
    while True:
        # The pinned adapters are read in the background, so that a slow state dir does not delay
        # the discovery of replicas.
        if pinned.done():
            known = pinned.result()
            pinned = asyncio.create_task(registry.pinned_adapters())
        poll = signature, config.startup_key, cluster_client.dispatcher.epoch, known
        answer = await call_controller(controller.routing_table, *poll)
        routing_table, cluster_client.controller_pid = answer or (None, None)
        if routing_table:
            cluster_client.apply_routing_table(routing_table)
        await asyncio.sleep(ROUND_S if cluster_client.ready else ROUND_S / 4)
