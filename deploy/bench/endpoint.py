"""The benchmark's HTTP client, for any server with an OpenAI-compatible `/v1/completions`."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp

from cluster.types import Json
from deploy.bench.load import Run, Timing, drive
from deploy.bench.traffic import BenchRequest
from deploy.client import authorization

SILENCE_S = 3600  # read timeout; a slow server on a CPU can leave a request waiting for minutes


def by_model(name: str) -> Json:
    return {"model": name}


@dataclass(frozen=True)
class Endpoint:
    url: str  # without /v1
    key: str | None = None
    # Maps an adapter's name to the body fields that select it.
    choose: Callable[[str], Json] = by_model

    def get(self, path: str) -> Any:
        """GET `path`, and return its JSON, or `None` if the body is empty. Raises `OSError`."""

        async def get() -> Any:
            async with self._session(60) as session, session.get(self.url + path) as response:
                response.raise_for_status()
                return await response.json() if await response.read() else None

        try:
            return asyncio.run(get())
        except aiohttp.ClientError as error:
            raise OSError(f"cannot get {self.url}{path}: {error}") from error

    def run(self, calls: list[BenchRequest], clients: int, stream: bool) -> Run:
        """Send `calls` from `clients` concurrent clients. Failures are recorded in the result."""

        async def run() -> Run:
            async with self._session(SILENCE_S) as session:
                return await drive(partial(self._ask, session, stream), calls, clients)

        return asyncio.run(run())

    def _session(self, silence_s: float) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=authorization(self.key),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=silence_s),
        )

    async def _ask(
        self, session: aiohttp.ClientSession, stream: bool, call: BenchRequest, timing: Timing
    ) -> None:
        body = self.choose(call.model) | {"prompt": call.prompt, "max_tokens": call.tokens}
        body |= {"temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        try:
            async with session.post(f"{self.url}/v1/completions", json=body) as response:
                if not response.ok:
                    timing.error = f"{response.status} {await response.text():.200}"
                elif not stream:
                    _record(await response.json(), timing)
                else:
                    async for line in response.content:
                        if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                            _record(chunk := json.loads(data), timing)
                            timing.chunks += [time.perf_counter()] * bool(chunk.get("choices"))
        except (aiohttp.ClientError, ValueError) as error:
            timing.error = f"{type(error).__name__}: {error!s:.200}"


def _record(answer: Json, timing: Timing) -> None:
    """Copy the token count and any error from a response, or a stream's chunk, into `timing`."""
    if usage := answer.get("usage"):
        timing.tokens = usage["completion_tokens"]
    if error := answer.get("error"):
        timing.error = f"{error!s:.200}"
