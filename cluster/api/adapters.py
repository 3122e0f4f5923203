"""Routes that list and change adapters: `/v1/adapters`, and vLLM's and SGLang's."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import Field, model_validator

from cluster.adapters.contents import AdapterContents
from cluster.adapters.names import SHORTEST_DIGEST, Entry, UnknownModelError
from cluster.adapters.sources import OutOfBoundsError, locate_adapter, locate_within
from cluster.api.access import is_local
from cluster.api.caller import CallerView, View
from cluster.api.errors import ApiError, describe
from cluster.api.fields import Body, Source
from cluster.api.uploads import OPENAPI_BODY, Uploads
from cluster.config import ServiceConfig
from cluster.state.snapshot import AdapterRecord
from cluster.state.storage import StateError
from cluster.transport.client import ClusterOverview, EngineClient
from lora.checkpoint.refusal import RefusedError

READS_AT_ONCE = 8  # for one list of cards, so that requests can still read adapters' metadata


class UnloadBody(Body):
    lora_name: Annotated[str, Field(min_length=1)]


class LoadBody(UnloadBody):
    lora_path: Source
    load_inplace: bool = False
    pinned: bool | None = None


class UpdateBody(Body):
    pinned: bool | None = None
    digest: Annotated[str, Field(min_length=SHORTEST_DIGEST, max_length=64)] | None = None

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if self.pinned is None and self.digest is None:
            raise ValueError("give pinned, or the digest of a kept version")
        return self


def adapter_routes(config: ServiceConfig, engine_client: EngineClient) -> APIRouter:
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
        view: CallerView,
        name: str,
        source: str,
        locate: Callable[[Path], Path],
        param: str,
        **options: Any,
    ) -> AdapterRecord:
        """Register an adapter. A bad source becomes an `ApiError` about the field `param`."""
        try:
            return await view.registry.load(
                name, source, locate, await engine_client.capacity(), **options
            )
        except StateError:
            raise
        except OutOfBoundsError as error:
            raise ApiError(str(error), param, 403) from error
        except OSError as error:
            status = 404 if isinstance(error, FileNotFoundError) else 400
            raise ApiError(str(error), param, status) from error

    async def load_by_path(body: LoadBody, request: Request, view: CallerView) -> AdapterRecord:
        name, source = body.lora_name, body.lora_path
        options = {"replace": body.load_inplace or config.load_replaces, "pinned": body.pinned}
        return await load(view, name, source, locator(source, request), "lora_path", **options)

    async def as_sglang(change: Awaitable[AdapterRecord | None], view: CallerView) -> JSONResponse:
        """Await a load or an unload, and report its result in SGLang's response format."""
        status, message, changed = 200, "", None
        try:
            changed = await change
        except (ApiError, RefusedError, UnknownModelError) as error:
            status, message = 400, describe(error)[1]["error"]["message"]
        loaded = {e.name: e.record.source for e in (await view.registry.names()).entries()}
        answer = {"success": status == 200, "error_message": message, "loaded_adapters": loaded}
        notices = {"notices": changed.notices} if changed and changed.notices else {}
        return JSONResponse(answer | notices, status)

    async def one_card(name: str, view: CallerView) -> JSONResponse:
        entry, size = (names := await view.registry.names()).entry(name), view.registry.size
        versions = [_version(own) | {"bytes": await size(own)} for own in names.versions(name)]
        details = {"versions": versions}
        contents = await _contents(entry, view)
        return JSONResponse(_card(entry, engine_client.overview()) | contents | details)

    @router.get("/v1/adapters")
    async def list_adapters(view: View, contents: bool = False) -> JSONResponse:
        """With `contents`, each card also says what the adapter changes, which takes longer."""
        entries, overview = await view.entries(), engine_client.overview()
        cards = [_card(own, overview) for own in entries]
        for some in range(0, len(entries) if contents else 0, READS_AT_ONCE):
            reads = (_contents(own, view) for own in entries[some : some + READS_AT_ONCE])
            for index, found in enumerate(await asyncio.gather(*reads), some):
                cards[index] |= found
        return JSONResponse({"object": "list", "data": cards})

    @router.get("/v1/adapters/{name:path}")
    async def get_adapter(name: str, view: View) -> JSONResponse:
        return await one_card(name, view)

    @router.put("/v1/adapters/{name:path}", openapi_extra=OPENAPI_BODY)
    async def put_adapter(
        name: str, request: Request, view: View, pinned: bool | None = None, replace: bool = True
    ) -> JSONResponse:
        status = 200 if (await view.registry.names()).own(name) else 201
        async with uploads.sent_adapter(request) as (source, uploaded):
            locate = (lambda _: Path(uploaded)) if uploaded else locator(source, request)
            record = await load(
                view, name, source, locate, "source", replace=replace, pinned=pinned
            )
        # Another change may have followed, and the answer is about this one.
        entry = Entry(view.caller.tenant.name, name, record, bool(pinned))
        now = (await view.registry.names()).own(name) or entry
        entry = now._replace(record=record)
        card = _card(entry, engine_client.overview()) | await _contents(entry, view)
        return JSONResponse(card, status)

    @router.patch("/v1/adapters/{name:path}")
    async def update_adapter(name: str, body: UpdateBody, view: View) -> JSONResponse:
        """Pin or unpin an adapter, or roll it back to a kept version."""
        await view.registry.update(name, await engine_client.capacity(), body.pinned, body.digest)
        return await one_card(name, view)

    @router.delete("/v1/adapters/{name:path}")
    async def delete_adapter(name: str, view: View) -> JSONResponse:
        await view.registry.unload(name)
        return JSONResponse({"name": name, "object": "adapter", "deleted": True})

    @router.post("/v1/load_lora_adapter")
    async def load_as_vllm(body: LoadBody, request: Request, view: View) -> PlainTextResponse:
        record = await load_by_path(body, request, view)
        notices = (f". Notice: {notice}" for notice in record.notices)
        return PlainTextResponse(f"Success: loaded {body.lora_name}{''.join(notices)}")

    @router.post("/v1/unload_lora_adapter")
    async def unload_as_vllm(body: UnloadBody, view: View) -> PlainTextResponse:
        await view.registry.unload(body.lora_name)
        return PlainTextResponse(f"Success: unloaded {body.lora_name}")

    @router.post("/load_lora_adapter")
    async def load_as_sglang(body: LoadBody, request: Request, view: View) -> JSONResponse:
        return await as_sglang(load_by_path(body, request, view), view)

    @router.post("/unload_lora_adapter")
    async def unload_as_sglang(body: UnloadBody, view: View) -> JSONResponse:
        return await as_sglang(view.registry.unload(body.lora_name), view)

    return router


async def _contents(entry: Entry, view: CallerView) -> dict[str, Any]:
    """The fields of a card that come from the stored files."""
    found = await view.registry.contents(entry)
    fields = found._asdict() if found else dict.fromkeys(AdapterContents._fields)
    return fields | {"bytes": await view.registry.size(entry.record)}


def _version(record: AdapterRecord) -> dict[str, Any]:
    return {"digest": record.digest, "source": record.source, "created": record.created}


def _card(entry: Entry, overview: ClusterOverview) -> dict[str, Any]:
    """An adapter's JSON description. `replicas` lists the replicas on which it is resident."""
    replicas, record = overview.replicas.items(), entry.record
    return {
        "name": entry.name,
        "object": "adapter",
        "tenant": entry.tenant or None,
        **_version(record),
        "bytes": record.size or None,
        "pinned": entry.pinned,
        "notices": record.notices,
        "replicas": [
            info.id for info, status in replicas if entry.engine_digest in status.stats.resident
        ],
    }
