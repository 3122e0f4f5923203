"""Listing and changing adapters, by our own routes and by vLLM's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, PlainTextResponse

from cluster.api.access import is_local
from cluster.api.errors import ApiError
from cluster.api.schema import LoadBody, PinBody, UnloadBody
from cluster.api.uploads import sent_adapter
from cluster.catalogue import Catalogue
from cluster.config import ServiceConfig
from cluster.engines import Engines, Overview
from cluster.sources import OutOfBoundsError, locate_adapter, locate_within
from cluster.state.listing import Record
from cluster.state.storage import StateError


def adapter_routes(config: ServiceConfig, engines: Engines, catalogue: Catalogue) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def locator(source: str, request: Request) -> Callable[[], Path]:
        root = config.access.adapter_root
        if root is None and is_local(request, config.access):
            return partial(locate_adapter, source, config.working_dir)
        return partial(locate_within, source, root)

    async def load(
        name: str, source: str, locate: Callable[[], Path], param: str, **options: Any
    ) -> Record:
        try:
            return await catalogue.load(name, source, locate, await engines.capacity(), **options)
        except StateError:
            raise
        except OutOfBoundsError as error:
            raise ApiError(str(error), param, 403) from error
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

    @router.put("/adapters/{name:path}")
    async def put_adapter(
        name: str, request: Request, pinned: bool | None = None, replace: bool = True
    ) -> JSONResponse:
        status = 200 if name in (await catalogue.names()).records else 201
        async with sent_adapter(request) as (source, uploaded):
            locate = partial(Path, uploaded) if uploaded else locator(source, request)
            record = await load(name, source, locate, "source", replace=replace, pinned=pinned)
        return await one_card(name, record, status)

    @router.patch("/adapters/{name:path}")
    async def pin_adapter(name: str, body: PinBody) -> JSONResponse:
        await catalogue.pin(name, body.pinned, await engines.capacity())
        return await get_adapter(name)

    @router.delete("/adapters/{name:path}")
    async def delete_adapter(name: str) -> JSONResponse:
        await catalogue.unload(name)
        return JSONResponse({"name": name, "object": "adapter", "deleted": True})

    @router.post("/load_lora_adapter")
    async def load_as_vllm(body: LoadBody, request: Request) -> PlainTextResponse:
        locate = locator(body.lora_path, request)
        await load(body.lora_name, body.lora_path, locate, "lora_path", replace=body.load_inplace)
        return PlainTextResponse(f"Success: loaded {body.lora_name}")

    @router.post("/unload_lora_adapter")
    async def unload_as_vllm(body: UnloadBody) -> PlainTextResponse:
        await catalogue.unload(body.lora_name)
        return PlainTextResponse(f"Success: unloaded {body.lora_name}")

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
