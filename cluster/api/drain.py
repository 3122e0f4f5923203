"""Letting open answers finish before a server stops."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.api.errors import ApiError, error_response

POLL_S = 0.05


class Drain:
    def __init__(self) -> None:
        self._open, self._is_stopping = 0, False

    async def finish(self) -> None:
        """Turn new work away, and return once no request is open."""
        self._is_stopping = True
        while self._open:
            await asyncio.sleep(POLL_S)

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            if self._is_stopping and (scope["method"] != "GET" or scope["path"] == "/health"):
                refusal = ApiError("the server is stopping", status=503)
                return await error_response(refusal)(scope, receive, send)
            self._open += 1
            try:
                return await app(scope, receive, send)
            finally:
                self._open -= 1

        return counted
