"""An asyncio client for one tensor-parallel group's rank 0."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

from cluster.engines import UnavailableError
from worker.messages import Abort, Capacity, Ping, Request, Stats, Update


class EngineClient:
    """Sockets block, so one thread reads and another writes."""

    def __init__(self, link: Connection) -> None:
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._writer = ThreadPoolExecutor(1, "engine-writer")
        self._inboxes: dict[str, asyncio.Queue[list[Update] | None]] = {}
        self._held: dict[str, list[Update]] = {}  # for requests that want everything at the end
        self._pings: deque[asyncio.Future[Stats]] = deque()
        self.capacity: asyncio.Future[Capacity] = self._loop.create_future()
        self.failure: asyncio.Future[str] = self._loop.create_future()
        threading.Thread(target=self._read, name="engine-reader", daemon=True).start()

    async def generate(self, request: Request, incremental: bool) -> AsyncGenerator[list[Update]]:
        self.check()
        inbox = self._inboxes[request.id] = asyncio.Queue()
        if not incremental:
            self._held[request.id] = []
        self._send(request)
        finished = False
        try:
            while not finished:
                if (updates := await inbox.get()) is None:
                    raise UnavailableError(self.failure.result())
                finished = updates[-1].finish is not None
                yield updates
        finally:
            del self._inboxes[request.id]
            self._held.pop(request.id, None)
            if not finished:
                self._send(Abort(request.id))

    async def stats(self) -> Stats:
        self.check()
        answer: asyncio.Future[Stats] = self._loop.create_future()
        self._pings.append(answer)
        self._send(Ping())
        return await answer

    def check(self) -> None:
        if self.failure.done():
            raise UnavailableError(self.failure.result())

    def fail(self, cause: str) -> None:
        """Give the group up, and tell everyone who waits for it."""
        if self.failure.done():
            return
        self.failure.set_result(cause)
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)
        for answer in self._pings:
            if not answer.done():
                answer.set_exception(UnavailableError(cause))

    def _send(self, message: Request | Abort | Ping) -> None:
        self._writer.submit(self._link.send, message)  # the reader reports a broken link

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._loop.call_soon_threadsafe(self._deliver, self._link.recv())
        self._loop.call_soon_threadsafe(self.fail, "the worker group closed its connection")

    def _deliver(self, message: Capacity | Stats | list[Update]) -> None:
        if isinstance(message, Capacity):
            self.capacity.set_result(message)
        elif isinstance(message, Stats):
            if not (answer := self._pings.popleft()).done():
                answer.set_result(message)
        else:
            for update in message:
                updates = self._held.get(update.id, [])
                updates.append(update)
                due = update.finish or update.id not in self._held
                if due and (inbox := self._inboxes.get(update.id)):
                    inbox.put_nowait(updates)
