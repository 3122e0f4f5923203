"""Authentication, authorization and body size limits, as ASGI middleware.

The key and `Content-Length` are checked before any of the body is read.
"""

from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.api.caller import ANYONE, Caller
from cluster.api.errors import error_response, route_path
from cluster.api.export import EXPORT_PREFIX
from cluster.api.keys import KeyRing, TenantFile
from cluster.api.pages import STATIC_FILES
from cluster.api.status import GATEWAY_METRICS, HEALTH_PATHS
from cluster.api.uploads import is_upload
from cluster.config import Access, is_loopback, key_digest
from cluster.tenants import NAME, Tenant, TenantKey

# Paths that need no key. The HTML pages and their assets are static and hold no data.
PUBLIC_PATHS = {*HEALTH_PATHS, "/openapi.json", GATEWAY_METRICS, *STATIC_FILES}
# Routes that change adapters. They are matched as prefixes, because the router also accepts a path
# with a trailing slash or newline.
ADMIN_PREFIXES = (
    "/v1/adapters", "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/load_lora_adapter",
    "/unload_lora_adapter",
)  # fmt: skip
# Routes that affect every caller, by any method. They are guarded as changes to adapters are.
CONTROL_PREFIXES = "/pause", "/resume", "/flush_cache", "/reset_prefix_cache"
LOGGED_DIGITS = 8  # of a key's hash: enough to tell keys apart
TENANT_HEADER = "x-polyrank-tenant"
PROXY_HEADERS = "forwarded", "via", "x-real-ip", "x-forwarded-"  # header name prefixes
# Limits on the number of JSON punctuation characters in a body. Parsing blocks the event loop for a
# time that depends more on the number of values than on the number of bytes. Characters inside
# strings count too, so that counting needs no parsing.
MAX_PUNCTUATION = {b",": 5_000_000, b":": 500_000, b"[{": 500_000}


def is_local(request: Request, access: Access) -> bool:
    """Whether the request came directly from a program on this machine.

    Requests through a proxy or from another site's web page do not count. With DNS rebinding, a
    page can resolve its own host name to loopback, but that name still appears in `Host` and
    `Origin`.
    """
    headers = request.headers
    if not (access.on_loopback and request.client and is_loopback(request.client.host)):
        return False
    if any(name.startswith(PROXY_HEADERS) for name in headers):
        return False
    if headers.get("sec-fetch-site") == "cross-site":  # a page's GET has no `Origin`
        return False
    urls = [f"//{headers.get('host', 'localhost')}", *headers.getlist("origin")]
    with suppress(ValueError):
        hosts = [urlsplit(url).hostname or "" for url in urls]
        return all(is_loopback(host) or host in access.allowed_hosts for host in hosts)
    return False


class AccessMiddleware:
    """ASGI middleware that rejects a request with 401, 403 or 413 according to `Access`.

    The body is also measured as it arrives, since `Content-Length` may be absent.
    """

    def __init__(
        self, app: ASGIApp, access: Access, users: KeyRing, admins: KeyRing, tenants: TenantFile
    ) -> None:
        self._app, self._access, self._users, self._admins = app, access, users, admins
        self._tenants = tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, received, marks = Request(scope), 0, dict.fromkeys(MAX_PUNCTUATION, 0)

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(data := message.get("body", b""))
            self._check_size(request, received)
            if not _carries_files(request):
                _count_marks(data, marks)
            return message

        try:
            request.state.caller = self._identify(request)
            self._check_size(request, int(request.headers.get("content-length", 0)))
        except HTTPException as error:
            return await error_response(error, scope)(scope, receive, send)
        return await self._app(scope, counted, send)

    def _identify(self, request: Request) -> Caller:
        """Identify the caller by its key. Raises `HTTPException` if the request is not allowed."""
        access, path = self._access, route_path(request.scope)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        # Anthropic's clients send the second header.
        key = key if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
        presented = key_digest(key.strip().encode("latin-1"))
        is_admin, is_user = self._admins.accepts(presented), self._users.accepts(presented)
        key_name = f"key sha256:{presented.hex()[:LOGGED_DIGITS]}"
        if path in PUBLIC_PATHS:
            return ANYONE
        if is_admin:
            return self._admin(request, presented.hex())._replace(author=f"admin {key_name}")
        is_change = request.method not in ("GET", "HEAD") and path.startswith(ADMIN_PREFIXES)
        is_change |= path.startswith((*CONTROL_PREFIXES, EXPORT_PREFIX))
        tenant_key = self._tenants.current().by_key.get(presented)
        if tenant_key:
            _check_own_header(request, tenant_key.tenant.name)
            if is_change:
                _check_tenants_change(request, tenant_key)
            return Caller.of(tenant_key.tenant)._replace(author=f"tenant's {key_name}")
        action = "changing adapters" if path.startswith(ADMIN_PREFIXES) else "this route"
        if not is_user and (access.api_key or access.tenants or (is_change and access.admin_key)):
            message = "the key is missing or wrong; send it as Authorization: Bearer KEY"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if access.tenants:
            _check_own_header(request, "")
        if is_change and not access.keyless_changes:
            raise HTTPException(403, f"{action} needs the server's --admin-key")
        if is_change and not is_local(request, access):
            raise HTTPException(
                403,
                f"{action} needs --admin-key, except from this machine, through no proxy, "
                "and by the name localhost or one in --allowed-hosts",
            )
        return Caller(presented.hex()) if is_user else ANYONE._replace(author="no key")

    def _admin(self, request: Request, cache_scope: str) -> Caller:
        """The server's admin, who acts for the tenant that the header names, or else sees all."""
        tenants, name = self._tenants.current().by_name, request.headers.get(TENANT_HEADER)
        if not (self._access.tenants and name):
            sees_all = self._access.tenants is not None
            return Caller(
                cache_scope, is_admin=True, all_tenants=tuple(tenants) if sees_all else None
            )
        # The adapters of a tenant that has left the file can still be removed.
        if name not in tenants and not (request.method == "DELETE" and NAME.fullmatch(name)):
            raise HTTPException(404, f"--tenants has no tenant named {name!r:.80}")
        return Caller.of(tenants.get(name) or Tenant(name))._replace(is_admin=True)

    def _check_size(self, request: Request, size: int) -> None:
        flag, limit = "--max-body-size", self._access.max_body_bytes
        if _carries_files(request):
            flag, limit = "--max-upload-size", self._access.max_upload_bytes
        if size > limit:
            raise HTTPException(413, f"the body is larger than {flag}, {limit:,} bytes")


def _check_own_header(request: Request, tenant: str) -> None:
    """The answer is the same for any other name, so it does not show which tenants exist."""
    if request.headers.get(TENANT_HEADER, "") not in ("", tenant):
        raise HTTPException(403, f"{TENANT_HEADER} needs the server's --admin-key")


def _check_tenants_change(request: Request, key: TenantKey) -> None:
    """A tenant's admin key may upload, export, edit and remove adapters, and change no more."""
    path = route_path(request.scope)
    if path.startswith(CONTROL_PREFIXES):
        raise HTTPException(403, "this route needs the server's --admin-key")
    if not key.is_admin:
        action = "exporting" if path.startswith(EXPORT_PREFIX) else "changing"
        raise HTTPException(403, f"{action} adapters needs one of the tenant's admin_keys")
    is_unload = path.removeprefix("/v1").startswith("/unload_lora_adapter")
    if not (is_unload or request.method in ("GET", "PATCH", "DELETE") or _carries_files(request)):
        raise HTTPException(
            403,
            "a tenant's key names no path, URI or hub id for the server to read; upload the files "
            "with PUT /v1/adapters/NAME, or with polyrank adapters add",
        )


def _carries_files(request: Request) -> bool:
    return request.method == "PUT" and is_upload(request)


def _count_marks(data: bytes, counts: dict[bytes, int]) -> None:
    """Add a chunk's JSON punctuation to `counts`, and raise a 413 if a limit is exceeded."""
    for marks, limit in MAX_PUNCTUATION.items():
        counts[marks] += sum(map(data.count, marks))
        if counts[marks] > limit:
            shown = " and ".join(map(repr, marks.decode()))
            raise HTTPException(413, f"the body holds more than {limit:,} of {shown}")
