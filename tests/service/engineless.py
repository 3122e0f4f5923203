"""Engines that only take note of requests, so that the HTTP side can run with no Ray."""

import asyncio

from cluster.engines import Overview
from worker.messages import Capacity, Update


class RecordingEngines:
    def __init__(self, pages=100):
        self.requests, self.pages = [], pages

    ready = True

    async def refresh(self): ...

    async def capacity(self):
        return Capacity(self.pages, 4096, 512)

    async def generate(self, request):
        self.requests.append(request)
        yield "replica", Update(request.id, 1, "stop")

    def overview(self):
        return Overview({}, {}, None, 0, 0)


class ScriptedEngines(RecordingEngines):
    """They answer every request with `script`, a token at a time."""

    script = ()

    async def capacity(self):
        return Capacity(1000, 4096, 8192)

    async def generate(self, request):
        self.requests.append(request)
        for token in self.script:
            yield "replica", Update(request.id, token)
            await asyncio.sleep(0)
        yield "replica", Update(request.id, 1, "stop")
