"""Routes that list, load, pin and unload adapters: `/v1/adapters`, and vLLM's and SGLang's."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import Field

from cluster.adapters.registry import AdapterRegistry, UnknownModelError
from cluster.adapters.sources import OutOfBoundsError, locate_adapter, locate_within
from cluster.api.access import is_local
from cluster.api.errors import ApiError, describe
from cluster.api.fields import Body, Source
from cluster.api.uploads import Uploads
from cluster.config import ServiceConfig
from cluster.state.snapshot import AdapterRecord
from cluster.state.storage import StateError
from cluster.transport.client import ClusterOverview, EngineClient
from lora.checkpoint.refusal import RefusedError


class UnloadBody(Body):
    lora_name: Annotated[str, Field(min_length=1)]


class LoadBody(UnloadBody):
    lora_path: Source
    load_inplace: bool = False
    pinned: bool | None = None


class PinBody(Body):
    pinned: bool


def adapter_routes(
    config: ServiceConfig, engine_client: EngineClient, registry: AdapterRegistry
) -> APIRouter:
    """Build the router. `AccessMiddleware`, not these routes, checks who may make changes."""
    router, uploads = APIRouter(), Uploads()

    def locator(source: str, request: Request) -> Callable[[Path], Path]:
        """A function that resolves `source` to a folder, downloading it if it is a hub id or a URI.

        Paths must lie under `--adapter-root`. If that is unset, a local caller may name any path,
        and other callers none.
        """
        root = config.access.adapter_root
        if root is None and is_local(request, config.access):
            return partial(locate_adapter, source, config.working_dir, config.home)
        return partial(locate_within, source, root)

    async def load(
        name: str, source: str, locate: Callable[[Path], Path], param: str, **options: Any
    ) -> AdapterRecord:
        """Register an adapter. A bad source becomes an `ApiError` about the field `param`."""
        try:
            return await registry.load(
                name, source, locate, await engine_client.capacity(), **options
            )
        except StateError:
            raise
        except OutOfBoundsError as error:
            raise ApiError(str(error), param, 403) from error
        except OSError as error:
            status = 404 if isinstance(error, FileNotFoundError) else 400
            raise ApiError(str(error), param, status) from error

    async def load_by_path(body: LoadBody, request: Request) -> AdapterRecord:
        name, source = body.lora_name, body.lora_path
        options = {"replace": body.load_inplace or config.load_replaces, "pinned": body.pinned}
        return await load(name, source, locator(source, request), "lora_path", **options)

    async def as_sglang(change: Awaitable[AdapterRecord | None]) -> JSONResponse:
        """Await a load or an unload, and report its result in SGLang's response format."""
        status, message, changed = 200, "", None
        try:
            changed = await change
        except (ApiError, RefusedError, UnknownModelError) as error:
            status, message = 400, describe(error)[1]["error"]["message"]
        loaded = {name: record.source for name, record in (await registry.names()).records.items()}
        answer = {"success": status == 200, "error_message": message, "loaded_adapters": loaded}
        notices = {"notices": changed.notices} if changed and changed.notices else {}
        return JSONResponse(answer | notices, status)

    async def one_card(name: str, record: AdapterRecord, status: int = 200) -> JSONResponse:
        pinned = name in (await registry.names()).pinned
        return JSONResponse(_card(name, record, pinned, engine_client.overview()), status)

    @router.get("/v1/adapters")
    async def list_adapters() -> JSONResponse:
        names, overview = await registry.names(), engine_client.overview()
        cards = [_card(n, r, n in names.pinned, overview) for n, r in names.records.items()]
        return JSONResponse({"object": "list", "data": cards})

    @router.get("/v1/adapters/{name:path}")
    async def get_adapter(name: str) -> JSONResponse:
        return await one_card(name, (await registry.names()).record(name))

    @router.put("/v1/adapters/{name:path}")
    async def put_adapter(
        name: str, request: Request, pinned: bool | None = None, replace: bool = True
    ) -> JSONResponse:
        status = 200 if name in (await registry.names()).records else 201
        async with uploads.sent_adapter(request) as (source, uploaded):
            locate = (lambda _: Path(uploaded)) if uploaded else locator(source, request)
            record = await load(name, source, locate, "source", replace=replace, pinned=pinned)
        return await one_card(name, record, status)

    @router.patch("/v1/adapters/{name:path}")
    async def pin_adapter(name: str, body: PinBody) -> JSONResponse:
        await registry.pin(name, body.pinned, await engine_client.capacity())
        return await get_adapter(name)

    @router.delete("/v1/adapters/{name:path}")
    async def delete_adapter(name: str) -> JSONResponse:
        await registry.unload(name)
        return JSONResponse({"name": name, "object": "adapter", "deleted": True})

    @router.post("/v1/load_lora_adapter")
    async def load_as_vllm(body: LoadBody, request: Request) -> PlainTextResponse:
        notices = (f". Notice: {notice}" for notice in (await load_by_path(body, request)).notices)
        return PlainTextResponse(f"Success: loaded {body.lora_name}{''.join(notices)}")

    @router.post("/v1/unload_lora_adapter")
    async def unload_as_vllm(body: UnloadBody) -> PlainTextResponse:
        await registry.unload(body.lora_name)
        return PlainTextResponse(f"Success: unloaded {body.lora_name}")

    @router.post("/load_lora_adapter")
    async def load_as_sglang(body: LoadBody, request: Request) -> JSONResponse:
        return await as_sglang(load_by_path(body, request))

    @router.post("/unload_lora_adapter")
    async def unload_as_sglang(body: UnloadBody) -> JSONResponse:
        return await as_sglang(registry.unload(body.lora_name))

    return router


def _card(
    name: str, record: AdapterRecord, pinned: bool, overview: ClusterOverview
) -> dict[str, Any]:
    """An adapter's JSON description. `replicas` lists the replicas on which it is resident."""
    replicas = overview.replicas.items()
    return {
        "name": name,
        "object": "adapter",
        "digest": record.digest,
        "source": record.source,
        "created": record.created,
        "pinned": pinned,
        "notices": record.notices,
        "replicas": [
            info.id for info, status in replicas if record.digest in status.stats.resident
        ],
    }
