"""Runs Polyrank's engine without Ray or HTTP, so that the benchmark can show their overhead."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from anyio.from_thread import start_blocking_portal

from cluster.transport.local_client import local_client, local_group
from deploy.bench.load import Run, Timing, drive
from deploy.bench.traffic import BenchRequest
from worker.config import EngineConfig
from worker.messages import Adapter, Request, SamplingParams


@contextmanager
def bare_engine(
    config: EngineConfig, adapters: list[Adapter]
) -> Iterator[Callable[[list[BenchRequest], int], Run]]:
    """Start local ranks, and yield a function that runs requests with a given number of clients.

    A request's `model` must be the folder name of one of `adapters`.
    """
    by_name = {Path(adapter.folder).name: adapter for adapter in adapters}

    async def ask(call: BenchRequest, timing: Timing) -> None:
        request = Request(
            uuid.uuid4().hex, call.prompt, by_name[call.model], SamplingParams(call.tokens)
        )
        async for _, output in engine_client.generate(request):
            timing.tokens, timing.error = timing.tokens + 1, output.error

    with (
        local_group(config) as group,
        start_blocking_portal("asyncio") as portal,
        portal.wrap_async_context_manager(local_client(config, *group)) as engine_client,
    ):
        yield lambda calls, clients: portal.call(drive, ask, calls, clients)
