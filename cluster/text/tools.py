"""Finding tool calls in a model's output: in complete text, or as soon as a call's name is read."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cluster.text.tool_arguments import ArgumentReader, parse_literal
from cluster.text.tool_formats import FUNCTION_ELEMENT, JSON_OBJECT, CallFormat
from cluster.types import Json

ARGUMENT_KEYS = "arguments", "parameters", "args"
DECODER = json.JSONDecoder(strict=False)  # models write raw newlines in strings


class Tool(NamedTuple):
    name: str
    schema: Json  # of its arguments
    strict: bool = False  # a grammar enforces the schema even when the call is not forced


class ParsedToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class OpenCall(NamedTuple):
    """A call whose name has been read."""

    name: str
    arguments: ArgumentReader
    rest: str  # the text from its arguments on


class CallReader:
    """A call without the format's opening marker counts only if it names one of the tools.

    Where a method takes `after_call`, the text begins right after an earlier call's arguments.
    """

    def __init__(self, form: CallFormat, tools: Sequence[Tool]) -> None:
        self.form, self._schemas = form, {tool.name: tool.schema for tool in tools}
        # Markers and the punctuation of a list of calls.
        between = [*map(re.escape, form.markers), r"[\s;,\]]", r"\[(?=\s*\{)"]
        self._between_calls = re.compile(f"(?:{'|'.join(between)})*")

    def open(self, text: str, after_call: bool = False) -> OpenCall | None:
        """The call that `text` begins with, if its name comes first and its arguments began."""
        if not (after_call or self._may_begin_call(text)):
            return None
        body, is_marked = self._skip_to_call(text, after_call)
        for syntax in (FUNCTION_ELEMENT, JSON_OBJECT, *self.form.syntaxes):
            if not (head := syntax.head.match(body)):
                continue
            if is_marked or (head[1] in self._schemas and not syntax.needs_marker):
                arguments = syntax.reader(self._schemas.get(head[1], {}))
                return OpenCall(head[1], arguments, body[head.end() :])
        return None

    def read(self, text: str, after_call: bool = False) -> tuple[list[ParsedToolCall], str]:
        """The well-formed calls that complete text begins with, and the text that follows them."""
        calls = []
        with suppress(ValueError, RecursionError):
            while after_call or self._may_begin_call(text):
                call, text = self._read_one(text, after_call)
                calls.append(call)
                after_call = True
        return calls, self._without_call_end(text) if after_call else text

    def words_after_call(self, text: str) -> str:
        """The text that follows a call, once no more output could make it another call."""
        body, is_marked = self._skip_to_call(text, after_call=True)
        return "" if is_marked or body.startswith(tuple("{[<")) else self._without_call_end(text)

    def _may_begin_call(self, text: str) -> bool:
        return text.startswith(self.form.openings + ("{",) * self.form.bare)

    def _skip_to_call(self, text: str, after_call: bool) -> tuple[str, bool]:
        """Also returns whether a call is announced there.

        An opening marker announces one, as does a list's comma, or a closing that has yet to come.
        """
        body = self._between_calls.sub("", text, count=1)
        skipped = text[: len(text) - len(body)]
        is_listed = "," in skipped and body.startswith("{")
        is_unclosed = after_call and self.form.closing not in skipped
        return body, self.form.opening in skipped or is_listed or is_unclosed

    def _without_call_end(self, text: str) -> str:
        if not (body := self._skip_to_call(text, after_call=True)[0]):
            return ""
        if self.form.closing and self.form.closing in text[: -len(body)]:
            return text.partition(self.form.closing)[2]
        return text.lstrip().removeprefix("]").lstrip().removeprefix(self.form.end.strip())

    def _read_one(self, text: str, after_call: bool) -> tuple[ParsedToolCall, str]:
        """Raises `ValueError` unless the text begins with a whole call."""
        body, is_marked = self._skip_to_call(text, after_call)
        if body.startswith("{"):  # whose keys may come in any order
            fields, end = _leading_object(body)
            call = checked_call(fields.get("name"), self._arguments_in(fields))
            if is_marked or call.name in self._schemas:
                return call, body[end:]
        elif opened := self.open(text, after_call):
            arguments, rest = opened.arguments.read(opened.rest)
            if opened.arguments.done:
                return checked_call(opened.name, arguments), rest
        raise ValueError("not a call")

    def _arguments_in(self, fields: Json) -> Any:
        if key := next((key for key in ARGUMENT_KEYS if key in fields), None):
            return fields[key] or {}
        if self.form.bare or fields.keys() - {"name", "id", "type"}:
            raise ValueError("its arguments are in no known place")
        return {}


def _leading_object(text: str) -> tuple[Json, int]:
    """A JSON object and its length. Early Hermes models write a Python dict in its place."""
    with suppress(ValueError):
        return DECODER.raw_decode(text)
    body, closing, _ = text.partition("</tool_call>")
    if not isinstance(fields := parse_literal(body if closing else ""), dict):
        raise ValueError("not a call")
    return fields, len(body)


def checked_call(name: Any, arguments: Any) -> ParsedToolCall:
    """Raises `ValueError` unless they make a call that a client can be sent."""
    if isinstance(arguments, str):  # as in OpenAI's API, and so in much training data
        arguments = json.loads(arguments or "{}")
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    call = ParsedToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # raises if an escape has made half of a surrogate pair
    return call
