"""The input's lines and the output's rows. They are in one order, so to resume is to count."""

import fcntl
import hashlib
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from cluster.api.responses import dump_json

ROW_START = b'{"id":"batch_req_'


class Line(NamedTuple):
    number: int
    text: str | None  # unless it is past the limit

    @property
    def id(self) -> str:
        """A row's id is this, and then a hash of the model, adapters and settings that made it."""
        data = (self.text or "").encode(errors="surrogateescape")
        return f"batch_req_{self.number}_{hashlib.sha256(data).hexdigest()[:12]}"


class Kept(NamedTuple):
    """The rows of an earlier run that this one goes on from."""

    rows: int = 0
    errors: int = 0
    size: int = 0  # in bytes


def read_lines(path: Path, longest: int) -> Iterator[Line]:
    """Bytes that are not UTF-8 spoil only their own line."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
            if len(text.removesuffix("\n")) > longest:
                while text and not text.endswith("\n"):
                    text = file.readline(longest)
                yield Line(number, None)
            elif text.strip():
                yield Line(number, text.strip())


@contextmanager
def locked_output(path: Path) -> Iterator[IO[bytes]]:
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise OSError(f"another batch is writing {path}") from error
        folder = os.open(path.parent, os.O_RDONLY)
        with suppress(OSError):  # some mounted buckets cannot sync a folder
            os.fsync(folder)
        os.close(folder)
        yield file


async def resume(
    output: IO[bytes], lines: Iterator[Line], row_id: Callable[[Line], Awaitable[str]]
) -> Kept:
    """Cut the output back to the rows that this run would make too, or raise `ValueError`.

    An answer from another model, adapter or setting is a reason to refuse. An error from one is
    made again with all that follows it, and so is an output of errors alone.
    """
    output.seek(0)
    kept, is_current = Kept(), True
    for number, row in enumerate(output, 1):
        if not row.endswith(b"\n") and ROW_START.startswith(row[: len(ROW_START)]):
            break  # a kill cut it off
        line, remedy = next(lines, None), "name another output, or remove this one"
        if line is None or not row.startswith(b'{"id":"%s' % line.id.encode()):
            raise ValueError(f"line {number} of {output.name} does not answer this input; {remedy}")
        is_error = not row.rstrip().endswith(b'"error":null}')
        if not row.startswith(b'{"id":"%s"' % (await row_id(line)).encode()):
            if not is_error:
                raise ValueError(
                    f"line {number} of {output.name} was made by another model, adapter or "
                    f"setting; {remedy}"
                )
            is_current = False
        if is_current:
            kept = Kept(number, kept.errors + is_error, kept.size + len(row))
    kept = kept if kept.errors < kept.rows else Kept()
    output.truncate(kept.size)
    return kept


def dump_row(fields: dict[str, object]) -> bytes:
    return dump_json(fields, ensure_ascii=True) + b"\n"
