"""The routes that generate, and those that only tokenize."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from cluster.adapters.registry import AdapterRegistry
from cluster.api.errors import ApiError
from cluster.api.openai.schema import (
    MAX_TOKENIZED,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from cluster.api.sglang import GenerateBody, GenerateFormat
from cluster.config import ServiceConfig
from cluster.generation.prepare import check_tokens
from cluster.generation.service import GenerationService
from cluster.transport.client import EngineClient


def generation_routes(
    config: ServiceConfig, engine_client: EngineClient, registry: AdapterRegistry
) -> APIRouter:
    router, service = APIRouter(), GenerationService(config, engine_client, registry)

    @router.post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        return await service.answer(body, caller=request.state.caller)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return await service.answer(body, caller=request.state.caller)

    @router.post("/generate")
    async def generate_as_sglang(body: GenerateBody, request: Request) -> Response:
        completion = body.as_completion(config.model_name)
        form = GenerateFormat(completion, body)
        return await service.answer(completion, form, request.state.caller)

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> JSONResponse:
        entry = await registry.resolve(body.model)
        room, tokenizer = (await engine_client.capacity()).room(entry.adapter), entry.tokenizer
        text = await service.render(body, tokenizer) if body.prompt is None else body.prompt
        if len(text) > MAX_TOKENIZED:
            raise ApiError(f"the text is longer than {MAX_TOKENIZED:,} characters", "prompt")

        def encode() -> JSONResponse:
            special = body.add_special_tokens
            tokens = tokenizer.encode(text, not body.messages if special is None else special)
            spelt = tokenizer.spellings(tokens) if body.return_token_strs else None
            return JSONResponse(
                {"count": len(tokens), "max_model_len": room, "tokens": tokens, "token_strs": spelt}
            )

        return await service.lanes.by_size(len(text), encode)

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> JSONResponse:
        entry = await registry.resolve(body.model)

        def decode() -> JSONResponse:
            check_tokens(body.tokens, entry, "tokens")
            return JSONResponse({"prompt": entry.tokenizer.decode(body.tokens)})

        return await service.lanes.by_size(len(body.tokens), decode)

    return router
