"""A batch's input lines and output rows. Rows keep the lines' order, which lets a run resume."""

import fcntl
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from cluster.api.responses import dump_json
from cluster.state.storage import sync

ROW_START = b'{"id":"batch_req_'


class Line(NamedTuple):
    number: int
    text: str | None  # `None` if the line is longer than the limit

    @property
    def id(self) -> str:
        """The start of its row's id. `RowIds` adds a hash of the model, adapters and settings."""
        data = (self.text or "").encode(errors="surrogateescape")
        return f"batch_req_{self.number}_{hashlib.sha256(data).hexdigest()[:12]}"


class Kept(NamedTuple):
    """The rows of an earlier run that a resumed run keeps."""

    rows: int = 0
    errors: int = 0
    size: int = 0  # in bytes


def read_lines(path: Path, longest: int) -> Iterator[Line]:
    """Yields the lines that are not blank. Bytes that are not UTF-8 fail only their own line."""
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
        with suppress(OSError):  # some mounted buckets cannot sync a folder
            sync(path.parent)
        yield file


async def resume(
    output: IO[bytes], lines: Iterator[Line], row_id: Callable[[Line], Awaitable[str]]
) -> Kept:
    """Truncate the output to the rows that this run would make too.

    Raises `ValueError` if it holds an answer to another input, or from another model, adapter or
    setting. An error row from another setting is dropped, with all rows after it. An output with
    only error rows is dropped whole.
    """
    output.seek(0)
    kept, is_current = Kept(), True
    for number, row in enumerate(output, 1):
        if not row.endswith(b"\n") and ROW_START.startswith(row[: len(ROW_START)]):
            break  # the earlier run was killed while it wrote this row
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
