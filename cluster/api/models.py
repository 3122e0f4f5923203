"""OpenAI's `/v1/models` routes, which list the base model and every adapter."""

import time
from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from cluster.api.caller import View
from cluster.config import ServiceConfig
from cluster.state.snapshot import AdapterRecord
from cluster.transport.client import EngineClient


def model_routes(config: ServiceConfig, engine_client: EngineClient) -> APIRouter:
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
    async def list_models(view: View) -> JSONResponse:
        limit = (await engine_client.capacity()).max_model_len
        adapters = {entry.name: entry.record for entry in (await view.registry.names()).entries()}
        records = dict.fromkeys(config.served_names, base) | adapters
        cards = [card(name, record, limit) for name, record in records.items()]
        return JSONResponse({"object": "list", "data": cards})

    @router.get("/{name:path}")
    async def get_model(name: str, view: View) -> JSONResponse:
        record = await view.registry.find(name) or base
        return JSONResponse(card(name, record, (await engine_client.capacity()).max_model_len))

    return router
