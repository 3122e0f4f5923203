"""Reading a tool call's arguments as they are written, and giving them out as JSON text."""

import ast
import json
import re
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, Protocol

from cluster.types import Json

XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(?:\n|(?=[^\n]))")
XML_VALUE_END = re.compile(r"\n?</parameter>|(?=\n<parameter=)")  # a model may forget the tag
XML_END = re.compile(r"\s*</function>")
LONGEST_VALUE_END = len("\n</parameter>")
PYTHON_WORDS = "True", "False", "None"


class ArgumentReader(Protocol):
    done: bool  # the call has ended

    def read(self, text: str) -> tuple[str, str]:
        """Returns more of the arguments' JSON, and the end of `text` that was not consumed."""


class JsonArguments:
    """Passes on the JSON object that the text begins with."""

    def __init__(self, is_wrapped: bool) -> None:
        """If it `is_wrapped` in the call's own object, the rest of that is consumed too."""
        self._outer_depth = self._depth = int(is_wrapped)
        self._in_string = self._is_escaped = self._is_past_arguments = self.done = False

    def read(self, text: str) -> tuple[str, str]:
        written = []
        for end, letter in enumerate(text, 1):
            if not self._is_past_arguments:
                is_raw_control = self._in_string and letter < " "  # which JSON forbids
                written.append(json.dumps(letter)[1:-1] if is_raw_control else letter)
            self._track_depth(letter)
            if self._depth == 0:
                self.done = True
                return "".join(written), text[end:]
        return "".join(written), ""

    def _track_depth(self, letter: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif letter == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._is_escaped = letter == "\\"
        elif letter in "{[":
            self._depth += 1
        elif letter in "}]":
            self._depth -= 1
            self._is_past_arguments |= self._depth == self._outer_depth


class XmlArguments:
    """Converts `<parameter=KEY>VALUE</parameter>` elements, up to `</function>`.

    That form quotes nothing, so only the tool's schema can tell "1" from 1. A value that must be a
    string is passed on as it comes, and any other once it is complete.
    """

    def __init__(self, schema: Json) -> None:
        self.done, self._schema, self._separator = False, schema, "{"
        self._types: set[str] | None = None  # of the value that is being read, if one is

    def read(self, text: str) -> tuple[str, str]:
        written = ""
        while not self.done:
            if self._types is not None:
                if not (match := XML_VALUE_END.search(text)):
                    break
                written += self._end_value(text[: match.start()], self._types)
                self._types = None
            elif match := XML_PARAMETER.match(text):
                self._types = _types_of(self._schema, match[1])
                written += f"{self._separator}{json.dumps(match[1])}: " + '"' * self._in_string
                self._separator = ", "
            elif match := XML_END.match(text):
                written, self.done = written + ("{}" if self._separator == "{" else "}"), True
            else:
                break
            text = text[match.end() :]
        if self._in_string:  # but for what may be the start of the closing tag
            safe, text = text[:-LONGEST_VALUE_END], text[-LONGEST_VALUE_END:]
            written += json.dumps(safe, ensure_ascii=False)[1:-1]
        return written, text

    @property
    def _in_string(self) -> bool:
        return self._types is not None and "string" in self._types and "null" not in self._types

    def _end_value(self, text: str, types: set[str]) -> str:
        if self._in_string:
            return json.dumps(text, ensure_ascii=False)[1:]
        with suppress(ValueError, RecursionError):
            if (value := parse_literal(text)) is None or "string" not in types:
                return json.dumps(value, allow_nan=False)
        return json.dumps(text, ensure_ascii=False)


def parse_literal(text: str) -> Any:
    """JSON, or else a Python literal, which is how templates print values. Raises `ValueError`."""
    with suppress(ValueError):
        return json.loads(text)
    if not (text in PYTHON_WORDS or text.lstrip().startswith(("[", "{"))):
        raise ValueError("plain text")
    try:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError("not a value") from error


def _types_of(schema: Json, key: str) -> set[str]:
    """Whether a property may be a string or null. Its other types need no telling apart."""
    properties, types, seen = schema.get("properties"), set[str](), set[int]()
    waiting = [properties.get(key)] if isinstance(properties, dict) else []
    while waiting:
        if not isinstance(node := waiting.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        values = _items(node.get("enum")) + ([node["const"]] if "const" in node else [])
        types |= {"string" for value in values if isinstance(value, str)}
        types |= {"null" for value in values if value is None}
        types |= set(map(str, _items(node.get("type")) or [node.get("type")]))
        waiting += [one for word in ("anyOf", "oneOf", "allOf") for one in _items(node.get(word))]
        with suppress(KeyError, TypeError):
            waiting.append(reduce(getitem, str(node["$ref"]).split("/")[1:], schema))
    return types


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
