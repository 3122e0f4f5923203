"""The route that gives back an adapter's stored files.

They come in parts, because Serve keeps in memory all of a response that the client has not read.
"""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse

from cluster.adapters.names import UnknownModelError
from cluster.api.caller import View
from cluster.api.errors import ApiError
from cluster.config import ServiceConfig
from cluster.state.storage import open_storage
from cluster.state.store import Store

EXPORT_PREFIX = "/v1/adapter_files"  # `AccessMiddleware` guards it as it does changes
PART_BYTES = 16 << 20


def export_routes(config: ServiceConfig) -> APIRouter:
    router, store = APIRouter(), Store(open_storage(config.state_dir))

    @router.get(EXPORT_PREFIX + "/{name:path}")
    async def adapter_files(
        name: str, view: View, file: str | None = None, start: Annotated[int, Query(ge=0)] = 0
    ) -> Response:
        """List the files of `NAME` or `NAME@DIGEST`, or give a part of `file` from `start` on."""
        if (entry := (await view.registry.names()).find(name)) is None:
            raise UnknownModelError(name)
        if entry.tenant != view.caller.tenant.name:
            message = f"{name!r} is shared; only the server's --admin-key exports it"
            raise ApiError(message, status=403)
        sizes = await asyncio.to_thread(store.files, folder := entry.record.folder)
        if file is None:
            return JSONResponse({"name": entry.name, "digest": entry.record.digest, "files": sizes})
        if file not in sizes:
            raise ApiError(f"the adapter has no file {file!r:.200}", "file", 404)
        if start >= sizes[file]:
            raise ApiError(f"the file has only {sizes[file]} bytes", "start")
        part = await asyncio.to_thread(store.read_part, folder, file, start, PART_BYTES)
        return Response(part, media_type="application/octet-stream")

    return router
