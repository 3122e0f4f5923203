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

Json = dict[str, Any]

XML_CALL = re.compile(
    r"<function=([^>\n]+)>((?>\s*<parameter=.*?</parameter>)*+)\s*</function>", re.DOTALL
)
XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
NAMED_CALL = re.compile(r"([\w.-]++)(?:\[CALL_ID\]\w++)?(?:\[ARGS\])?\s*+(?=\{)")
PYTHON_WORDS = "True", "False", "None"


class Call(NamedTuple):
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
    id_prefix: str = "call_"

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, *self.others

    @property
    def openings(self) -> tuple[str, ...]:
        """What a call may begin with, after words."""
        return (self.opening, '{"name"') if self.bare else (self.opening,)


HERMES = CallFormat(
    "<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", ("</tool_call>",)
)
FORMATS = {
    "hermes": HERMES,
    "qwen3_xml": HERMES,  # the same markers around another body, and both bodies are read
    "llama3_json": CallFormat("<|python_tag|>", arguments="parameters", bare=True),
    # Mistral's templates reject any id but nine letters and digits.
    "mistral": CallFormat("[TOOL_CALLS]", "[", ", ", "]", ("[ARGS]", "[CALL_ID]"), id_prefix=""),
}


def detect_format(template: str) -> CallFormat | None:
    for form in FORMATS.values():
        if form.opening in template:
            return form
    return FORMATS["llama3_json"] if "ipython" in template else None


@dataclass(frozen=True)
class CallReader:
    form: CallFormat
    schemas: Mapping[str, Json]  # of each tool's arguments, by its name
    parallel: bool

    def read(self, text: str) -> tuple[list[Call], str]:
        """The calls that a text begins with, and what is left of it."""
        filler = re.compile("(?:" + "|".join([r"[\s;]", *map(re.escape, self.form.markers)]) + ")*")
        calls, rest, is_marked = list[Call](), text, text.startswith(self.form.opening)
        if not (is_marked or (self.form.bare and text.startswith("{"))):
            return [], text
        with suppress(ValueError, RecursionError):
            while ahead := filler.sub("", rest, count=1):
                found, length = self._next(ahead)
                calls, rest = calls + found, ahead[length:]
            rest = "" if calls else rest
        if not (is_marked or all(call.name in self.schemas for call in calls)):
            return [], text  # it was an answer in JSON
        if calls:
            rest = rest.lstrip().removeprefix(self.form.end.strip())
        return calls, rest

    def _next(self, text: str) -> tuple[list[Call], int]:
        if match := XML_CALL.match(text):
            known = self.schemas.get(match[1], {})
            pairs = XML_PARAMETER.findall(match[2])
            arguments = {key: _typed(value, _types_of(known, key)) for key, value in pairs}
            return [_call(match[1], arguments)], match.end()
        if "[ARGS]" in self.form.markers and (match := NAMED_CALL.match(text)):
            arguments, end = json.JSONDecoder().raw_decode(text, match.end())
            return [_call(match[1], arguments)], end
        value, end = json.JSONDecoder().raw_decode(text)
        items = value if isinstance(value, list) else [value]
        if not (items and all(isinstance(item, dict) for item in items)):
            raise ValueError("not a call")
        absent: Json | None = None if self.form.bare else {}
        return [
            _call(item.get("name"), item.get("arguments", item.get("parameters", absent)))
            for item in items
        ], end


def _call(name: Any, arguments: Any) -> Call:
    if isinstance(arguments, str):  # as in OpenAI's API, and so in much training data
        arguments = json.loads(arguments or "{}")
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    call = Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # an escape may have made half a character
    return call


def _typed(text: str, types: set[str]) -> Any:
    """The XML form quotes nothing, so only the schema can tell "1" from 1."""
    try:
        value = _value_of(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    may_be_text = "string" in types and not (value is None and "null" in types)
    return text if may_be_text else value


def _value_of(text: str) -> Any:
    """JSON, or else Python's spelling, which is how a template prints a value."""
    with suppress(ValueError):
        return json.loads(text)
    if not (text in PYTHON_WORDS or text.lstrip().startswith(("[", "{"))):
        raise ValueError("plain text")
    return json.loads(json.dumps(ast.literal_eval(text.strip())))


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
