"""The body of a `PUT`: an adapter's files, or where the server can find them."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path, PureWindowsPath

from fastapi import Request
from pydantic import ValidationError
from starlette.datastructures import FormData, UploadFile

from cluster.api.errors import ApiError
from cluster.api.schema import SourceBody
from lora.folder import CONFIG, KNOWN_FILES, PICKLED_WEIGHTS, WEIGHTS

UPLOADED = "upload"  # in place of a source


def is_upload(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


@asynccontextmanager
async def sent_adapter(request: Request) -> AsyncIterator[tuple[str, str | None]]:
    """Its source, and the folder that holds it if it was uploaded."""
    if not is_upload(request):
        try:
            source = SourceBody.model_validate_json(await request.body()).source
        except ValidationError as error:
            message = 'send the files as multipart/form-data, or JSON as {"source": PATH}'
            raise ApiError(message, "source") from error
        yield source, None
        return
    with tempfile.TemporaryDirectory(prefix="polyrank-") as folder:
        async with request.form() as form:
            await asyncio.to_thread(_save, _files(form), Path(folder))
        yield UPLOADED, folder


def _files(form: FormData) -> dict[str, UploadFile]:
    """Only known names reach the disk, so a name in a request can never be a path."""
    files: dict[str, UploadFile] = {}
    for field, part in form.multi_items():
        if not isinstance(part, UploadFile):
            raise ApiError(f"the part {field!r:.100} is not a file; options go in the URL's query")
        name = field if field in KNOWN_FILES else PureWindowsPath(part.filename or "").name
        if name in files:
            raise ApiError(f"the upload holds {name} twice")
        if name in KNOWN_FILES:
            files[name] = part
    for choices in (CONFIG,), (WEIGHTS, PICKLED_WEIGHTS):
        if not files.keys() & choices:
            raise ApiError(f"the upload has no file named {choices[0]}")
    return files


def _save(files: dict[str, UploadFile], folder: Path) -> None:
    for name, part in files.items():
        with (folder / name).open("wb") as file:
            shutil.copyfileobj(part.file, file)
