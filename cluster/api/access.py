"""Who may ask, who may change adapters, and how much they may send. No body is read before this."""

import hmac
from ipaddress import ip_address

from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.api.errors import error_response
from cluster.api.status import PAGE
from cluster.api.uploads import is_upload
from cluster.config import Access, key_digest

OPEN = {"/health", "/docs", "/openapi.json", *PAGE}  # the pages hold no data
# Prefixes, since a route also matches with a slash or a newline after it.
CHANGES = (
    "/v1/adapters", "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/load_lora_adapter",
    "/unload_lora_adapter",
)  # fmt: skip


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_local(request: Request, access: Access) -> bool:
    # The peer is checked too, since on a shared cluster Serve may listen where we did not ask.
    return bool(access.on_loopback and request.client and is_loopback(request.client.host))


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, received = Request(scope), 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(request, received)
            return message

        try:
            self._check_key(request)
            self._check_size(request, int(request.headers.get("content-length", 0)))
        except HTTPException as error:
            return await error_response(error)(scope, receive, send)
        return await self._app(scope, counted, send)

    def _check_key(self, request: Request) -> None:
        access = self._access
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        shown = key_digest(key.strip().encode("latin-1")) if scheme.lower() == "bearer" else b""
        is_admin, is_user = (
            bool(own) and hmac.compare_digest(shown, own)
            for own in (access.admin_key, access.api_key)
        )
        if is_admin or path in OPEN:
            return
        is_change = request.method not in ("GET", "HEAD") and path.startswith(CHANGES)
        if not is_user and (access.api_key or (is_change and access.admin_key)):
            message = "the key is missing or wrong; send it as Authorization: Bearer KEY"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if is_change and access.admin_key:
            raise HTTPException(403, "changing adapters needs the admin key")
        if is_change and not is_local(request, access):
            raise HTTPException(403, "except on loopback, changing adapters needs --admin-key")

    def _check_size(self, request: Request, size: int) -> None:
        flag, limit = "--max-body-size", self._access.max_body_bytes
        if request.method == "PUT" and is_upload(request):
            flag, limit = "--max-upload-size", self._access.max_upload_bytes
        if size > limit:
            raise HTTPException(413, f"the body is larger than {flag}, {limit:,} bytes")
