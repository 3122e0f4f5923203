"""Engines that only take note of requests, so that the HTTP side can run with no Ray."""

import asyncio

from cluster.transport.client import ClusterOverview
from worker.messages import Capacity, EngineCoreOutput, Logprobs


class RecordingEngines:
    def __init__(self, pages=100):
        self.requests, self.pages = [], pages

    ready, paused = True, False

    async def refresh(self): ...

    async def capacity(self):
        return Capacity(self.pages, 4096, 512)

    async def generate(self, request):
        self.requests.append(request)
        yield "replica", EngineCoreOutput(request.id, 1, "stop")

    def overview(self):
        return ClusterOverview({}, {}, None, 0, 0)


class ScriptedEngines(RecordingEngines):
    """They answer every request with `script`, a token at a time."""

    script = ()

    async def capacity(self):
        return Capacity(1000, 4096, 8192)

    async def generate(self, request):
        self.requests.append(request)
        sampling, script = request.sampling, [*self.script, 1][: request.sampling.max_tokens]
        scores = None if sampling.logprobs is None else Logprobs(-1.0, 1, [])
        of_prompt = None if sampling.prompt_logprobs is None else [Logprobs(-1.0, 1, [])]
        for count, token in enumerate(script, 1):
            finish = (
                "stop" if count > len(self.script) else "length" if count == len(script) else None
            )
            about_prompt = (
                of_prompt and of_prompt * (len(request.prompt) - 1) if count == 1 else None
            )
            yield "replica", EngineCoreOutput(request.id, token, finish, scores, about_prompt)
            await asyncio.sleep(0)
