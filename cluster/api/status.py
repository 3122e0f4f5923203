"""Monitoring routes: `/health`, `/metrics`, `/v1/cluster`, and the status and docs pages."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from cluster.adapters.registry import AdapterRegistry
from cluster.api.metrics import ClusterCollector, GatewayCollector
from cluster.config import ServiceConfig
from cluster.control.messages import ReplicaInfo, ReplicaStatus, UnavailableError
from cluster.transport.client import ClusterOverview, EngineClient

HEALTH_PATHS = "/health", "/ping", "/health_generate"  # the last two are vLLM's and SGLang's
GATEWAY_METRICS = "/metrics/gateway"
# Static files: URL path -> file name in the `page` folder.
STATIC_FILES = {
    "/": "index.html",
    "/status.css": "status.css",
    "/status.js": "status.js",
    "/docs": "docs.html",
}
# Content-Security-Policy headers.
POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
# The docs page loads third-party files, which it pins by integrity hash.
DOCS_POLICY = "connect-src 'self'; frame-ancestors 'none'"


def status_routes(
    config: ServiceConfig, engine_client: EngineClient, registry: AdapterRegistry
) -> APIRouter:
    router = APIRouter()

    async def health() -> Response:
        if not engine_client.ready:
            raise UnavailableError("no replica is ready")
        return Response()

    for path in HEALTH_PATHS:
        router.add_api_route(path, health)

    async def survey() -> tuple[ClusterOverview, dict[str, list[str]]]:
        """A fresh overview of the cluster, and a map from each digest to its adapter names."""
        await engine_client.refresh()
        names: dict[str, list[str]] = {}
        for name, record in (await registry.names()).records.items():
            names.setdefault(record.digest, []).append(name)
        return engine_client.overview(), names

    for path, file in STATIC_FILES.items():
        router.add_api_route(path, _file_route(file), include_in_schema=False)

    @router.get("/metrics")
    async def metrics() -> Response:
        overview, names = await survey()
        text = generate_latest(ClusterCollector(overview, config.model_name, names))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @router.get(GATEWAY_METRICS)
    async def gateway_metrics() -> Response:
        # A gateway polls many times a second and needs no key, so this asks the replicas nothing.
        text = generate_latest(GatewayCollector(engine_client.overview()))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/cluster")
    async def cluster() -> JSONResponse:
        overview, names = await survey()
        routes = overview.routes
        return JSONResponse(
            {
                "model": config.model_name,
                "replicas": [_replica(*item, names) for item in overview.replicas.items()],
                "adapter_count": sum(map(len, names.values())),
                "placement": {
                    name: routes[digest] for digest in routes for name in names.get(digest, ())
                },
                "traffic": overview.traffic_by(names),
                "controller": overview.controller_pid
                and {"pid": overview.controller_pid, "moves": overview.moves},
                "ingress": {"pid": os.getpid(), "failovers": overview.failovers},
            }
        )

    return router


def _file_route(name: str) -> Callable[[], Response]:
    headers = {"Content-Security-Policy": DOCS_POLICY if name == STATIC_FILES["/docs"] else POLICY}
    return lambda: FileResponse(Path(__file__).with_name("page") / name, headers=headers)


def _replica(
    info: ReplicaInfo, status: ReplicaStatus, names: dict[str, list[str]]
) -> dict[str, Any]:
    stats = status.stats
    return {
        "id": info.id,
        "state": "ready" if status.state == "ready" else "draining",
        "node": info.node,
        "pid": info.pid,
        "running": stats.running,
        "waiting": stats.waiting,
        "pages": {"all": stats.pages, "kv": stats.kv_pages, "adapters": stats.adapter_pages},
        "adapter_loads": stats.loads,
        "fallbacks": info.capacity.fallbacks,
        "ranks": [{"rank": rank, "pid": pid} for rank, pid in enumerate(info.rank_pids)],
        "adapters": sorted(name for digest in stats.resident for name in names.get(digest, ())),
    }
