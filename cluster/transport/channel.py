"""Messages over an asyncio stream, framed as `multiprocessing.connection` frames them."""

import asyncio
import hmac
import pickle
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

from worker.distributed.link import Address

PROOF_BYTES = 32  # each side shows half of the key before anything is unpickled
PROOF_TIMEOUT_S = 30


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, message: object) -> None:
        """It never waits or fails. A broken channel shows when its messages end."""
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

    async def exchange(self, ours: bytes, theirs: bytes, first: bool) -> None:
        if first:
            self._writer.write(ours)
        shown = await asyncio.wait_for(self._reader.readexactly(len(theirs)), PROOF_TIMEOUT_S)
        if not hmac.compare_digest(shown, theirs):
            raise PermissionError("the peer does not have the key")
        if not first:
            self._writer.write(ours)


async def adopt(link: Connection) -> Channel:
    """Take over a link to rank 0."""
    with link:
        duplicate = socket.fromfd(link.fileno(), socket.AF_INET, socket.SOCK_STREAM)
    return Channel(*await asyncio.open_connection(sock=duplicate))


async def listen(
    host: str, serve: Callable[[Channel], Awaitable[None]]
) -> tuple[asyncio.Server, Address]:
    key = secrets.token_bytes(2 * PROOF_BYTES)

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(Channel(reader, writer)) as channel, suppress(EOFError, OSError):
            await channel.exchange(key[PROOF_BYTES:], key[:PROOF_BYTES], first=False)
            await serve(channel)

    server = await asyncio.start_server(greet, host, 0)
    return server, Address(host, server.sockets[0].getsockname()[1], key)


async def dial(address: Address) -> Channel:
    """Raises `OSError` or `EOFError`."""
    channel = Channel(*await asyncio.open_connection(address.host, address.port))
    try:
        await channel.exchange(address.key[:PROOF_BYTES], address.key[PROOF_BYTES:], first=True)
    except BaseException:
        channel.close()
        raise
    return channel
