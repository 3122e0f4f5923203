"""What lies behind `polyrank.LLM`: the server's own request path, over local ranks."""

import asyncio
import sys
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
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

ABOUT_PROMPT = "prompt_logprobs", "prompt_token_ids"


class OfflineEngine:
    """Its event loop has a thread of its own, since a notebook's is already running."""

    def __init__(self, given: Json) -> None:
        with ExitStack() as held:
            state_dir = held.enter_context(tempfile.TemporaryDirectory(prefix="polyrank-"))
            settings = Settings(**NO_KEYS | given)
            if settings.address or settings.replicas.most > 1:
                raise ValueError("an LLM is one replica on this machine; for more, use a batch")
            settings.state_dir = settings.state_dir or state_dir
            preflight = Preflight(settings, settings.device_among(torch.cuda.device_count))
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
        """The choices of all of them, in order. `model` may be `None`, for the base model."""
        config = self._service.config
        turns = asyncio.Semaphore(2 * config.engine.max_num_seqs)

        async def one(encoder: Encoder) -> Any:
            async with turns:
                reply = encoder.whole(await self._service.complete(encoder.request))
            # A chat has these once, where a completion has them in each choice.
            about_prompt = {key: reply[key] for key in reply.keys() & ABOUT_PROMPT}
            return [choice | about_prompt for choice in reply["choices"]]

        async def every() -> list[Json]:
            encoders = [encoder_for(_parse(fields, config.model_name)) for fields in bodies]
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(one(encoder)) for encoder in encoders]
            return [choice for task in tasks for choice in task.result()]

        return self._call(every)

    def load(self, name: str, source: str) -> None:
        async def load() -> None:
            locate = partial(locate_adapter, source, Path.cwd())
            capacity = await self._service.engine_client.capacity()
            await self._service.registry.load(name, source, locate, capacity, replace=True)

        self._call(load)

    def _call(self, work: Callable[[], Coroutine[None, None, Result]]) -> Result:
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
            future.cancel()  # after an interrupt, so that the engine is free for the next call


def _parse(fields: Json, base: str) -> CompletionBody | ChatBody:
    fields = fields | {"return_token_ids": True, "stream": False}
    fields["model"] = base if fields["model"] is None else fields["model"]
    if "messages" in fields:
        return validated(ChatBody, {"logprobs": True} | fields)
    return validated(CompletionBody, {"logprobs": 0} | fields)
