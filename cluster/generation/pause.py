"""Holding new requests while a trainer has paused the service."""

import asyncio

from cluster.control.messages import OverloadedError
from cluster.transport.client import EngineClient

POLL_S = 0.05


class PauseGate:
    """Requests wait before their names are resolved, to get the adapters loaded meanwhile."""

    def __init__(self, engine_client: EngineClient, limit: int) -> None:
        self._engine_client, self._limit, self._waiting = engine_client, limit, 0

    async def wait(self) -> None:
        """Return once it is not paused. Raises `OverloadedError` if `limit` others wait."""
        if not self._engine_client.paused:
            return
        if self._waiting >= self._limit:
            raise OverloadedError(f"the server is paused, and {self._limit} requests wait")
        self._waiting += 1
        try:
            while self._engine_client.paused:
                await asyncio.sleep(POLL_S)
        finally:
            self._waiting -= 1
