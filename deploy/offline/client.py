"""The caller's side of a `polyrank.LLM`. `process.py` describes the protocol.

The caller's program may have modules named as Polyrank's packages are, so the engine runs in
another process. `polyrank.py` loads this file by its path, and it imports none of those packages.
"""

import builtins
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterable, Mapping, Set
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

Json = dict[str, Any]
PROGRESS_AFTER_S = 2  # a shorter call shows no progress bar


class EngineProcess:
    """Threads may share it. Its methods raise `ValueError`, `OSError` or `RuntimeError`."""

    def __init__(self, settings: Json) -> None:
        """Start the process, and wait until the model is loaded."""
        request = _line({name: _plain(value, name, True) for name, value in settings.items()})
        with ExitStack() as held:
            # Only its owner can enter this folder. $TMPDIR may be too long for a socket's path.
            folder = held.enter_context(tempfile.TemporaryDirectory(prefix="polyrank-", dir="/tmp"))
            self._address, (ready, theirs) = f"{folder}/socket", os.pipe()
            arguments = self._address, str(theirs), os.getcwd()
            process = subprocess.Popen(
                [sys.executable, "-m", "deploy.offline.process", *arguments],
                cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, bufsize=0, pass_fds=[theirs],
                start_new_session=True,  # so that Ctrl-C in a notebook stops the cell alone
            )  # fmt: skip
            os.close(theirs)
            held.callback(held.enter_context(process).terminate)
            assert process.stdin is not None
            with open(ready, "rb") as report:
                process.stdin.write(request)
                _checked(report.readline())
            self.close = held.pop_all().close

    def answer(
        self, key: str, given: object, adapter: object, per_prompt: object, fields: Json,
        on_error: str, use_tqdm: bool,
    ) -> list[Json]:  # fmt: skip
        """The choices of all rows in order. Those of a refused row have only a `refusal`."""
        if on_error not in ("raise", "return"):
            raise ValueError('on_error is "raise" or "return"')
        call = {
            "key": key,
            "given": _plain(given, "conversations" if key == "messages" else "prompts"),
            "adapter": _plain(adapter, "adapter"),
            "per_prompt": _plain(per_prompt, "per_prompt", not isinstance(per_prompt, Set)),
            "fields": {name: _plain(value, name, True) for name, value in fields.items()},
            "on_error": on_error,
        }
        with closing(self._call(call)) as replies:
            rows: list[list[Json]] = [[] for _ in range(next(replies)["rows"])]
            options = {"unit": "prompt", "delay": PROGRESS_AFTER_S, "disable": not use_tqdm}
            for reply in tqdm(replies, total=len(rows), **options):
                rows[reply["row"]] = reply.get("choices") or [reply] * reply["answers"]
        return [choice for choices in rows for choice in choices]

    def load(self, name: str, source: str) -> None:
        list(self._call({"name": name, "source": source, "working_dir": str(Path.cwd())}))

    def _call(self, call: Json) -> Generator[Json]:
        request = _line(call)
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            if connection.connect_ex(self._address):
                raise RuntimeError("the LLM is closed, or its process has ended")
            connection.sendall(request)
            while reply := _checked(replies.readline()):
                yield reply


def _checked(line: bytes) -> Json:
    if not line.endswith(b"\n"):
        raise RuntimeError("the LLM's process has ended; its own message has the cause")
    if "error" in (reply := json.loads(line)):
        raise getattr(builtins, reply["type"])(reply["error"])
    return dict(reply)


def _line(call: Json) -> bytes:
    try:
        return json.dumps(call).encode() + b"\n"
    except TypeError as error:
        raise ValueError(f"an argument is not JSON: {error}") from None


def _plain(value: Any, name: str, any_order: bool = False) -> Any:
    """Convert to plain Python values: arrays and iterables to lists, NumPy scalars to numbers.

    Bytes and data frames are refused, and so are sets unless `any_order` is true, because iterating
    over them would not give what the caller meant. `name` is the argument's name, for the error.
    """
    if (
        isinstance(value, bytes | bytearray | memoryview)
        or hasattr(value, "columns")
        or (isinstance(value, Set) and not any_order)
    ):
        raise ValueError(f"{name} cannot be a {type(value).__name__}; give text or a list")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "to_pylist"):  # an Arrow array
        value = value.to_pylist()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "model_dump"):  # such as a message of the `openai` client
        value = value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return {_plain(key, name): _plain(item, name, any_order) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [item if type(item) is int else _plain(item, name, any_order) for item in value]
    return value
