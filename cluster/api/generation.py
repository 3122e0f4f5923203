"""The routes that generate or pool, and those that only tokenize."""

from collections.abc import AsyncIterator
from contextlib import ExitStack
from functools import partial

from fastapi import APIRouter, Depends, Response
from fastapi.responses import JSONResponse

from cluster.adapters.registry import ResolvedModel
from cluster.api.anthropic.encode import MessagesEncoder
from cluster.api.anthropic.schema import CountTokensBody, MessagesBody
from cluster.api.caller import CallerView, View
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
from cluster.api.openai_responses.encode import ResponsesEncoder
from cluster.api.openai_responses.schema import ResponsesBody
from cluster.api.pooling import Form, PoolingBody, PoolingEncoder
from cluster.api.responses import respond
from cluster.api.sglang import GenerateBody, GenerateEncoder
from cluster.api.token_ids import TokenIdsBody, TokenIdsEncoder
from cluster.generation.prompt import check_tokens
from cluster.generation.service import GenerationService
from cluster.text.chat import Conversation

POOLING_ROUTES: dict[str, Form] = {
    "/v1/embeddings": "embedding", "/classify": "classify", "/v1/classify": "classify",
    "/pooling": "pooling", "/encode": "sglang",
}  # fmt: skip


def generation_routes(service: GenerationService) -> APIRouter:
    router, config, engine_client = APIRouter(), service.config, service.engine_client

    async def answer(encoder: Encoder, view: CallerView) -> Response:
        return await respond(service, view.as_own(encoder.request), encoder)

    @router.post("/v1/completions")
    async def completions(body: CompletionBody, view: View) -> Response:
        return await answer(CompletionEncoder(body, config), view)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, view: View) -> Response:
        return await answer(ChatEncoder(body, config), view)

    @router.post("/generate")
    async def generate_as_sglang(body: GenerateBody, view: View) -> Response:
        return await answer(GenerateEncoder(body, config.model_name), view)

    @router.post("/inference/v1/generate")
    async def generate_token_ids(body: TokenIdsBody, view: View) -> Response:
        return await answer(TokenIdsEncoder(body, config), view)

    @router.post("/v1/responses")
    async def responses(body: ResponsesBody, view: View) -> Response:
        return await answer(ResponsesEncoder(body), view)

    @router.post("/v1/messages")
    async def messages(body: MessagesBody, view: View) -> Response:
        return await answer(MessagesEncoder(body), view)

    def add_pooling_route(path: str, form: Form) -> None:
        @router.post(path)
        async def pool(body: PoolingBody, view: View) -> Response:
            own = "sglang" if path == "/classify" and body.is_sglang else form  # both have the path
            return await answer(PoolingEncoder(body, own, config.model_name), view)

    for path, form in POOLING_ROUTES.items():
        add_pooling_route(path, form)

    async def tokens_of(
        prompt: str | Conversation, model: ResolvedModel, add_special_tokens: bool
    ) -> list[int]:
        if isinstance(prompt, Conversation):
            capacity = await engine_client.capacity()
            with ExitStack() as held:
                prompt = str((await service.render(prompt, model, capacity, held)).prompt)
        if len(prompt) > MAX_TOKENIZED:
            raise ApiError(f"the text is longer than {MAX_TOKENIZED:,} characters", "prompt")
        encode = partial(model.tokenizer.encode, prompt, add_special_tokens)
        return await service.threads.by_size(len(prompt), encode)

    async def admitted(view: View) -> AsyncIterator[None]:
        async with service.admitted(view.caller.tenant):
            yield

    limited = [Depends(admitted)]

    @router.post("/v1/messages/count_tokens", dependencies=limited)
    async def count_tokens(body: CountTokensBody, view: View) -> JSONResponse:
        chat, model = (
            body.as_chat().conversation(),
            await service.resolve(body.model, view.caller.tenant),
        )
        return JSONResponse({"input_tokens": len(await tokens_of(chat, model, False))})

    @router.post("/tokenize", dependencies=limited)
    async def tokenize(body: TokenizeBody, view: View) -> JSONResponse:
        model, special = (
            await service.resolve(body.model, view.caller.tenant),
            body.add_special_tokens,
        )
        room = (await engine_client.capacity()).room(model.adapter)
        prompt = body.conversation() if body.prompt is None else body.prompt
        tokens = await tokens_of(prompt, model, not body.messages if special is None else special)

        def encode() -> JSONResponse:
            spelt = model.tokenizer.spellings(tokens) if body.return_token_strs else None
            return JSONResponse(
                {"count": len(tokens), "max_model_len": room, "tokens": tokens, "token_strs": spelt}
            )

        return await service.threads.by_size(len(tokens), encode)

    @router.post("/detokenize", dependencies=limited)
    async def detokenize(body: DetokenizeBody, view: View) -> JSONResponse:
        model = await service.resolve(body.model, view.caller.tenant)

        def decode() -> JSONResponse:
            check_tokens(body.tokens, model, "tokens")
            return JSONResponse({"prompt": model.tokenizer.decode(body.tokens)})

        return await service.threads.by_size(len(body.tokens), decode)

    return router
