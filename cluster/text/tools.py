"""How each family writes tool calls, and reading them back."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from cluster.types import Json

XML_CALL = re.compile(
    r"<function=([^>\n]+)>((?>\s*<parameter=.*?</parameter>)*+)\s*</function>", re.DOTALL
)
XML_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)(?:\n?</parameter>|(?=\n<parameter=))", re.DOTALL
)
NAMED_CALL = re.compile(r"([\w.-]++)(?:\[CALL_ID\]\w++)?(?:\[ARGS\])?\s*+(?=\{)")
ARGUMENT_KEYS = "arguments", "parameters", "args"
DECODER = json.JSONDecoder(strict=False)  # models write raw newlines in strings
PYTHON_WORDS = "True", "False", "None"


class ParsedToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class CallFormat:
    """Calls that are forced take the form `opening + start + separator.join(calls) + end`."""

    opening: str
    start: str = ""
    separator: str = "; "
    end: str = ""
    others: tuple[str, ...] = ()  # markers beside the opening
    arguments: str = "arguments"  # their key
    bare: bool = False  # calls may also be the whole answer, with no opening
    unmarked: tuple[str, ...] = ()  # what a known tool's call begins with, if it has no opening
    id_prefix: str = "call_"

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, *self.others

    @property
    def openings(self) -> tuple[str, ...]:
        """What a call may begin with, after words."""
        return self.opening, *self.unmarked


HERMES = CallFormat(
    "<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", ("</tool_call>",),
    unmarked=("<function=",),
)  # fmt: skip
LLAMA = CallFormat(
    "<|python_tag|>", arguments="parameters", bare=True, unmarked=('{"name"', '{"type"')
)
FORMATS = {
    "hermes": HERMES,
    "qwen3_xml": HERMES,  # the same markers around another body, and both bodies are read
    "llama3_json": LLAMA,
    # Mistral's templates reject any id but nine letters and digits.
    "mistral": CallFormat("[TOOL_CALLS]", "[", ", ", "]", ("[ARGS]", "[CALL_ID]"), id_prefix=""),
}


def detect_format(template: str) -> CallFormat | None:
    for form in FORMATS.values():
        if form.opening in template:
            return form
    return LLAMA if "ipython" in template else None


@dataclass(frozen=True)
class CallReader:
    form: CallFormat
    schemas: Mapping[str, Json]  # of each tool's arguments, by its name
    parallel: bool

    def read(self, text: str) -> tuple[list[ParsedToolCall], str]:
        """The calls that a text begins with, and what is left of it."""
        filler = re.compile("(?:" + "|".join([r"[\s;]", *map(re.escape, self.form.markers)]) + ")*")
        calls, rest = list[ParsedToolCall](), text
        if not text.startswith(self.form.openings + ("{",) * self.form.bare):
            return [], text
        with suppress(ValueError, RecursionError):
            while ahead := filler.sub("", rest, count=1):
                found, length = self._next(ahead)
                is_marked = self.form.opening in rest[: len(rest) - len(ahead)]
                if not (is_marked or all(call.name in self.schemas for call in found)):
                    raise ValueError("an answer in JSON")
                calls, rest = calls + found, ahead[length:]
            rest = "" if calls else rest
        if calls:
            rest = rest.lstrip().removeprefix(self.form.end.strip())
        return calls, rest

    def _next(self, text: str) -> tuple[list[ParsedToolCall], int]:
        if match := XML_CALL.match(text):
            known = self.schemas.get(match[1], {})
            pairs = XML_PARAMETER.findall(match[2])
            arguments = {key: _typed(value, _types_of(known, key)) for key, value in pairs}
            return [_call(match[1], arguments)], match.end()
        if "[ARGS]" in self.form.markers and (match := NAMED_CALL.match(text)):
            arguments, end = DECODER.raw_decode(text, match.end())
            return [_call(match[1], arguments)], end
        value, end = self._leading_value(text)
        items = value if isinstance(value, list) else [value]
        if not (items and all(isinstance(item, dict) for item in items)):
            raise ValueError("not a call")
        return [_call(item.get("name"), self._arguments_in(item)) for item in items], end

    def _leading_value(self, text: str) -> tuple[Any, int]:
        """JSON, or Python's spelling up to a closing marker, as early Hermes models write it."""
        with suppress(ValueError):
            return DECODER.raw_decode(text)
        body, closing, _ = text.partition("</tool_call>")
        return _value_of(body if closing else ""), len(body)

    def _arguments_in(self, item: Json) -> Any:
        if key := next((key for key in ARGUMENT_KEYS if key in item), None):
            return item[key] or {}
        if self.form.bare or item.keys() - {"name", "id", "type"}:
            raise ValueError("its arguments are in no known place")
        return {}


def _call(name: Any, arguments: Any) -> ParsedToolCall:
    if isinstance(arguments, str):  # as in OpenAI's API, and so in much training data
        arguments = json.loads(arguments or "{}")
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    call = ParsedToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # an escape may have made half a character
    return call


def _typed(text: str, types: set[str]) -> Any:
    """The XML form quotes nothing, so only the schema can tell "1" from 1."""
    try:
        value = _value_of(text)
    except (ValueError, RecursionError):
        return text
    may_be_text = "string" in types and not (value is None and "null" in types)
    return text if may_be_text else value


def _value_of(text: str) -> Any:
    """JSON, or else Python's spelling, which is how a template prints a value."""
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
