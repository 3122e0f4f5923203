"""Serves the static files of the status page and of the API's reference page."""

from collections.abc import Callable
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

FOLDER = Path(__file__).with_name("page")
# Given here because the system's own table may name a type that a browser refuses for a module.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# URL path -> file name in `FOLDER`. These paths need no key: the files hold no data.
STATIC_FILES = {"/": "index.html", "/docs": "docs.html"} | {
    f"/{file.name}": file.name
    for file in sorted(FOLDER.iterdir())
    if file.suffix in (".css", ".js")
}
# Content-Security-Policy headers.
POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
# The docs page loads third-party files, which it pins by integrity hash.
DOCS_POLICY = "connect-src 'self'; frame-ancestors 'none'"


def page_routes() -> APIRouter:
    router = APIRouter()
    for path, name in STATIC_FILES.items():
        router.add_api_route(path, _file_route(name), include_in_schema=False)
    return router


def _file_route(name: str) -> Callable[[], Response]:
    file = FOLDER / name
    headers = {
        "Content-Security-Policy": DOCS_POLICY if name == STATIC_FILES["/docs"] else POLICY,
        # Without this, a browser may mix modules of two releases after an upgrade.
        "Cache-Control": "no-cache",
    }
    return lambda: FileResponse(file, headers=headers, media_type=MEDIA_TYPES[file.suffix])
