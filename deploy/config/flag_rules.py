"""The three things that can happen to a flag of vLLM or SGLang."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# A flag's arguments: none, one, one or none, or a list.
SWITCH, VALUE, OPTIONAL, VALUES = "", "=", "=?", "=..."


@dataclass(frozen=True)
class Alias:
    """A flag that gives `setting`.

    `convert` turns the flag's value into the setting's, or into `None` to leave the setting alone.
    It raises `ValueError` with the cause for a value that cannot be honoured.
    """

    setting: str
    takes: str = VALUE
    convert: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Ignored:
    """A flag that Polyrank does not need. It is ignored, and `reason` is logged."""

    reason: str
    takes: str = VALUE


@dataclass(frozen=True)
class Unsupported:
    """A flag that is refused, unless its value is one of `harmless` or is empty or false."""

    reason: str
    takes: str = VALUE
    harmless: tuple[str, ...] = ()


Rule = Alias | Ignored | Unsupported
