"""`--log-requests`: one line of JSON for each request, which never has its text."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.api.caller import ANYONE
from cluster.api.errors import describe, route_path
from cluster.generation.trace import LONGEST_TEXT, RequestTrace, current_trace
from cluster.logs import log_event

ABANDONED = 499  # nginx's status for a client that left


@dataclass
class LogLine:
    route: str
    request_id: str | None = None  # the caller's own
    tenant: str = ""
    status: int = 200
    is_wanted: bool = True


@contextmanager
def logged(line: LogLine) -> Iterator[None]:
    """Trace the request that this block serves, and log `line` at its end, however it ends."""
    current_trace.set(trace := RequestTrace() if line.is_wanted else None)
    try:
        yield
    except BaseException as error:
        line.status = describe(error)[0] if isinstance(error, Exception) else ABANDONED
        raise
    finally:
        current_trace.set(None)
        if trace and line.is_wanted:
            # A stream's status line was sent before its outcome was known.
            status = ABANDONED if trace.is_abandoned else line.status
            log_event(
                request_id=line.request_id and line.request_id[:LONGEST_TEXT],
                route=line.route[:LONGEST_TEXT],
                status=describe(trace.error)[0] if trace.error else status,
                tenant=line.tenant or None,
                **trace.fields(),
            )


def log_requests(app: ASGIApp) -> ASGIApp:
    """ASGI middleware. A GET is logged only if its key is refused, since monitors send many."""

    async def traced(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        route = f"{scope['method']} {route_path(scope)}"
        line = LogLine(route, Headers(scope=scope).get("x-request-id"))

        async def note_status(message: Message) -> None:
            line.status = message.get("status", line.status)
            await send(message)

        with logged(line):
            try:
                return await app(scope, receive, note_status)
            finally:
                line.tenant = scope.get("state", {}).get("caller", ANYONE).tenant.name
                is_read = scope["method"] in ("GET", "HEAD", "OPTIONS")
                line.is_wanted = not is_read or line.status in (401, 403)

    return traced
