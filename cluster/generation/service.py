"""The entry point below all HTTP: a `GenerationRequest` in, and events out."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial

from cluster.adapters.registry import AdapterRegistry, ResolvedModel
from cluster.adapters.validation import check_room
from cluster.config import ServiceConfig
from cluster.control.messages import OverloadedError, UnavailableError
from cluster.errors import InvalidRequestError
from cluster.generation.choice import Choice
from cluster.generation.events import Events
from cluster.generation.images import ChatImages
from cluster.generation.limits import RequestQuota, ResponseSize
from cluster.generation.metering import Metering, RequestMeter
from cluster.generation.pause import PauseGate
from cluster.generation.pooling import PoolingChoice, check_task
from cluster.generation.prepare import prepare
from cluster.generation.prompt import Rendered
from cluster.generation.request import GenerationRequest
from cluster.generation.resolver import AdapterResolver
from cluster.generation.stream import AnyChoice, ChoiceRunner
from cluster.generation.thread_pools import LARGE_BYTES, ThreadPools
from cluster.generation.trace import RequestTrace, current_trace
from cluster.logs import logger
from cluster.tenants import Tenant
from cluster.text.chat import Conversation
from cluster.transport.client import EngineClient
from worker.messages import Capacity

RENDER_THREADS = 2  # for each chat template
GRAMMAR_THREADS = 32
MANY_MESSAGES = 256  # longer conversations are rendered apart from the others


class GenerationService:
    def __init__(
        self,
        config: ServiceConfig,
        engine_client: EngineClient,
        registry: AdapterRegistry,
        metering: Metering | None = None,
    ) -> None:
        """Without `metering`, no usage is recorded and tenants' limits do not apply."""
        self._metering = metering
        self.config, self.engine_client, self.registry = config, engine_client, registry
        self.threads = ThreadPools()
        self._images = ChatImages(config, self.threads)
        self._resolver = AdapterResolver(config, registry, engine_client)
        self._gate = PauseGate(engine_client, config.engine.max_queued_requests)

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Events]:
        """Yields events in batches, so that a slow reader gets fewer and larger chunks.

        Unless the request is a stream, there is one batch with all of them. A request that is
        refused, or for which no replica has room, raises before the first batch. Closing this
        generator aborts the request.
        """
        trace = current_trace.get() or RequestTrace()
        trace.request, trace.is_abandoned = request, True
        try:
            async with (
                self.admitted(request.tenant) as held,
                aclosing(self._generate(request, held, trace)) as batches,
            ):
                async for events in batches:
                    trace.is_abandoned = request.stream
                    yield events
            trace.is_abandoned = False
        except Exception as error:
            trace.error = error
            raise

    @asynccontextmanager
    async def admitted(self, tenant: Tenant) -> AsyncIterator[ExitStack]:
        """Count a request toward its tenant's limits, before any work. Raises `RateLimitError`.

        Yields a stack for whatever else the request holds.
        """
        with ExitStack() as held:
            if self._metering:
                await self._metering.admission.open(tenant, held)
            yield held

    async def _generate(
        self, request: GenerationRequest, held: ExitStack, trace: RequestTrace
    ) -> AsyncGenerator[Events]:
        await self._gate.wait()
        models, capacity = await self._resolve(request), await self.engine_client.capacity()
        for adapter in {model.adapter for model in models if model.adapter}:
            check_room(adapter.pages, capacity)  # a server with a larger arena may have stored it
        for model in set(models):
            check_task(request, model, capacity)
        choices = await self._choices(request, models, capacity, held)
        limit = self.config.access.max_response_bytes
        for_engines = [choice.engine_request for choice in choices]
        trace.add_choices(for_engines, request.n)
        size = ResponseSize(request, for_engines, limit)
        size.add_values(sum(own.size for own in choices if isinstance(own, PoolingChoice)))
        quota = RequestQuota(self.config, capacity, request.n)
        if meter := self._metering and RequestMeter(self._metering, request, for_engines):
            await meter.take_prompts()
        runner = ChoiceRunner(choices, self.engine_client, quota, size, meter)
        try:
            async with aclosing(runner.run(request.stream)) as batches:
                async for events in batches:
                    yield events
        except Exception as error:
            if meter and isinstance(error, UnavailableError):
                meter.refund_if_unstarted()
            if not isinstance(error, OverloadedError):
                logger.warning("Request %s failed: %r", request.id, error)
            raise

    async def complete(self, request: GenerationRequest) -> Events:
        """All the events of a request that is not a stream."""
        (events,) = [events async for events in self.generate(request)]
        return events

    async def render(
        self,
        chat: Conversation,
        model: ResolvedModel,
        capacity: Capacity,
        held: ExitStack,
        choices: int = 1,
    ) -> Rendered:
        """Each template has its own threads, so one that loops delays only its own requests.

        The chat's images count as in use until `held` closes.
        """
        tokenizer, images = (
            model.tokenizer,
            await self._images.load(chat, model, capacity, choices, held),
        )
        chat = replace(chat, variables=self.config.defaults.chat_template_kwargs | chat.variables)
        pool = chat.template(tokenizer), len(chat.messages) > MANY_MESSAGES
        text = await self.threads.run(pool, RENDER_THREADS, partial(chat.render, tokenizer))
        if not images:
            return Rendered(text, is_chat=True)
        find_images = partial(self._images.place, images=images)
        return Rendered(self._images.expand(text, images, tokenizer), True, find_images)

    async def resolve(self, name: str | None, tenant: Tenant) -> ResolvedModel:
        """Like `AdapterRegistry.resolve`, but it also looks in `--lora-resolver-dir`."""
        if name is not None:
            await self._resolver.ensure(name, tenant)
        return await self.registry.of(tenant).resolve(name)

    async def _resolve(self, request: GenerationRequest) -> list[ResolvedModel]:
        """The model or adapter of each prompt. Names are resolved here once, for good."""
        count, names, tenant = len(request.prompts), request.lora_paths, request.tenant
        named = await self.resolve(request.model, tenant)
        if request.mixture:
            if named.adapter or any(names or ()):
                message = "with lora, give the base model's name and no lora_path"
                raise InvalidRequestError(message, "lora")
            for name, _ in request.mixture:
                await self._resolver.ensure(name, tenant)
            return [await self.registry.of(tenant).mix(list(request.mixture))] * count
        if names is None:
            return [named] * count
        if len(names) != count:
            message = f"lora_path has {len(names)} names for {count} prompts"
            raise InvalidRequestError(message, "lora_path")
        found = {name: await self.resolve(name, tenant) for name in set(names)}
        if named.adapter and any(model.adapter != named.adapter for model in found.values()):
            raise InvalidRequestError("model and lora_path name different adapters", "lora_path")
        return [found[name] for name in names]

    async def _choices(
        self,
        request: GenerationRequest,
        models: list[ResolvedModel],
        capacity: Capacity,
        held: ExitStack,
    ) -> list[AnyChoice]:
        def work() -> list[AnyChoice]:
            if request.pooling:
                each = enumerate(zip(rendered, models, strict=True))
                return [PoolingChoice(index, request, *own, capacity) for index, own in each]
            prepared = prepare(request, rendered, models, capacity, self.config)
            return [Choice(index, own, request) for index, own in enumerate(prepared)]

        rendered = [
            await self.render(own, model, capacity, held, request.n)
            if isinstance(own, Conversation)
            else Rendered(own)
            for own, model in zip(request.prompts, models, strict=True)
        ]
        size = sum(len(own.prompt) for own in rendered)
        size += len(rendered) * sum(map(len, request.bad_words))
        size += len(rendered) * len(request.allowed_token_ids or ())
        if request.is_constrained and size <= LARGE_BYTES:
            return await self.threads.run("grammar", GRAMMAR_THREADS, work)
        return await self.threads.by_size(size, work)
