"""Sending a request's events as an HTTP response: one JSON document, or server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from cluster.api.encoder import Encoder
from cluster.generation.events import Events, Pooled, Started, TokenDelta
from cluster.generation.limits import VALUE_BYTES, token_bytes
from cluster.generation.request import GenerationRequest
from cluster.generation.service import GenerationService
from cluster.generation.thread_pools import LARGE_BYTES
from cluster.types import Json

HALF_SPENT_TOKENS = 4096  # by this many, a stream may have sent half of --max-response-size
DONE = b"data: [DONE]\n\n"


async def respond(
    service: GenerationService, request: GenerationRequest, encoder: Encoder
) -> Response:
    async with AsyncExitStack() as held:
        batches = await held.enter_async_context(aclosing(service.generate(request)))
        # The status line waits for the first token, so that a failure up to then has its own code.
        first = await anext(batches)
        headers = _headers(request, first)
        if request.stream:
            chunks = _server_sent_events(service, encoder, first, batches)
            return ClosingStream(chunks, headers, held.pop_all())
        size = estimated_bytes(request, first)
        whole = await service.threads.by_size(size, lambda: dump_json(encoder.whole(first)))
        return Response(whole, headers=headers, media_type="application/json")


def dump_json(data: object, ensure_ascii: bool = False) -> bytes:
    """JSON has no infinity, so the log-probability of an impossible token is null."""
    return to_json(data, inf_nan_mode="null", ensure_ascii=ensure_ascii)


class ClosingStream(StreamingResponse):
    """Aborts the request however the response ends, even if the client left before it began."""

    def __init__(
        self, chunks: AsyncGenerator[bytes], headers: dict[str, str], held: AsyncExitStack
    ) -> None:
        super().__init__(chunks, headers=headers, media_type="text/event-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


async def _server_sent_events(
    service: GenerationService, encoder: Encoder, first: Events, batches: AsyncGenerator[Events]
) -> AsyncGenerator[bytes]:
    """Serve queues whatever a client does not read, and a chunk of `/generate` repeats all so far.

    So the bytes that a stream may have sent grow with its tokens, and never reach the limit on a
    response. Events that would pass that allowance are held, and go into one later chunk.
    """

    async def encode(events: Events) -> bytes:
        def work() -> bytes:
            return _frames(encoder, encoder.chunks(events))

        size = estimated_bytes(encoder.request, events)
        return work() if size <= LARGE_BYTES else await service.threads.by_size(size, work)

    limit, tokens, unsent = service.config.access.max_response_bytes, _token_count(first), Events()
    try:
        yield (data := await encode(first))
        sent = len(data)
        async for events in batches:
            tokens += _token_count(events)
            for index, own in events.items():
                unsent.setdefault(index, []).extend(own)
            if sent <= limit * tokens / (tokens + HALF_SPENT_TOKENS):
                yield (data := await encode(unsent))
                sent, unsent = sent + len(data), {}
        last = await encode(unsent) + _frames(encoder, encoder.last_chunks())
    except Exception as error:  # it is too late for a status code, so the error goes in the stream
        last = _frames(encoder, [encoder.error_chunk(error)])
    yield last if encoder.names_events else last + DONE


def frame(chunk: Json, is_named: bool = False) -> bytes:
    """One server-sent event. With `is_named`, the event's name is the chunk's `type`."""
    name = f"event: {chunk['type']}\n".encode() if is_named else b""
    # Some clients split lines at U+2028 and U+0085, so nothing but ASCII goes into a stream.
    return name + b"data: " + dump_json(chunk, ensure_ascii=True) + b"\n\n"


def _frames(encoder: Encoder, chunks: list[Json]) -> bytes:
    return b"".join(frame(chunk, encoder.names_events) for chunk in chunks)


def _headers(request: GenerationRequest, first: Events) -> dict[str, str]:
    started = _starts(first)[0]
    headers = {"x-polyrank-replica": started.replica}
    if started.adapter_digest and len(set(request.lora_paths or ())) <= 1:
        headers["x-polyrank-adapter"] = started.adapter_digest
    return headers


def estimated_bytes(request: GenerationRequest, events: Events) -> int:
    scored = sum(len(started.prompt_logprobs or ()) for started in _starts(events))
    of_prompts = scored * token_bytes(request.prompt_logprobs)
    pooled = (event for own in events.values() for event in own if isinstance(event, Pooled))
    of_prompts += VALUE_BYTES * sum(event.values.size for event in pooled)
    return of_prompts + _token_count(events) * token_bytes(request.logprobs)


def _starts(events: Events) -> list[Started]:
    return [own[0] for own in events.values() if isinstance(own[0], Started)]


def _token_count(events: Events) -> int:
    deltas = (event for own in events.values() for event in own if isinstance(event, TokenDelta))
    return sum(len(delta.tokens) for delta in deltas)
