"""The engine behind `polyrank.LLM`: the server's request path over local ranks, without Ray."""

import asyncio
import sys
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from anyio.from_thread import start_blocking_portal

from cluster.adapters.registry import AdapterRegistry
from cluster.adapters.sources import locate_adapter
from cluster.api.encoder import Encoder
from cluster.api.errors import describe
from cluster.api.fields import validated
from cluster.api.openai.encode import encoder_for
from cluster.api.openai.schema import ChatBody, CompletionBody
from cluster.generation.service import GenerationService
from cluster.state.sweeper import Sweeper
from cluster.transport.local_client import local_client, local_group
from cluster.types import Json
from deploy.config.settings import NO_KEYS, Settings
from deploy.preflight import Preflight

Result = TypeVar("Result")

# Response fields that describe the prompt rather than the output.
ABOUT_PROMPT = "prompt_logprobs", "prompt_token_ids"


class OfflineEngine:
    """A blocking wrapper around one replica, whose ranks are child processes.

    The event loop runs on a separate thread, because the caller's thread may already run one, as in
    a notebook. Methods raise `ValueError` for a bad request, `OSError` for an unreadable file and
    `RuntimeError` for an engine failure. `close()` stops the ranks.
    """

    def __init__(self, given: Json) -> None:
        """Start the ranks, and wait until the model is loaded. `given` holds the settings."""
        with ExitStack() as held:
            state_dir = held.enter_context(tempfile.TemporaryDirectory(prefix="polyrank-"))
            settings = Settings(**NO_KEYS | given)
            if settings.address or settings.replicas.most > 1:
                raise ValueError("an LLM is one replica on this machine; for more, use a batch")
            settings.state_dir = settings.state_dir or state_dir
            preflight = Preflight.on_this_machine(settings)
            preflight.download()
            config = preflight.store(is_server=False)
            engine = replace(config.engine, max_queued_requests=sys.maxsize)
            client = local_client(engine, *held.enter_context(local_group(engine)))
            self._portal = held.enter_context(start_blocking_portal("asyncio"))
            engine_client = held.enter_context(self._portal.wrap_async_context_manager(client))
            held.callback(self._portal.start_task_soon(Sweeper.of(config).run, set).cancel)
            self._service = GenerationService(config, engine_client, AdapterRegistry(config))
            self.close = held.pop_all().close

    def answer(self, bodies: list[Json]) -> list[Json]:
        """Run the requests concurrently, and return all their choices as one list, in order.

        Each body is a completion or chat request. Its `model` may be `None`, for the base model.
        """
        config = self._service.config
        concurrency = asyncio.Semaphore(2 * config.engine.max_num_seqs)

        async def run_one(encoder: Encoder) -> Any:
            async with concurrency:
                reply = encoder.whole(await self._service.complete(encoder.request))
            # A chat response has these fields at its top level, and a completion in each choice.
            # Copy them so that every choice has them.
            about_prompt = {key: reply[key] for key in reply.keys() & ABOUT_PROMPT}
            return [choice | about_prompt for choice in reply["choices"]]

        async def run_all() -> list[Json]:
            encoders = [encoder_for(_parse(fields, config.model_name), config) for fields in bodies]
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(run_one(encoder)) for encoder in encoders]
            return [choice for task in tasks for choice in task.result()]

        return self._call(run_all)

    def load(self, name: str, source: str) -> None:
        """Add or replace the adapter called `name`, from a folder or a Hub id."""

        async def load() -> None:
            locate = partial(locate_adapter, source, Path.cwd(), None)
            capacity = await self._service.engine_client.capacity()
            await self._service.registry.load(name, source, locate, capacity, replace=True)

        self._call(load)

    def _call(self, work: Callable[[], Coroutine[None, None, Result]]) -> Result:
        """Run `work` on the event loop's thread and wait, converting errors to built-in types."""
        future = self._portal.start_task_soon(work)
        try:
            return future.result()
        except OSError:
            raise
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            status, body = describe(cause)
            raise (ValueError if status < 500 else RuntimeError)(
                body["error"]["message"]
            ) from cause
        finally:
            future.cancel()  # after Ctrl-C, abort the requests to free the engine for the next call


def _parse(fields: Json, base: str) -> CompletionBody | ChatBody:
    """Validate a body, asking for the token ids and logprobs that `polyrank.Answer` holds."""
    fields = fields | {"return_token_ids": True, "stream": False}
    fields["model"] = base if fields["model"] is None else fields["model"]
    if "messages" in fields:
        return validated(ChatBody, {"logprobs": True} | fields)
    return validated(CompletionBody, {"logprobs": 0} | fields)
