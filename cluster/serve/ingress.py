"""The Serve deployment that answers HTTP, and its way to the replicas."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException

from cluster.api.app import create_app
from cluster.config import ServiceConfig
from cluster.engines import Progress, UnavailableError
from cluster.store import Store
from worker.messages import Capacity, Request, Stats

PATIENCE_S = 5  # for a replica's answer to a simple question


class Replicas:
    """`Engines` over a deployment handle. Any replica can load any adapter from the store."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._generate = handle.options(method_name="generate", stream=True)
        self._capacity: Capacity | None = None

    async def probe(self) -> None:
        answer = self._handle.capacity.remote()
        try:
            with _as_unavailable():
                self._capacity = await asyncio.wait_for(answer, PATIENCE_S)
        except UnavailableError:
            answer.cancel()
            raise

    async def capacity(self) -> Capacity:
        while self._capacity is None:
            await self.probe()
        return self._capacity

    async def generate(self, request: Request, incremental: bool) -> AsyncGenerator[Progress]:
        stream, finished = self._generate.remote(request, incremental), False
        try:
            with _as_unavailable():
                async for progress in stream:
                    finished = progress.updates[-1].finish is not None
                    yield progress
        finally:
            if not finished:
                stream.cancel()

    async def stats(self) -> dict[str, Stats]:
        answers = self._handle.broadcast("stats").results_async(return_exceptions=True)
        with _as_unavailable():
            found = await asyncio.wait_for(answers, PATIENCE_S)
        return dict(answer for answer in found if not isinstance(answer, Exception))


class Ingress:
    async def __init__(self, config: ServiceConfig, replicas: Any) -> None:  # type: ignore[misc]
        self._store = Store(config.state_dir)
        self._app = await create_app(config, Replicas(replicas), self._store)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def __del__(self) -> None:
        self._store.close()


@contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise UnavailableError("no replica is ready") from error
    except RayTaskError as error:
        raise UnavailableError(str(error.cause)) from error
    except (RayError, RayServeException) as error:
        raise UnavailableError("the replica was lost") from error
