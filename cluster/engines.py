"""What the API needs from the engines behind it."""

from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol

from worker.messages import Capacity, Request, Stats, Update


class UnavailableError(RuntimeError):
    """No engine can answer now. The request itself may be fine."""


class Progress(NamedTuple):
    replica: str
    updates: list[Update]


class Engines(Protocol):
    async def probe(self) -> None:
        """Raise `UnavailableError` soon, unless a request would be served."""

    async def capacity(self) -> Capacity:
        """Raises `UnavailableError` until an engine has started."""

    def generate(self, request: Request, incremental: bool) -> AsyncGenerator[Progress]:
        """A request's updates, as they come or all at the end. Closing this aborts the request."""

    async def stats(self) -> dict[str, Stats]:
        """By replica."""
