"""Pickled messages over an asyncio stream.

The framing is that of `multiprocessing.connection`, a 4-byte length and then the data, so the other
end may be a blocking `Connection`.
"""

import asyncio
import os
import pickle
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

from worker.distributed.link import Address, Listener, connect


class Channel:
    """A two-way message connection, for one event loop. Iterate over it to receive."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: object) -> None:
        """Queue a message without blocking. A broken connection raises nothing here.

        The failure shows on the receiving side of this channel, where the iteration ends.
        """
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(4) + data)

    async def __aiter__(self) -> AsyncIterator[Any]:
        with suppress(EOFError, OSError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                yield pickle.loads(await self._reader.readexactly(size))

    def close(self) -> None:
        self._writer.close()


async def from_connection(link: Connection) -> Channel:
    """Turn a blocking `Connection` into a channel on the current event loop."""
    with link:
        duplicate = socket.socket(fileno=os.dup(link.fileno()))
    return Channel(*await asyncio.open_connection(sock=duplicate))


def listen(host: str, serve: Callable[[Channel], Awaitable[None]]) -> Listener:
    """Listen on a free port, and run `serve` on the current loop for each authenticated peer."""

    async def serve_link(link: Connection) -> None:
        with closing(await from_connection(link)) as channel:
            await serve(channel)

    def start(link: Connection) -> None:
        tasks.add(task := loop.create_task(serve_link(link)))  # the loop holds tasks only weakly
        task.add_done_callback(tasks.remove)

    loop, tasks = asyncio.get_running_loop(), set[asyncio.Task[None]]()
    return Listener(host, lambda _, link: loop.call_soon_threadsafe(start, link))


async def dial(address: Address) -> Channel:
    """Connect to a `Listener` as its client. Raises `OSError` or `EOFError`."""
    return await from_connection(await asyncio.to_thread(connect, address, "client"))
