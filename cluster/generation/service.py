"""The entry point below all HTTP: a `GenerationRequest` in, and events out."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property, partial

from cluster.adapters.registry import AdapterRegistry, ResolvedModel
from cluster.adapters.validation import check_room
from cluster.config import ServiceConfig
from cluster.control.messages import OverloadedError
from cluster.errors import InvalidRequestError
from cluster.generation.choice import Choice
from cluster.generation.events import Events
from cluster.generation.images import ChatImages
from cluster.generation.limits import RequestQuota, ResponseSize
from cluster.generation.prepare import PreparedRequest, Rendered, prepare
from cluster.generation.request import GenerationRequest
from cluster.generation.stream import ChoiceRunner
from cluster.generation.thread_pools import LARGE_BYTES, ThreadPools
from cluster.logs import logger
from cluster.text.chat import Conversation
from cluster.transport.client import EngineClient
from worker.messages import Capacity

RENDER_THREADS = 2  # for each chat template
GRAMMAR_THREADS = 32
MANY_MESSAGES = 256  # longer conversations are rendered apart from the others


@dataclass(frozen=True)
class GenerationService:
    config: ServiceConfig
    engine_client: EngineClient
    registry: AdapterRegistry
    threads: ThreadPools = field(default_factory=ThreadPools)

    @cached_property
    def _images(self) -> ChatImages:
        return ChatImages(self.config, self.threads)

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Events]:
        """Yields events in batches, so that a slow reader gets fewer and larger chunks.

        Unless the request is a stream, there is one batch with all of them. A request that is
        refused, or for which no replica has room, raises before the first batch. Closing this
        generator aborts the request.
        """
        models, capacity = await self._resolve(request), await self.engine_client.capacity()
        for adapter in {model.adapter for model in models if model.adapter}:
            check_room(adapter.pages, capacity)  # a server with a larger arena may have stored it
        prepared = await self._prepare(request, models, capacity)
        choices = [Choice(index, own, request) for index, own in enumerate(prepared)]
        limit = self.config.access.max_response_bytes
        size = ResponseSize(request, [choice.engine_request for choice in choices], limit)
        quota = RequestQuota(self.config, capacity, request.n)
        runner = ChoiceRunner(choices, self.engine_client, quota, size)
        try:
            async with aclosing(runner.run(request.stream)) as batches:
                async for events in batches:
                    yield events
        except Exception as error:
            if self.config.log_requests or not isinstance(error, OverloadedError):
                logger.warning("Request %s failed: %r", request.id, error)
            raise
        finally:
            if self.config.log_requests:
                _log(request, choices)

    async def complete(self, request: GenerationRequest) -> Events:
        """All the events of a request that is not a stream."""
        (events,) = [events async for events in self.generate(request)]
        return events

    async def render(
        self, chat: Conversation, model: ResolvedModel, capacity: Capacity, choices: int = 1
    ) -> Rendered:
        """Each template has its own threads, so one that loops delays only its own requests."""
        tokenizer, images = model.tokenizer, await self._images.load(chat, model, capacity, choices)
        pool = chat.template(tokenizer), len(chat.messages) > MANY_MESSAGES
        text = await self.threads.run(pool, RENDER_THREADS, partial(chat.render, tokenizer))
        if not images:
            return Rendered(text)
        return Rendered(
            self._images.expand(text, images, tokenizer), partial(self._images.place, images=images)
        )

    async def _resolve(self, request: GenerationRequest) -> list[ResolvedModel]:
        """The model or adapter of each prompt. Names are resolved here once, for good."""
        count, names = len(request.prompts), request.lora_paths
        named = await self.registry.resolve(request.model)
        if request.mixture:
            if named.adapter or any(names or ()):
                message = "with lora, give the base model's name and no lora_path"
                raise InvalidRequestError(message, "lora")
            return [await self.registry.mix(list(request.mixture))] * count
        if names is None:
            return [named] * count
        if len(names) != count:
            message = f"lora_path has {len(names)} names for {count} prompts"
            raise InvalidRequestError(message, "lora_path")
        found = {name: await self.registry.resolve(name) for name in set(names)}
        if named.adapter and any(model.adapter != named.adapter for model in found.values()):
            raise InvalidRequestError("model and lora_path name different adapters", "lora_path")
        return [found[name] for name in names]

    async def _prepare(
        self, request: GenerationRequest, models: list[ResolvedModel], capacity: Capacity
    ) -> list[PreparedRequest]:
        rendered = [
            await self.render(own, model, capacity, request.n)
            if isinstance(own, Conversation)
            else Rendered(own)
            for own, model in zip(request.prompts, models, strict=True)
        ]
        work = partial(prepare, request, rendered, models, capacity, self.config)
        size = sum(len(own.prompt) for own in rendered)
        if request.is_constrained and size <= LARGE_BYTES:
            return await self.threads.run("grammar", GRAMMAR_THREADS, work)
        return await self.threads.by_size(size, work)


def _log(request: GenerationRequest, choices: list[Choice]) -> None:
    logger.info(
        "Request %s for %r %s: %d prompt tokens and %d more",
        request.id,
        request.model,
        "finished" if all(choice.finish for choice in choices) else "was cut short",
        sum(len(choice.engine_request.prompt) for choice in choices[:: request.n]),
        sum(choice.generated for choice in choices),
    )
