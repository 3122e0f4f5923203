"""Our own rank with no Ray and no HTTP, which shows what those cost."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from anyio.from_thread import start_blocking_portal

from cluster.transport.local_client import LocalEngines, local_group
from deploy.bench.load import Run, Timing, drive
from deploy.bench.traffic import Call
from worker.config import EngineConfig
from worker.messages import Adapter, Request, Sampling


@contextmanager
def bare_engine(
    config: EngineConfig, adapters: list[Adapter]
) -> Iterator[Callable[[list[Call], int], Run]]:
    by_name = {Path(adapter.folder).name: adapter for adapter in adapters}

    async def ask(call: Call, timing: Timing) -> None:
        request = Request(uuid.uuid4().hex, call.prompt, by_name[call.model], Sampling(call.tokens))
        async for _, update in engines.generate(request):
            timing.tokens, timing.error = timing.tokens + 1, update.error

    with local_group(config) as group, start_blocking_portal("asyncio") as portal:
        engines = LocalEngines(*group)
        portal.call(engines.start)
        yield lambda calls, clients: portal.call(drive, ask, calls, clients)
