"""The input's lines and the output's rows. They are in one order, so to resume is to count."""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

ROW_START = b'{"id":"batch_req_'


class Line(NamedTuple):
    number: int
    text: str | None  # unless it is past the limit

    @property
    def id(self) -> str:
        """It tells whether a row that was written earlier answers this very line."""
        data = (self.text or "").encode(errors="surrogateescape")
        return f"batch_req_{self.number}_{hashlib.sha256(data).hexdigest()[:12]}"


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
def resumed(path: Path, lines: Iterator[Line]) -> Iterator[tuple[IO[bytes], int]]:
    """The output, open at the end of its whole rows, and their count. Their lines are consumed."""
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise OSError(f"another batch is writing {path}") from error
        file.seek(0)
        done = size = 0
        for row in file:
            if not row.endswith(b"\n") and ROW_START.startswith(row[: len(ROW_START)]):
                break  # a kill cut it off
            line = next(lines, None)
            if line is None or not row.startswith(b'{"id":"%s"' % line.id.encode()):
                raise ValueError(
                    f"line {done + 1} of {path} does not answer this input; "
                    "name another output, or remove this one"
                )
            done, size = done + 1, size + len(row)
        file.truncate(size)
        yield file, done


def dump_row(line: Line, fields: dict[str, object]) -> bytes:
    return json.dumps({"id": line.id} | fields, separators=(",", ":")).encode() + b"\n"
