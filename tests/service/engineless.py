"""Engines that only take note of requests, so that the HTTP side can run with no Ray."""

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
