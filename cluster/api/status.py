"""Monitoring routes: `/health`, `/metrics`, `/v1/cluster`."""

import hashlib
import os
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from cluster.adapters.names import Entry
from cluster.api.caller import CallerView, View
from cluster.api.metrics import ClusterCollector, GatewayCollector
from cluster.config import ServiceConfig
from cluster.control.messages import ReplicaInfo, ReplicaStatus, UnavailableError
from cluster.tenants import NO_TENANT
from cluster.transport.client import ClusterOverview, EngineClient

HEALTH_PATHS = "/health", "/ping", "/health_generate"  # the last two are vLLM's and SGLang's
GATEWAY_METRICS = "/metrics/gateway"
ARENA_STEPS = 20  # in which a tenant sees the use of an arena


def status_routes(config: ServiceConfig, engine_client: EngineClient) -> APIRouter:
    router = APIRouter()

    async def health() -> Response:
        if not engine_client.ready:
            raise UnavailableError("no replica is ready")
        return Response()

    for path in HEALTH_PATHS:
        router.add_api_route(path, health)

    async def survey(view: CallerView) -> tuple[ClusterOverview, list[Entry], dict[str, list[str]]]:
        """A fresh overview of the cluster, the caller's adapters, and their labels by digest."""
        await engine_client.refresh()
        entries, names = await view.entries(), dict[str, list[str]]()
        for entry in entries:
            names.setdefault(entry.engine_digest, []).append(view.label(entry))
        return _visible(engine_client.overview(), view.caller.tenant != NO_TENANT), entries, names

    @router.get("/metrics")
    async def metrics(view: View) -> Response:
        overview, entries, names = await survey(view)
        traffic, for_tenant = view.traffic(overview.traffic, entries), bool(view.caller.tenant.name)
        collector = ClusterCollector(overview, config.model_name, names, traffic, for_tenant)
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    @router.get(GATEWAY_METRICS)
    async def gateway_metrics() -> Response:
        # A gateway polls many times a second and needs no key, so this asks the replicas nothing.
        text = generate_latest(
            GatewayCollector(_visible(engine_client.overview(), bool(config.access.tenants)))
        )
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/cluster")
    async def cluster(view: View) -> JSONResponse:
        overview, entries, names = await survey(view)
        live = {info.id for info in overview.replicas}
        routes = {d: [own for own in ids if own in live] for d, ids in overview.routes.items()}
        return JSONResponse(
            {
                "model": config.model_name,
                "tenant": view.caller.tenant.name or None,
                "tenants": view.caller.all_tenants or [],
                "replicas": [_replica(*item, names) for item in overview.replicas.items()],
                "wanted_replicas": config.replicas.least,
                "starting_replicas": overview.starting,
                "adapter_count": len(entries),
                "registry": _fingerprint(entries),
                "placement": {
                    name: ids for d, ids in routes.items() if ids for name in names.get(d, ())
                },
                "traffic": view.traffic(overview.traffic, entries),
                "controller": overview.controller_pid
                and {"pid": overview.controller_pid, "moves": overview.moves},
                "ingress": {"pid": os.getpid(), "failovers": overview.failovers},
            }
        )

    return router


def _visible(overview: ClusterOverview, to_tenant: bool) -> ClusterOverview:
    """Exact counts would tell a tenant the size of another's prompts and adapters."""

    def coarse(status: ReplicaStatus) -> ReplicaStatus:
        stats, step = status.stats, max(1, status.stats.pages // ARENA_STEPS)
        kv, adapters = (pages // step * step for pages in (stats.kv_pages, stats.adapter_pages))
        return replace(status, stats=replace(stats, kv_pages=kv, adapter_pages=adapters, loads=0))

    if not to_tenant:
        return overview
    replicas = {info: coarse(status) for info, status in overview.replicas.items()}
    return replace(overview, replicas=replicas, moves=0)


def _fingerprint(entries: list[Entry]) -> str:
    """It changes with the caller's adapters, and not with another tenant's."""
    facts = [(e.tenant, e.name, e.record.digest, e.record.created, e.pinned) for e in entries]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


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
