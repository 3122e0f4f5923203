"""The Serve deployment that serves the API, over HTTP and through its handle.

An ingress has no state that a replacement could not get from the controller and the state dir.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from os import PathLike, fspath
from typing import Any

from fastapi import Request, Response
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_serve_request_context  # Serve has no public name for it
from ray.serve.exceptions import RayServeException
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.adapters.registry import AdapterRegistry
from cluster.api.app import create_app
from cluster.api.calls import Calls, builtin_errors
from cluster.api.drain import Drain
from cluster.api.encoder import Encoder
from cluster.api.fields import validated
from cluster.api.openai.encode import ChatEncoder, CompletionEncoder
from cluster.api.openai.schema import ChatBody, CompletionBody
from cluster.api.pooling import PoolingBody, PoolingEncoder
from cluster.config import ServiceConfig
from cluster.control.messages import ROUND_S
from cluster.control.rate_limits import LimitReport
from cluster.generation.admission import Admission
from cluster.generation.metering import Metering
from cluster.logs import log_to_stderr, logger
from cluster.serve.controller import call_controller
from cluster.serve.http_address import check_not_exposed
from cluster.serve.runtime import lock_default_state_dir
from cluster.serve.update import running_replicas
from cluster.state.storage import open_storage
from cluster.state.usage import UsageLedger
from cluster.text.chat_template import RENDERERS
from cluster.transport.cluster_client import ClusterClient
from cluster.types import Json
from worker.messages import Adapter

POLL_S = 0.05  # seconds between the checks in `Ingress.wait_for_replicas`


class Ingress:
    """Runs the FastAPI app, with its own registry cache and its own connections to the replicas.

    The methods from `chat` to `unload` are the public interface of its handle.
    """

    async def __init__(  # type: ignore[misc]
        self, config: ServiceConfig, controller: Any, replicas: Any
    ) -> None:
        log_to_stderr()
        check_not_exposed(config)
        RENDERERS.start()
        self._registry = AdapterRegistry(config)
        self._cluster_client = ClusterClient.for_service(config)
        self._lock = lock_default_state_dir(config, serve.get_replica_context().app_name)
        self._config, self._replicas, self._drain = config, replicas, Drain()
        self._controller, self._ledger = controller, UsageLedger(open_storage(config.state_dir))
        admission = Admission(
            self._check_limits if config.ingresses > 1 else None, config.ingresses
        )
        self._app = create_app(
            config, self._cluster_client, self._registry, self._drain,
            Metering(self._ledger, admission),
        )  # fmt: skip
        self._calls = Calls(self._app.state.service, "a Serve handle")
        self._follower = asyncio.gather(
            poll_controller(config, controller, self._cluster_client, self._registry),
            self._count_starting(config.replicas.least),
        )
        # Serve stops an old ingress once this constructor returns. In an update, the old ingresses
        # must go on serving until at least half of the running replicas are usable from here.
        while await running_replicas(replicas) > 2 * len(self._cluster_client.dispatcher.ready):
            await self.check_health()
            await asyncio.sleep(ROUND_S)

    async def __call__(self, _: Request) -> Response:
        """Serve's entry for HTTP.

        `serve.ingress` would allow no other FastAPI deployment in a user's application.
        """
        return _AppResponse(self._app)

    async def chat(self, body: Json) -> Json | AsyncGenerator[Json]:
        with builtin_errors():
            encoder = ChatEncoder(validated(ChatBody, body), self._config)
        return await self._answer(encoder)

    async def completions(self, body: Json) -> Json | AsyncGenerator[Json]:
        with builtin_errors():
            encoder = CompletionEncoder(validated(CompletionBody, body), self._config)
        return await self._answer(encoder)

    async def embeddings(self, body: Json) -> Json | AsyncGenerator[Json]:
        with builtin_errors():
            pooling = validated(PoolingBody, body)
            encoder = PoolingEncoder(pooling, "embedding", self._config.model_name)
        return await self._answer(encoder)

    async def load(self, name: str, source: str | PathLike[str]) -> Json:
        config = self._config
        return await self._calls.load(name, fspath(source), config.working_dir, config.home)

    async def unload(self, name: str) -> None:
        await self._calls.unload(name)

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

    async def check_health(self) -> None:
        """Raise if polling the controller has failed, so that Serve restarts this ingress."""
        if self._follower.done():
            self._follower.result()

    async def _answer(self, encoder: Encoder) -> Json | AsyncGenerator[Json]:
        request_id = _get_serve_request_context().request_id or None
        if encoder.request.stream:
            return self._calls.stream(encoder, request_id)
        return await self._calls.complete(encoder, request_id)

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
                    starting = await running_replicas(self._replicas, ["STARTING"])
            self._cluster_client.starting = starting
            await asyncio.sleep(ROUND_S)


class _AppResponse(Response):
    """A response that lets an ASGI application read the request and answer it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception:  # FastAPI has sent a 500 already, and Serve would send a second one
            logger.exception("A request failed")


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
