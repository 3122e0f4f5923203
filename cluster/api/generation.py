"""The completion and chat routes."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from cluster.api.choices import Choice, Delta, run
from cluster.api.errors import describe
from cluster.api.formats import ChatFormat, CompletionFormat, Format, Json
from cluster.api.jobs import JobMaker
from cluster.api.schema import ChatBody, CompletionBody
from cluster.catalogue import Catalogue
from cluster.engines import Engines, OverloadedError
from cluster.inspection import check_room

logger = logging.getLogger("polyrank")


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


def generation_routes(engines: Engines, catalogue: Catalogue) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        return await answer(body, engines, catalogue)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return await answer(body, engines, catalogue)

    return router


async def answer(
    body: CompletionBody | ChatBody, engines: Engines, catalogue: Catalogue
) -> Response:
    async with AsyncExitStack() as held:
        entry = await catalogue.resolve(body.model)
        adapter, tokenizer = entry.adapter, entry.tokenizer
        form = (
            ChatFormat(body, tokenizer)
            if isinstance(body, ChatBody)
            else CompletionFormat(body, tokenizer)
        )
        capacity = await engines.capacity()
        check_room(adapter.pages if adapter else 0, capacity)  # it was stored by any server
        room = capacity.room(adapter)
        maker = JobMaker(tokenizer, entry.vocabulary_size, adapter, room)
        jobs = await asyncio.to_thread(maker.jobs, form.id, body)
        choices = [Choice(index, job, body, tokenizer) for index, job in enumerate(jobs)]
        held.callback(_log, form, choices)
        news = await held.enter_async_context(aclosing(run(choices, engines, body)))
        # The status line waits for the first token, so that a failure up to then has its code.
        try:
            first = await anext(news)
        except Exception as error:
            level = logging.INFO if isinstance(error, OverloadedError) else logging.WARNING
            logger.log(level, "Request %s failed: %r", form.id, error)
            raise
        headers = {"x-polyrank-replica": choices[first[0].index].replica}
        headers |= {"x-polyrank-adapter": adapter.digest} if adapter else {}
        if body.stream:
            return EventStream(_events(form, choices, first, news), headers, held.pop_all())
        whole = await asyncio.to_thread(form.response, first) | {"usage": form.usage(choices)}
        return Response(_dump(whole), headers=headers, media_type="application/json")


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


async def _events(
    form: Format, choices: list[Choice], first: list[Delta], news: AsyncGenerator[list[Delta]]
) -> AsyncGenerator[bytes]:
    def chunks(deltas: list[Delta]) -> bytes:
        return b"".join(_event(form.response([delta])) for delta in deltas)

    try:
        yield chunks(first)
        async for deltas in news:
            yield chunks(deltas)
    except Exception as error:  # too late for a status code, so it goes in the stream
        logger.warning("Request %s failed: %r", form.id, error)
        yield _event(describe(error)[1])
    else:
        if form.body.stream_options.include_usage:
            yield _event(form.response([]) | {"usage": form.usage(choices)})
    yield b"data: [DONE]\n\n"


def _event(data: Json) -> bytes:
    # Some clients split lines at U+2028 and U+0085, so nothing but ASCII goes into a stream.
    return b"data: " + _dump(data, ensure_ascii=True) + b"\n\n"


def _dump(data: Json, ensure_ascii: bool = False) -> bytes:
    return to_json(data, inf_nan_mode="null", ensure_ascii=ensure_ascii)
