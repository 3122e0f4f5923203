"""Graceful shutdown: lets in-flight requests finish before the server stops."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.api.errors import ApiError, error_response, route_path
from cluster.api.status import HEALTH_PATHS

POLL_S = 0.05


class Drain:
    """Counts in-flight HTTP requests. Use it only on the application's event loop."""

    def __init__(self) -> None:
        self._open, self._is_stopping = 0, False

    async def finish(self) -> None:
        """Start refusing new work, and return once no request is in flight."""
        self._is_stopping = True
        while self._open:
            await asyncio.sleep(POLL_S)

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Wrap `app`. While draining, `/health` and every method but GET get a 503."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            if self._is_stopping and (
                scope["method"] != "GET" or route_path(scope) in HEALTH_PATHS
            ):
                refusal = ApiError("the server is stopping", status=503)
                return await error_response(refusal, scope)(scope, receive, send)
            self._open += 1
            try:
                return await app(scope, receive, send)
            finally:
                self._open -= 1

        return counted
