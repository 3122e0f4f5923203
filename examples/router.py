"""A Serve application of your own, which routes each question to an adapter.

Run `serve run examples.router:app` in the repository's root. Then:

    curl -N localhost:8000/ask --get --data-urlencode 'question=Ahoy! What is the ocean?'
"""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from ray import serve

import polyrank

ADAPTER_BY_KEYWORD = {"ahoy": "pirate", "json": "json", "emoji": "emoji"}
SETTINGS = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora_dir": "examples/adapters"}

api = FastAPI()


@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class Router:
    def __init__(self, llm: Any) -> None:
        self._llm = llm.options(stream=True)

    @api.get("/ask")
    async def ask(self, question: str) -> StreamingResponse:
        matches = (name for word, name in ADAPTER_BY_KEYWORD.items() if word in question.lower())
        body = {
            "model": next(matches, "base"),
            "messages": [{"role": "user", "content": question}],
            "max_tokens": 60,
            "temperature": 0,
            "stream": True,
        }
        return StreamingResponse(self._text(body), headers={"x-model": str(body["model"])})

    async def _text(self, body: dict[str, Any]) -> AsyncIterator[str]:
        async for chunk in self._llm.chat.remote(body):
            yield chunk["choices"][0]["delta"].get("content") or ""


def app(args: dict[str, Any]) -> Any:
    """`args` are the `key=value` arguments of `serve run`, which may replace any of `SETTINGS`."""
    llm = polyrank.build_app(SETTINGS | {"served_model_name": "base"} | args)
    return Router.bind(llm)  # type: ignore[attr-defined]
