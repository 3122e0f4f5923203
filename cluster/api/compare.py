"""`/v1/compare`: several models' answers to one chat, in one stream.

A browser opens only six connections to a server, so the status page cannot use one for each model.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from cluster.api.caller import CallerView, View
from cluster.api.errors import describe
from cluster.api.fields import Body, List
from cluster.api.openai.encode import ChatEncoder
from cluster.api.openai.schema import ChatBody, Message
from cluster.api.responses import DONE, ClosingStream, frame
from cluster.generation.service import GenerationService
from cluster.types import Json

MAX_MODELS, MAX_MESSAGES = 32, 64
MAX_TOKENS = 8192  # of each answer, since Serve keeps in memory what a client has not read


class CompareBody(Body):
    models: Annotated[List[str], Field(min_length=1, max_length=MAX_MODELS)]
    messages: Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int, Field(ge=1, le=MAX_TOKENS)] = MAX_TOKENS
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None


def compare_routes(service: GenerationService) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/compare")
    async def compare(body: CompareBody, view: View) -> Response:
        """Each event has `model`, and `chunk` or `error`. `max_tokens` gives way to the context."""
        held = AsyncExitStack()
        frames = await held.enter_async_context(aclosing(_merged(service, view, body)))
        return ClosingStream(frames, {}, held)

    return router


async def _merged(
    service: GenerationService, view: CallerView, body: CompareBody
) -> AsyncGenerator[bytes]:
    events = asyncio.Queue[Json | None]()  # `None` ends one model's answer

    async def ask(model: str) -> None:
        try:
            fields = {"messages": body.messages, "temperature": body.temperature, "stream": True}
            encoder = ChatEncoder(
                ChatBody.model_construct(None, model=model, **fields), service.config
            )
            request = replace(view.as_own(encoder.request), default_max_tokens=body.max_tokens)
            async with aclosing(service.generate(request)) as batches:
                async for batch in batches:
                    for chunk in encoder.chunks(batch):
                        events.put_nowait({"model": model, "chunk": chunk})
        except Exception as error:  # one model's failure must not end the others' answers
            events.put_nowait({"model": model} | describe(error)[1])
        events.put_nowait(None)

    tasks = [asyncio.create_task(ask(model)) for model in dict.fromkeys(body.models)]
    try:
        for _ in tasks:
            while event := await events.get():
                yield frame(event)
        yield DONE
    finally:
        for task in tasks:
            task.cancel()
