"""Answering one request body, whole or as a stream, for HTTP, a batch or a script."""

import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from cluster.adapters.registry import AdapterRegistry, ResolvedModel
from cluster.adapters.validation import check_room
from cluster.api.access import OPERATOR, Caller
from cluster.api.errors import ApiError, describe
from cluster.api.openai.encode import ChatFormat, CompletionFormat, Format
from cluster.api.openai.schema import ChatBody, CompletionBody, Conversation
from cluster.config import ServiceConfig
from cluster.control.messages import OverloadedError
from cluster.generation.lanes import HEAVY_BYTES, Lanes
from cluster.generation.limits import RequestQuota, ResponseSize, prompt_bytes, token_bytes
from cluster.generation.prepare import PreparedRequest, make_jobs
from cluster.generation.stream import Choice, ChoiceDelta, run
from cluster.text import chat
from cluster.text.tokenizer import Tokenizer
from cluster.transport.client import EngineClient
from cluster.types import Json
from worker.messages import Capacity

logger = logging.getLogger("polyrank")

RENDERS = 2  # at once, for each chat template
TRIALS = 32  # of grammars, at once
MANY_MESSAGES = 256


class EventStream(StreamingResponse):
    """Releases what the request holds, however the stream ends."""

    def __init__(
        self, events: AsyncGenerator[bytes], headers: dict[str, str], held: AsyncExitStack
    ) -> None:
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


@dataclass(frozen=True)
class GenerationService:
    config: ServiceConfig
    engine_client: EngineClient
    registry: AdapterRegistry
    lanes: Lanes = field(default_factory=Lanes)

    async def answer(
        self, body: CompletionBody | ChatBody, form: Format | None = None, caller: Caller = OPERATOR
    ) -> Response:
        if body.priority < 0 and not (caller.is_admin or self.config.access.allow_priority):
            message = (
                "to go ahead of others, send the admin key; or the server needs --allow-priority"
            )
            raise ApiError(message, "priority", 403)
        form = form or (ChatFormat(body) if isinstance(body, ChatBody) else CompletionFormat(body))
        entries, capacity = await self._entries(body), await self.engine_client.capacity()
        adapters = {entry.adapter for entry in entries}
        for adapter in filter(None, adapters):
            check_room(adapter.pages, capacity)  # it was stored by any server
        jobs = await self._jobs(form.id, body, entries, capacity, caller)
        size = ResponseSize(jobs, body, self.config.access.max_response_bytes)
        choices = [Choice(index, job, body) for index, job in enumerate(jobs)]
        share = RequestQuota(self.config, capacity, body.n)
        async with AsyncExitStack() as held:
            if self.config.log_requests:
                held.callback(_log, form, choices)
            news = run(choices, self.engine_client, body.stream, share, size)
            await held.enter_async_context(aclosing(news))
            # The status line waits for the first token, so that a failure up to then has its code.
            try:
                first = await anext(news)
            except Exception as error:
                if self.config.log_requests or not isinstance(error, OverloadedError):
                    logger.warning("Request %s failed: %r", form.id, error)
                raise
            headers = {"x-polyrank-replica": choices[first[0].index].replica}
            if len(adapters) == 1 and (only := adapters.pop()):
                headers["x-polyrank-adapter"] = only.digest
            if body.stream:
                events = self._events(form, choices, first, news, size)
                return EventStream(events, headers, held.pop_all())
            whole = await self.lanes.by_size(
                _size(first), lambda: _dump(form.whole(first, choices))
            )
            return Response(whole, headers=headers, media_type="application/json")

    async def render(self, body: Conversation, tokenizer: Tokenizer) -> str:
        """A template that loops holds up only the requests that use it."""
        lane = tokenizer.template(bool(body.tools)), len(body.messages) > MANY_MESSAGES
        return await self.lanes.run(lane, RENDERS, partial(chat.render, body, tokenizer))

    async def _jobs(
        self,
        response_id: str,
        body: CompletionBody | ChatBody,
        entries: list[ResolvedModel],
        capacity: Capacity,
        caller: Caller,
    ) -> list[PreparedRequest]:
        prompts: Sequence[str | list[int]]
        if isinstance(body, ChatBody):
            prompts = [await self.render(body, entries[0].tokenizer)]
        else:
            prompts = body.prompt
        work = partial(
            make_jobs, response_id, body, prompts, entries, capacity, self.config, caller.tenant
        )
        size = sum(map(len, prompts))
        if body.is_constrained and size <= HEAVY_BYTES:
            return await self.lanes.run("grammar", TRIALS, work)
        return await self.lanes.by_size(size, work)

    async def _events(
        self,
        form: Format,
        choices: list[Choice],
        first: list[ChoiceDelta],
        news: AsyncGenerator[list[ChoiceDelta]],
        size: ResponseSize,
    ) -> AsyncGenerator[bytes]:
        async def chunks(deltas: list[ChoiceDelta]) -> bytes:
            def encode() -> bytes:
                return b"".join(_event(form.chunk(delta, choices)) for delta in deltas)

            is_light = (estimate := _size(deltas)) <= HEAVY_BYTES
            data = encode() if is_light else await self.lanes.by_size(estimate, encode)
            size.sent += len(data)
            return data

        try:
            yield await chunks(first)
            async for deltas in news:
                yield await chunks(deltas)
        except Exception as error:  # too late for a status code, so it goes in the stream
            logger.warning("Request %s failed: %r", form.id, error)
            yield _event(describe(error)[1])
        else:
            if form.body.stream_options.include_usage:
                yield _event(form.whole([], choices))
        yield b"data: [DONE]\n\n"

    async def _entries(self, body: CompletionBody | ChatBody) -> list[ResolvedModel]:
        """One for each prompt."""
        prompts = 1 if isinstance(body, ChatBody) else len(body.prompt)
        named = await self.registry.resolve(body.model)
        if body.lora:
            if named.adapter or body.lora_path:
                raise ApiError("with lora, give the base model's name and no lora_path", "lora")
            return [await self.registry.mix([(p.name, p.scale) for p in body.lora])] * prompts
        if body.lora_path is None:
            return [named] * prompts
        names = [body.lora_path] * prompts if isinstance(body.lora_path, str) else body.lora_path
        if len(names) != prompts:
            raise ApiError(f"lora_path has {len(names)} names for {prompts} prompts", "lora_path")
        found = {name: await self.registry.resolve(name) for name in set(names)}
        if named.adapter and any(entry.adapter != named.adapter for entry in found.values()):
            raise ApiError("model and lora_path name different adapters", "lora_path")
        return [found[name] for name in names]


def _log(form: Format, choices: list[Choice]) -> None:
    usage = form.usage(choices)
    logger.info(
        "Request %s for %r %s: %d prompt tokens and %d more",
        form.id,
        form.body.model,
        "finished" if all(choice.finished for choice in choices) else "was cut short",
        usage["prompt_tokens"],
        usage["completion_tokens"],
    )


def _size(deltas: list[ChoiceDelta]) -> int:
    """Roughly the bytes of their JSON."""
    scored = (delta for delta in deltas if delta.prompt_logprobs)
    about_prompts = sum(prompt_bytes(delta.job) for delta in scored)
    return about_prompts + sum(len(delta.tokens) * token_bytes(delta.job) for delta in deltas)


def _event(data: Json) -> bytes:
    # Some clients split lines at U+2028 and U+0085, so nothing but ASCII goes into a stream.
    return b"data: " + _dump(data, ensure_ascii=True) + b"\n\n"


def _dump(data: object, ensure_ascii: bool = False) -> bytes:
    return to_json(data, inf_nan_mode="null", ensure_ascii=ensure_ascii)
