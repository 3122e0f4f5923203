"""The body of a `PUT`: an adapter's files, or where the server can find them."""

import asyncio
import filecmp
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path, PureWindowsPath

from fastapi import Request
from pydantic import ValidationError
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from cluster.api.errors import ApiError
from cluster.api.fields import Body, Source
from lora.checkpoint.folder import (
    CONFIG,
    KNOWN_FILES,
    MODEL_CONFIG,
    POOLING_CONFIG,
    SHARD,
    WEIGHT_FILES,
    WEIGHTS,
    pooler_files,
)

UPLOADED = "upload"  # the source that is recorded for an uploaded adapter
BUFFERED_BYTES = 256 << 20  # of all uploads together, that have arrived and are not yet on disk
MAX_PARTS = 1000
# Each known file's path in an adapter's folder, by its bare name, since a part has no folder.
PLACES = {Path(name).name: name for name in KNOWN_FILES if name != POOLING_CONFIG}


class SourceBody(Body):
    source: Source


# The route reads its body itself, so the OpenAPI document needs this description of it.
FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
OPENAPI_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {"type": "object", "properties": {"files": FILES}, "required": ["files"]}
            },
            "application/json": {"schema": SourceBody.model_json_schema()},
        },
    }
}


def is_upload(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


class Uploads:
    """Serve queues a request's body in memory however slowly it is read, with no back-pressure.

    So each upload is read at once, and one that gets too far ahead of the disk is refused.
    """

    def __init__(self) -> None:
        self._buffered = 0

    @asynccontextmanager
    async def sent_adapter(self, request: Request) -> AsyncIterator[tuple[str, str | None]]:
        """Yields the adapter's source, and for an upload, the temporary folder with its files."""
        if not is_upload(request):
            try:
                source = SourceBody.model_validate_json(await request.body()).source
            except ValidationError as error:
                message = 'send the files as multipart/form-data, or JSON as {"source": PATH}'
                raise ApiError(message, "source") from error
            yield source, None
            return
        scratch, thread = tempfile.TemporaryDirectory(prefix="polyrank-"), ThreadPoolExecutor(1)
        try:
            await self._receive(request, _FormWriter(request, Path(scratch.name)), thread)
            yield UPLOADED, scratch.name
        finally:
            thread.submit(scratch.cleanup)  # after the writes that are still queued
            thread.shutdown(wait=False)

    async def _receive(
        self, request: Request, writer: "_FormWriter", thread: ThreadPoolExecutor
    ) -> None:
        run = asyncio.get_running_loop().run_in_executor
        try:
            async for chunk in request.stream():
                if writer.error:
                    raise writer.error
                if self._buffered + len(chunk) > BUFFERED_BYTES:
                    raise ApiError(
                        f"uploads arrive faster than the disk takes them, and only "
                        f"{BUFFERED_BYTES:,} bytes may wait in memory; send this one more slowly",
                        status=429,
                    )
                self._buffered += len(chunk)
                run(thread, writer.write, chunk).add_done_callback(self._written)
            await run(thread, writer.finish)
        except BaseException as error:
            writer.error = writer.error or error  # so that it skips what is still queued
            raise

    def _written(self, write: asyncio.Future[int]) -> None:
        self._buffered -= write.result()


class _FormWriter:
    """Parses a body into a folder. Only known names reach it, so a name can never be a path."""

    def __init__(self, request: Request, folder: Path) -> None:
        self.error: BaseException | None = None
        self._folder, self._parts = folder, 0
        self._has_doubt = False  # whether two different files claim to be one config
        _, options = parse_options_header(request.headers["content-type"])
        if not (boundary := options.get(b"boundary")):
            raise ApiError("the Content-Type of a multipart/form-data body needs a boundary")
        on_disk = {
            "UPLOAD_DIR": str(folder),
            "UPLOAD_DELETE_TMP": False,  # a part that was cut off goes with the folder
            "MAX_MEMORY_FILE_SIZE": 0,
            "MAX_FIELD_SIZE": 1 << 20,
        }
        self._parser = FormParser(
            "multipart/form-data", self._on_field, self._on_file, boundary=boundary, config=on_disk
        )

    def write(self, chunk: bytes) -> int:
        try:
            if not self.error:
                self._parser.write(chunk)
        except ApiError as error:
            self.error = error
        except (FormParserError, OSError) as error:
            status = 503 if isinstance(error, OSError) else 400
            self.error = ApiError(f"the upload cannot be taken: {error!s:.200}", status=status)
        return len(chunk)

    def finish(self) -> None:
        if self.error:
            raise self.error
        for names, wanted in ((CONFIG,), CONFIG), (WEIGHT_FILES, WEIGHTS):
            if not any((self._folder / name).is_file() for name in names):
                raise ApiError(f"the upload has no file named {wanted}")
        if self._has_doubt and pooler_files(self._folder):
            raise ApiError(f"the upload holds {MODEL_CONFIG} twice")

    def _on_field(self, field: Field) -> None:
        name = (field.field_name or b"").decode(errors="replace")
        raise ApiError(f"the part {name!r:.100} is not a file; options go in the URL's query")

    def _on_file(self, file: File) -> None:
        file.close()
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise ApiError(f"an upload may hold at most {MAX_PARTS} files")
        written = self._folder / (file.actual_file_name or b"empty").decode()
        written.touch()  # the parser makes no file for an empty part
        given = (name or b"" for name in (file.field_name, file.file_name))
        names = (PureWindowsPath(name.decode(errors="replace")).name for name in given)
        if name := next((name for name in names if name in PLACES or SHARD.fullmatch(name)), None):
            target = self._folder / PLACES.get(name, name)
            if name == MODEL_CONFIG:  # two files have this bare name, and others may
                with written.open("rb") as text:
                    is_pooling = b'"pooling_mode' in text.read(1 << 16)
                target = self._folder / POOLING_CONFIG if is_pooling else target
                self._has_doubt |= target.exists() and not filecmp.cmp(
                    written, target, shallow=False
                )
            elif target.exists():
                raise ApiError(f"the upload holds {name} twice")
            target.parent.mkdir(exist_ok=True)
            written.rename(target)
        else:
            written.unlink()
