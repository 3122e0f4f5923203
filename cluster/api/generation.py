"""The routes that generate, and those that only tokenize."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from cluster.adapters.registry import AdapterRegistry
from cluster.api.access import Caller
from cluster.api.encoder import Encoder
from cluster.api.errors import ApiError
from cluster.api.openai.encode import ChatEncoder, CompletionEncoder
from cluster.api.openai.schema import (
    MAX_TOKENIZED,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from cluster.api.responses import respond
from cluster.api.sglang import GenerateBody, GenerateEncoder
from cluster.config import ServiceConfig
from cluster.generation.prepare import check_tokens
from cluster.generation.service import GenerationService
from cluster.transport.client import EngineClient


def generation_routes(
    config: ServiceConfig, engine_client: EngineClient, registry: AdapterRegistry
) -> APIRouter:
    router, service = APIRouter(), GenerationService(config, engine_client, registry)

    async def answer(encoder: Encoder, caller: Caller) -> Response:
        if encoder.request.priority < 0 and not (caller.is_admin or config.access.allow_priority):
            remedy = "send the admin key; or the server needs --allow-priority"
            raise ApiError(f"to go ahead of others, {remedy}", "priority", 403)
        return await respond(service, replace(encoder.request, tenant=caller.tenant), encoder)

    @router.post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        return await answer(CompletionEncoder(body), request.state.caller)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return await answer(ChatEncoder(body), request.state.caller)

    @router.post("/generate")
    async def generate_as_sglang(body: GenerateBody, request: Request) -> Response:
        return await answer(GenerateEncoder(body, config.model_name), request.state.caller)

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> JSONResponse:
        model = await registry.resolve(body.model)
        capacity = await engine_client.capacity()
        room, tokenizer = capacity.room(model.adapter), model.tokenizer
        if (text := body.prompt) is None:
            text = str((await service.render(body.conversation(), model, capacity)).prompt)
        if len(text) > MAX_TOKENIZED:
            raise ApiError(f"the text is longer than {MAX_TOKENIZED:,} characters", "prompt")

        def encode() -> JSONResponse:
            special = body.add_special_tokens
            tokens = tokenizer.encode(text, not body.messages if special is None else special)
            spelt = tokenizer.spellings(tokens) if body.return_token_strs else None
            return JSONResponse(
                {"count": len(tokens), "max_model_len": room, "tokens": tokens, "token_strs": spelt}
            )

        return await service.threads.by_size(len(text), encode)

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> JSONResponse:
        model = await registry.resolve(body.model)

        def decode() -> JSONResponse:
            check_tokens(body.tokens, model, "tokens")
            return JSONResponse({"prompt": model.tokenizer.decode(body.tokens)})

        return await service.threads.by_size(len(body.tokens), decode)

    return router
