"""`/v1/usage`: the requests and tokens of the caller's tenant, by model."""

import math
from datetime import UTC, datetime

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from cluster.api.caller import View


def usage_routes() -> APIRouter:
    router = APIRouter()

    @router.get("/v1/usage")
    async def usage(
        view: View, since: datetime | None = None, until: datetime | None = None
    ) -> JSONResponse:
        """Sums the hours that overlap `since` and `until`: Unix seconds or ISO 8601, in UTC."""
        table = await view.usage(_seconds(since, 0), _seconds(until, math.inf))
        rows = [
            {"tenant": tenant or None, "model": model} | table[tenant, model]._asdict()
            for tenant, model in sorted(table)
        ]
        return JSONResponse({"object": "list", "data": rows})

    return router


def _seconds(time: datetime | None, default: float) -> float:
    return default if time is None else time.replace(tzinfo=time.tzinfo or UTC).timestamp()
