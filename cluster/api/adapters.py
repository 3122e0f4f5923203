"""Listing, loading and unloading adapters, by vLLM's routes."""

from ipaddress import ip_address
from typing import Any

from fastapi import APIRouter, Depends, Request
from fastapi.responses import PlainTextResponse

from cluster.api.errors import ApiError
from cluster.api.schema import LoadBody, UnloadBody
from cluster.catalogue import Catalogue, UnknownModelError
from cluster.config import ServiceConfig
from cluster.engines import Engines


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def adapter_routes(config: ServiceConfig, engines: Engines, catalogue: Catalogue) -> APIRouter:
    router = APIRouter()

    async def cards() -> list[dict[str, Any]]:
        limit = (await engines.capacity()).max_model_len
        return [
            {"id": name, "object": "model", "created": entry.created, "owned_by": "polyrank"}
            | {
                "root": entry.source,
                "parent": entry.adapter and config.model_name,
                "max_model_len": limit,
            }
            for name, entry in catalogue.entries.items()
        ]

    async def guard(request: Request) -> None:
        # The peer is checked too, since on a shared cluster Serve may listen where we did not ask.
        if not (config.accepts_changes and request.client and is_loopback(request.client.host)):
            message = (
                "adapters can be loaded and unloaded only on a server that listens on loopback"
            )
            raise ApiError(message, status=403)

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": await cards()}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        for card in await cards():
            if card["id"] == name:
                return card
        raise UnknownModelError(name)

    @router.post("/v1/load_lora_adapter", dependencies=[Depends(guard)])
    async def load(body: LoadBody) -> PlainTextResponse:
        capacity = await engines.capacity()
        try:
            await catalogue.load(
                body.lora_name, body.lora_path, capacity, replace=body.load_inplace
            )
        except OSError as error:
            status = 404 if isinstance(error, FileNotFoundError) else 400
            raise ApiError(str(error), "lora_path", status) from error
        return PlainTextResponse(f"Success: loaded {body.lora_name}")

    @router.post("/v1/unload_lora_adapter", dependencies=[Depends(guard)])
    async def unload(body: UnloadBody) -> PlainTextResponse:
        catalogue.unload(body.lora_name)
        return PlainTextResponse(f"Success: unloaded {body.lora_name}")

    return router
