"""OpenAI's `/v1/models` routes, which list the base model and every adapter."""

import time
from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from cluster.adapters.registry import AdapterRegistry
from cluster.config import ServiceConfig
from cluster.state.snapshot import AdapterRecord
from cluster.transport.client import EngineClient


def model_routes(
    config: ServiceConfig, engine_client: EngineClient, registry: AdapterRegistry
) -> APIRouter:
    router = APIRouter(prefix="/v1/models")
    base = AdapterRecord(digest="", folder="", source=config.model_name, created=int(time.time()))

    def card(name: str, record: AdapterRecord, limit: int) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": record.created,
            "owned_by": "polyrank",
            "root": record.source,
            "parent": None if record is base else base.source,
            "max_model_len": limit,
        }

    @router.get("")
    async def list_models() -> JSONResponse:
        limit = (await engine_client.capacity()).max_model_len
        records = dict.fromkeys(config.served_names, base) | (await registry.names()).records
        cards = [card(name, record, limit) for name, record in records.items()]
        return JSONResponse({"object": "list", "data": cards})

    @router.get("/{name:path}")
    async def get_model(name: str) -> JSONResponse:
        record = base if name in config.served_names else (await registry.names()).record(name)
        return JSONResponse(card(name, record, (await engine_client.capacity()).max_model_len))

    return router
