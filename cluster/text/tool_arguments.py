"""Reading a tool call's arguments as they are written, and giving them out as JSON text."""

import ast
import json
import re
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, Protocol

from cluster.types import Json

SPACE = re.compile(r"\s+")
PYTHON_WORDS = "True", "False", "None"
LONGEST_VALUE_END = len("\n</parameter>")


class XmlTags(NamedTuple):
    parameter: re.Pattern[str]  # what comes before a value; its group is the key
    value_end: re.Pattern[str]  # no longer than `LONGEST_VALUE_END`
    end: re.Pattern[str]  # of the call


PARAMETER_TAGS = XmlTags(  # Qwen's
    re.compile(r"<parameter=([^>\n]{1,1024})>(?:\n|(?=[^\n]))"),
    re.compile(r"\n?</parameter>|(?=\n<parameter=)"),  # a model may forget the tag
    re.compile(r"</function>"),
)
ARG_TAGS = XmlTags(  # GLM's
    re.compile(r"<arg_key>([^<]{1,1024})</arg_key>\s{0,64}<arg_value>"),
    re.compile(r"</arg_value>"),
    re.compile(r"(?=</tool_call>)"),
)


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
    """Converts elements such as `<parameter=KEY>VALUE</parameter>`, up to the end of the call.

    That form quotes nothing, so only the tool's schema can tell "1" from 1. A value that must be a
    string is passed on as it comes, and any other once it is complete.
    """

    def __init__(self, tags: XmlTags, schema: Json) -> None:
        self.done, self._tags, self._schema, self._separator = False, tags, schema, "{"
        self._types: set[str] | None = None  # of the value that is being read, if one is
        self._value: list[str] = []  # its pieces so far, unless they were passed on

    def read(self, text: str) -> tuple[str, str]:
        written, at = "", 0
        while not self.done:
            if self._types is not None:
                if not (match := self._tags.value_end.search(text, at)):
                    break
                value, self._value = "".join([*self._value, text[at : match.start()]]), []
                written += self._end_value(value, self._types)
                self._types = None
            elif match := self._tags.parameter.match(text, at):
                self._types = _types_of(self._schema, match[1])
                written += f"{self._separator}{json.dumps(match[1])}: " + '"' * self._in_string
                self._separator = ", "
            elif match := self._tags.end.match(text, at):
                written, self.done = written + ("{}" if self._separator == "{" else "}"), True
            elif not (match := SPACE.match(text, at)):
                break
            at = match.end()
        text = text[at:]
        if self._types is not None:  # take all but what may be the start of the closing tag
            safe, text = text[:-LONGEST_VALUE_END], text[-LONGEST_VALUE_END:]
            if self._in_string:
                written += json.dumps(safe, ensure_ascii=False)[1:-1]
            else:
                self._value.append(safe)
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
