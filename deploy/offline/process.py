"""The process behind a `polyrank.LLM`, which answers the calls of `client.py`.

It is started with a Unix socket's path and the caller's working directory. It reads the settings
from its standard input, and stops when that closes. Each call has its own connection, with lines of
JSON: the call, and then its replies. Closing the connection cancels the call.
"""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from cluster.api.calls import Calls, builtin_errors
from cluster.api.openai.encode import encoder_for
from cluster.types import Json
from deploy.config.settings import NO_KEYS, Settings
from deploy.offline.arguments import Row, rows_of
from deploy.offline.engine import for_each, offline_engine

# Response fields that describe the prompt rather than the output.
ABOUT_PROMPT = "prompt_logprobs", "prompt_token_ids"

Reply = Callable[[Json], None]


async def _serve(address: str, ready: int) -> None:
    """`ready` is a file descriptor, which gets one reply when the start has ended."""
    with open(ready, "wb", buffering=0) as report:
        try:
            settings = Settings(**NO_KEYS | json.loads(sys.stdin.buffer.readline()))
            async with offline_engine(settings, "an LLM") as calls:
                answer = partial(_answer_call, calls)
                await asyncio.start_unix_server(answer, address, limit=sys.maxsize)
                report.write(_line({}))
                await _until_stopped()
        except Exception as error:
            report.write(_line(_failure(error)))


async def _until_stopped() -> None:
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, stopped.set)
    loop.add_signal_handler(signal.SIGTERM, stopped.set)
    await stopped.wait()
    loop.remove_reader(sys.stdin)


async def _answer_call(
    calls: Calls, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    async def run(call: Json) -> None:
        try:
            if "source" in call:
                await calls.load(call["name"], call["source"], Path(call["working_dir"]), None)
            else:
                await _generate(calls, lambda reply: writer.write(_line(reply)), **call)
            writer.write(_line({}))
        except Exception as error:
            writer.write(_line(_failure(error)))

    with closing(writer), suppress(ConnectionError, ValueError, asyncio.CancelledError):
        running = asyncio.create_task(run(json.loads(await reader.readline())))
        try:
            await reader.read()
        finally:
            running.cancel()


async def _generate(calls: Calls, reply: Reply, on_error: str, **arguments: Any) -> None:
    """Reply with the number of rows, and then with each row's choices as it ends."""
    config = calls.service.config

    async def answer(numbered: tuple[int, Row]) -> None:
        index, row = numbered
        try:
            with builtin_errors():
                encoder = encoder_for(row.body(config.model_name), config)
            response = await calls.complete(encoder)
        except ValueError as error:
            if on_error == "raise":
                raise ValueError(f"row {index}: {error}") from None
            reply({"row": index, "refusal": str(error), "answers": row.answers})
            return
        except RuntimeError as error:
            raise RuntimeError(f"row {index}: {error}") from None
        # A chat response has these fields at its top level, and a completion in each choice.
        about_prompt = {key: response[key] for key in response.keys() & ABOUT_PROMPT}
        reply({"row": index, "choices": [choice | about_prompt for choice in response["choices"]]})

    rows = rows_of(**arguments)
    reply({"rows": len(rows)})
    await for_each(calls, enumerate(rows), answer)


def _failure(error: Exception) -> Json:
    """An error by the name of its built-in type, which the client raises."""
    kinds = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    kind = next(kinds) if isinstance(error, OSError) else ValueError
    is_plain = isinstance(error, OSError | ValueError)
    return {"error": str(error), "type": (kind if is_plain else RuntimeError).__name__}


def _line(reply: Json) -> bytes:
    return json.dumps(reply).encode() + b"\n"


if __name__ == "__main__":
    socket_path, descriptor, working_dir = sys.argv[1:]
    os.chdir(working_dir)  # only now, so that none of its modules can shadow Polyrank's
    asyncio.run(_serve(socket_path, int(descriptor)))
