"""The API as Python calls, for a Serve handle, `polyrank.LLM` and `polyrank eval`.

The caller is trusted, and needs no key. Errors are of built-in types, since the caller's process
may be unable to import Polyrank's: `ValueError` for a bad request, `OSError` for a file that cannot
be read, and `RuntimeError` for a failure of the service.
"""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path

from cluster.adapters.sources import locate_adapter
from cluster.api.encoder import Encoder
from cluster.api.errors import describe
from cluster.api.request_log import LogLine, logged
from cluster.api.responses import estimated_bytes
from cluster.control.messages import UnavailableError
from cluster.errors import EngineError
from cluster.generation.service import GenerationService
from cluster.logs import logger
from cluster.state.storage import StateError
from cluster.types import Json


@contextmanager
def builtin_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and not isinstance(error, StateError | UnavailableError):
            kind = next(own for own in type(error).__mro__ if own.__module__ == "builtins")
            raise kind(str(error)) from None
        status, body = describe(error)
        if status == 500 and not isinstance(error, EngineError):
            logger.exception("A call failed")
        is_callers = status < 500 and status != 429
        raise (ValueError if is_callers else RuntimeError)(body["error"]["message"]) from None


class Calls:
    """`caller` says in the log who made a call."""

    def __init__(self, service: GenerationService, caller: str) -> None:
        self.service, self._caller = service, caller
        self._registry = service.registry.by(caller)

    async def complete(self, encoder: Encoder, request_id: str | None = None) -> Json:
        with builtin_errors(), logged(self._log_line(request_id)):
            events = await self.service.complete(encoder.request)
            size = estimated_bytes(encoder.request, events)
            answer: Json = await self.service.threads.by_size(size, lambda: encoder.whole(events))
            return answer

    async def stream(self, encoder: Encoder, request_id: str | None = None) -> AsyncGenerator[Json]:
        with builtin_errors(), logged(self._log_line(request_id)):
            async with aclosing(self.service.generate(encoder.request)) as batches:
                async for events in batches:
                    for chunk in encoder.chunks(events):
                        yield chunk
            for chunk in encoder.last_chunks():
                yield chunk

    async def load(self, name: str, source: str, working_dir: Path, home: Path | None) -> Json:
        """Add or replace an adapter, from a folder, a bucket or a hub id."""
        with builtin_errors():
            locate = partial(locate_adapter, source, working_dir, home)
            capacity = await self.service.engine_client.capacity()
            record = await self._registry.load(name, source, locate, capacity, replace=True)
            return {"name": name, "digest": record.digest, "notices": list(record.notices)}

    async def unload(self, name: str) -> None:
        with builtin_errors():
            await self._registry.unload(name)

    def _log_line(self, request_id: str | None) -> LogLine:
        return LogLine(self._caller, request_id, is_wanted=self.service.config.log_requests)
