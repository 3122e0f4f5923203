"""Answering a batch's lines, many at a time and with bounded memory."""

import asyncio
import hashlib
import json
import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from cluster.adapters.names import UnknownModelError
from cluster.adapters.registry import AdapterRegistry
from cluster.api.encoder import Encoder
from cluster.api.errors import ApiError, describe
from cluster.api.fields import validated
from cluster.api.openai.encode import encoder_for
from cluster.api.openai.schema import ChatBody, CompletionBody
from cluster.api.pooling import Form, PoolingBody, PoolingEncoder
from cluster.api.request_log import LogLine, logged
from cluster.config import ServiceConfig
from cluster.control.messages import UnavailableError
from cluster.errors import EngineError, InvalidRequestError
from cluster.generation.service import GenerationService
from cluster.logs import logger
from cluster.state.storage import StateError
from cluster.types import Json
from deploy.batch.files import Line, dump_row
from worker.models.files import whole_digest

POOLING_FORMS: dict[str, Form] = {
    "/v1/embeddings": "embedding", "/classify": "classify", "/pooling": "pooling",
}  # fmt: skip
BODIES: dict[str, type[CompletionBody | ChatBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
}
# Lines are read in windows of this many times the rows in flight. A window is sorted by adapter,
# so that an adapter is loaded once for all of its rows there.
WINDOW = 4


class RowIds:
    """Makes a row's id from its line and all else that decides its answer, for `resume`."""

    def __init__(self, config: ServiceConfig, registry: AdapterRegistry) -> None:
        engine, self._config, self._registry = config.engine, config, registry
        self._settings: tuple[object, ...] = (
            whole_digest(engine.model), engine.device, engine.dtype, engine.max_model_len,
            config.chat_template, tuple(config.parsers), config.defaults, config.runner,
            engine.hf_overrides, engine.mm_processor_kwargs, engine.quantization,
            engine.kv_cache_dtype,
        )  # fmt: skip

    async def of_line(self, line: Line) -> str:
        return await self.of(line, _parse(line, self._config)[1])

    async def of(self, line: Line, encoder: Encoder | Exception) -> str:
        versions = []
        for name in _names_in(encoder):
            try:
                record = await self._registry.find(name)
                versions.append(record.digest if record else "base")
            except UnknownModelError:
                versions.append("unknown")
        made_by = hashlib.sha256(repr((self._settings, versions)).encode()).hexdigest()[:12]
        return f"{line.id}_{made_by}"


class BatchRunner:
    def __init__(self, service: GenerationService, ids: RowIds, at_once: int) -> None:
        self.answered = self.failed = 0
        self._service, self._ids = service, ids
        self._window, self._in_flight = WINDOW * at_once, asyncio.Semaphore(at_once)

    async def write(self, lines: Iterator[Line], output: IO[bytes]) -> None:
        """Write a row for each line, in order. Windows overlap, so that no replica is idle."""
        pending: deque[asyncio.Task[bytes]] = deque()
        try:
            while (window := list(islice(lines, self._window))) or pending:
                pending += self._start(window)
                while len(pending) > len(window):
                    output.write(await pending.popleft())
                    output.flush()
                await asyncio.to_thread(os.fsync, output.fileno())
        finally:
            for task in pending:
                task.cancel()

    def _start(self, window: list[Line]) -> list[asyncio.Task[bytes]]:
        parsed = {line: _parse(line, self._service.config) for line in window}
        by_adapter = sorted(window, key=lambda line: _names_in(parsed[line][1]))
        tasks = {line: asyncio.create_task(self._row(line, *parsed[line])) for line in by_adapter}
        return [tasks[line] for line in window]

    async def _row(self, line: Line, custom_id: Any, encoder: Encoder | Exception) -> bytes:
        async with self._in_flight:
            row_id = await self._ids.of(line, encoder)
            status, reply = (
                describe(encoder) if isinstance(encoder, Exception) else await self._ask(encoder)
            )
        error = reply.get("error")
        self.answered += 1
        self.failed += bool(error)
        return dump_row(
            {
                "id": row_id,
                "custom_id": custom_id,
                "response": {"status_code": status, "request_id": reply.get("id"), "body": reply},
                "error": error
                and {"code": error["code"] or error["type"], "message": error["message"]},
            }
        )

    async def _ask(self, encoder: Encoder) -> tuple[int, Json]:
        try:
            with logged(LogLine("batch", is_wanted=self._service.config.log_requests)):
                return 200, encoder.whole(await self._service.complete(encoder.request))
        except Exception as error:
            # An outage is not this row's fault. Stopping leaves the row to the next run.
            is_down = not self._service.engine_client.ready
            if isinstance(error, StateError) or (isinstance(error, UnavailableError) and is_down):
                raise OSError(f"{error}; run the command again to resume") from error
            status, reply = describe(error)
            if status == 500 and not isinstance(error, EngineError):
                logger.exception("A row failed")
            return status, reply


def _names_in(encoder: Encoder | Exception) -> list[str]:
    """The models and adapters that a request names."""
    if isinstance(encoder, Exception):
        return []
    request = encoder.request
    mixed = (name for name, _ in request.mixture)
    return [request.model, *filter(None, request.lora_paths or ()), *mixed]


def _parse(line: Line, config: ServiceConfig) -> tuple[Any, Encoder | Exception]:
    """A line's `custom_id`, and an encoder with its request, or else what is wrong with it."""
    fields: Any = None
    try:
        fields = _fields(line)
        return fields.get("custom_id"), _encoder(fields, config)
    except InvalidRequestError as error:
        return fields and fields.get("custom_id"), error


def _fields(line: Line) -> Json:
    if line.text is None:
        raise ApiError(f"line {line.number} is longer than --max-body-size", status=413)
    try:
        fields = json.loads(line.text.encode())
    except UnicodeError as error:
        raise ApiError(f"line {line.number} is not UTF-8; save the file as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise ApiError(f"line {line.number} is not valid JSON: {error}") from error
    if not (isinstance(fields, dict) and fields):
        raise ApiError(f"line {line.number} must be an object with custom_id, url and body")
    return fields


def _encoder(fields: Json, config: ServiceConfig) -> Encoder:
    url, urls = str(fields.get("url")), [*BODIES, *POOLING_FORMS]
    if fields.get("method", "POST") != "POST" or url not in urls:
        raise ApiError(f"a line must POST to one of {', '.join(urls)}", "url")
    if form := POOLING_FORMS.get(url):
        return PoolingEncoder(validated(PoolingBody, fields.get("body")), form, config.model_name)
    body = validated(BODIES[url], fields.get("body"))
    if body.stream:
        raise ApiError("a batch cannot stream", "stream")
    return encoder_for(body, config)
