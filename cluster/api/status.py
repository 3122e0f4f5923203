"""How the cluster is doing: for probes, for Prometheus and for people."""

import os
from collections import defaultdict
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from cluster.catalogue import Catalogue
from cluster.config import ServiceConfig
from cluster.control.messages import Member, Status
from cluster.engines import Engines, UnavailableError
from cluster.metrics import exposition


def status_routes(config: ServiceConfig, engines: Engines, catalogue: Catalogue) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        if not engines.ready:
            raise UnavailableError("no replica is ready")
        return Response()

    @router.get("/metrics")
    async def metrics() -> Response:
        await engines.refresh()
        stats = {member.id: status.stats for member, status in engines.overview().replicas.items()}
        return Response(exposition(stats, config.model_name), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/cluster")
    async def cluster() -> JSONResponse:
        await engines.refresh()
        overview, records = engines.overview(), (await catalogue.names()).records
        names, homes = defaultdict(list), overview.homes
        for name, record in records.items():
            names[record.digest].append(name)
        return JSONResponse(
            {
                "model": config.model_name,
                "replicas": [_replica(*own, names) for own in overview.replicas.items()],
                "adapter_count": len(records),
                "placement": {name: homes[digest] for digest in homes for name in names[digest]},
                "controller": overview.controller_pid
                and {"pid": overview.controller_pid, "moves": overview.moves},
                "ingress": {"pid": os.getpid(), "failovers": overview.failovers},
            }
        )

    return router


def _replica(member: Member, status: Status, names: dict[str, list[str]]) -> dict[str, Any]:
    stats = status.stats
    return {
        "id": member.id,
        "state": "ready" if status.state == "ready" else "draining",
        "node": member.node,
        "pid": member.pid,
        "running": stats.running,
        "waiting": stats.waiting,
        "pages": {"all": stats.pages, "kv": stats.kv_pages, "adapters": stats.adapter_pages},
        "adapter_loads": stats.loads,
        "ranks": [{"rank": rank, "pid": pid} for rank, pid in enumerate(member.rank_pids)],
        "adapters": sorted(name for digest in stats.resident for name in names.get(digest, ())),
    }
