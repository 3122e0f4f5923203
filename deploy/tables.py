"""Plain-text tables for the terminal."""

from collections.abc import Iterable, Sequence


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def text(cell: object) -> str:
        # `repr` keeps terminal escape sequences in a name from taking effect.
        return str(cell) if str(cell).isprintable() else repr(cell)

    lines = [list(map(text, row)) for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
