"""The server's request path over ranks on this machine, without Ray."""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TypeVar

from cluster.adapters.registry import AdapterRegistry
from cluster.api.calls import Calls
from cluster.generation.service import GenerationService
from cluster.state.sweeper import Sweeper
from cluster.transport.local_client import local_client, local_group
from deploy.config.settings import Settings
from deploy.preflight import Preflight

Item = TypeVar("Item")


@asynccontextmanager
async def offline_engine(settings: Settings, caller: str) -> AsyncIterator[Calls]:
    """Start one replica, whose ranks are child processes. This blocks until the model is loaded."""
    if settings.address or settings.replicas.most > 1:
        raise ValueError(f"{caller} is one replica on this machine; for more, use a batch")
    with tempfile.TemporaryDirectory(prefix="polyrank-") as state_dir:
        settings.state_dir = settings.state_dir or state_dir
        preflight = Preflight.on_this_machine(settings)
        preflight.download()
        config = preflight.store(is_server=False)
        engine = replace(config.engine, max_queued_requests=sys.maxsize)
        with local_group(engine) as group:
            async with local_client(engine, *group) as client:
                sweeping = asyncio.create_task(Sweeper.of(config).run(set))
                try:
                    yield Calls(GenerationService(config, client, AdapterRegistry(config)), caller)
                finally:
                    sweeping.cancel()


async def for_each(
    calls: Calls, items: Iterable[Item], work: Callable[[Item], Awaitable[None]]
) -> None:
    """Work on enough items at once to keep the engine full. The first error stops the rest."""
    remaining = iter(items)

    async def take_turns() -> None:
        for item in remaining:
            await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(2 * calls.service.config.engine.max_num_seqs):
                group.create_task(take_turns())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
