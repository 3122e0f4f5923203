"""The routes that generate, and those that only tokenize."""

import asyncio

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from cluster.api import chat
from cluster.api.errors import ApiError
from cluster.api.jobs import check_tokens
from cluster.api.responder import Responder
from cluster.api.schema import (
    MAX_TOKENIZED,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from cluster.api.sglang import GenerateBody, GenerateFormat
from cluster.catalogue import Catalogue
from cluster.config import ServiceConfig
from cluster.engines import Engines


def generation_routes(config: ServiceConfig, engines: Engines, catalogue: Catalogue) -> APIRouter:
    router, responder = APIRouter(), Responder(config, engines, catalogue)

    @router.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        return await responder.answer(body)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return await responder.answer(body)

    @router.post("/generate")
    async def generate_as_sglang(body: GenerateBody) -> Response:
        completion = body.as_completion(config.model_name)
        return await responder.answer(completion, GenerateFormat(completion, body))

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> JSONResponse:
        entry = await catalogue.resolve(body.model)
        room, tokenizer = (await engines.capacity()).room(entry.adapter), entry.tokenizer

        def encode() -> JSONResponse:
            text = chat.render(body, tokenizer) if body.prompt is None else body.prompt
            if len(text) > MAX_TOKENIZED:
                raise ApiError(f"the text is longer than {MAX_TOKENIZED:,} characters", "prompt")
            special = body.add_special_tokens
            tokens = tokenizer.encode(text, not body.messages if special is None else special)
            spelt = tokenizer.spellings(tokens) if body.return_token_strs else None
            return JSONResponse(
                {"count": len(tokens), "max_model_len": room, "tokens": tokens, "token_strs": spelt}
            )

        return await asyncio.to_thread(encode)

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> JSONResponse:
        entry = await catalogue.resolve(body.model)
        check_tokens(body.tokens, entry, "tokens")
        text = await asyncio.to_thread(entry.tokenizer.decode, body.tokens, False)
        return JSONResponse({"prompt": text})

    return router
