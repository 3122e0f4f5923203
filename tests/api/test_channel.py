"""A replica's port, on loopback."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest

from cluster.serve.rank import interface_with
from cluster.transport.channel import dial, listen


async def exchange(key_of, host="127.0.0.1"):
    heard = []

    async def echo(channel):
        async for message in channel:
            heard.append(message)
            channel.send(message)

    with closing(listen(host, echo)) as listener:
        address = listener.address
        with closing(await dial(replace(address, key=key_of(address.key)))) as channel:
            messages = ["é", list(range(500_000))]
            for message in messages:
                channel.send(message)
            answers = aiter(channel)
            assert [await anext(answers) for _ in messages] == heard == messages


def test_messages_arrive_whole_and_in_order():
    asyncio.run(exchange(lambda key: key))


@pytest.mark.skipif(not interface_with("::1"), reason="needs IPv6 on loopback")
def test_a_host_may_be_an_ipv6_address():
    asyncio.run(exchange(lambda key: key, "::1"))


@pytest.mark.parametrize("key_of", [lambda k: bytes(len(k)), lambda k: k[:-1]])
def test_each_side_needs_the_key(key_of):
    with pytest.raises((EOFError, PermissionError)):
        asyncio.run(exchange(key_of))
