"""A replica's port, on loopback."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest

from cluster.transport.channel import dial, listen


async def exchange(key_of):
    heard = []

    async def echo(channel):
        async for message in channel:
            heard.append(message)
            channel.send(message)

    with closing(listen("127.0.0.1", echo)) as listener:
        address = listener.address
        with closing(await dial(replace(address, key=key_of(address.key)))) as channel:
            messages = ["é", list(range(500_000))]
            for message in messages:
                channel.send(message)
            answers = aiter(channel)
            assert [await anext(answers) for _ in messages] == heard == messages


def test_messages_arrive_whole_and_in_order():
    asyncio.run(exchange(lambda key: key))


@pytest.mark.parametrize("key_of", [lambda k: bytes(len(k)), lambda k: k[:-1]])
def test_each_side_needs_the_key(key_of):
    with pytest.raises((EOFError, PermissionError)):
        asyncio.run(exchange(key_of))
