"""Listing and changing adapters, by our own routes and by vLLM's."""

from collections.abc import Callable
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse, PlainTextResponse

from cluster.api.errors import ApiError
from cluster.api.schema import LoadBody, PinBody, UnloadBody
from cluster.api.uploads import sent_adapter
from cluster.catalogue import Catalogue
from cluster.config import ServiceConfig
from cluster.engines import Engines, Overview
from cluster.sources import locate_adapter
from cluster.state.listing import Record
from cluster.state.storage import StateError


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def adapter_routes(config: ServiceConfig, engines: Engines, catalogue: Catalogue) -> APIRouter:
    async def guard(request: Request) -> None:
        # The peer is checked too, since on a shared cluster Serve may listen where we did not ask.
        if not (config.on_loopback and request.client and is_loopback(request.client.host)):
            message = "adapters can be changed only on a server that listens on loopback"
            raise ApiError(message, status=403)

    router, changes = APIRouter(prefix="/v1"), APIRouter(dependencies=[Depends(guard)])

    async def load(
        name: str, source: str, locate: Callable[[], Path], param: str, **options: Any
    ) -> Record:
        try:
            return await catalogue.load(name, source, locate, await engines.capacity(), **options)
        except StateError:
            raise
        except OSError as error:
            status = 404 if isinstance(error, FileNotFoundError) else 400
            raise ApiError(str(error), param, status) from error

    async def one_card(name: str, record: Record, status: int = 200) -> JSONResponse:
        pinned = name in (await catalogue.names()).pinned
        return JSONResponse(_card(name, record, pinned, engines.overview()), status)

    @router.get("/adapters")
    async def list_adapters() -> JSONResponse:
        names, overview = await catalogue.names(), engines.overview()
        cards = [_card(n, r, n in names.pinned, overview) for n, r in names.records.items()]
        return JSONResponse({"object": "list", "data": cards})

    @router.get("/adapters/{name:path}")
    async def get_adapter(name: str) -> JSONResponse:
        return await one_card(name, (await catalogue.names()).record(name))

    @changes.put("/adapters/{name:path}")
    async def put_adapter(
        name: str, request: Request, pinned: bool | None = None, replace: bool = True
    ) -> JSONResponse:
        status = 200 if name in (await catalogue.names()).records else 201
        async with sent_adapter(request, config.working_dir) as (source, locate):
            record = await load(name, source, locate, "source", replace=replace, pinned=pinned)
        return await one_card(name, record, status)

    @changes.patch("/adapters/{name:path}")
    async def pin_adapter(name: str, body: PinBody) -> JSONResponse:
        await catalogue.pin(name, body.pinned, await engines.capacity())
        return await get_adapter(name)

    @changes.delete("/adapters/{name:path}")
    async def delete_adapter(name: str) -> JSONResponse:
        await catalogue.unload(name)
        return JSONResponse({"name": name, "object": "adapter", "deleted": True})

    @changes.post("/load_lora_adapter")
    async def load_as_vllm(body: LoadBody) -> PlainTextResponse:
        locate = partial(locate_adapter, body.lora_path, config.working_dir)
        await load(body.lora_name, body.lora_path, locate, "lora_path", replace=body.load_inplace)
        return PlainTextResponse(f"Success: loaded {body.lora_name}")

    @changes.post("/unload_lora_adapter")
    async def unload_as_vllm(body: UnloadBody) -> PlainTextResponse:
        await catalogue.unload(body.lora_name)
        return PlainTextResponse(f"Success: unloaded {body.lora_name}")

    router.include_router(changes)
    return router


def _card(name: str, record: Record, pinned: bool, overview: Overview) -> dict[str, Any]:
    replicas = overview.replicas.items()
    return {
        "name": name,
        "object": "adapter",
        "digest": record.digest,
        "source": record.source,
        "created": record.created,
        "pinned": pinned,
        "replicas": [m.id for m, status in replicas if record.digest in status.stats.resident],
    }
