"""One grammar, in llguidance's Lark, for all that a request demands of its answer."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cluster.errors import InvalidRequestError
from cluster.generation.request import GenerationRequest, StructuredOutput
from cluster.text.grammar_check import check_grammar, lark_of_grammar, lark_of_regex
from cluster.text.output_parser import THINK_END, THINK_START, OutputFormat
from cluster.text.tokenizer import Tokenizer
from cluster.text.tool_formats import CallFormat
from cluster.text.tools import Tool

MAX_GRAMMAR = 256 << 10  # characters
# Given free white space, a model can write it until its tokens run out.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def grammar_for(
    request: GenerationRequest, output_format: OutputFormat, tokenizer: Tokenizer
) -> str | None:
    """`None` if the request has no constraint. Raises `InvalidRequestError`."""
    if not request.is_constrained:
        return None
    if request.ignore_eos or request.min_tokens:
        param = "ignore_eos" if request.ignore_eos else "min_tokens"
        message = f"{param} cannot be used with a constraint, which decides the end"
        raise InvalidRequestError(message, param)
    writer, answers = _GrammarWriter(tokenizer, output_format.markers), []
    if request.structured_output and not request.requires_tool_call:
        answers.append(_structure(request.structured_output))
    if calls := output_format.calls:
        # Beside an answer in JSON, a call needs its opening marker, or the two would begin alike.
        form = replace(calls.form, bare=False) if answers else calls.form
        or_text = not (request.requires_tool_call or answers)
        answers += writer.calls(form, request.tools, request.parallel_tool_calls, or_text)
    thinks = output_format.thinking != "never"
    thought = f'{writer.text_until(THINK_END)} "\\n\\n"' if thinks else ""
    if output_format.thinking == "maybe":
        thought = f"({writer.literal(THINK_START)} {thought})?"
    lark = "\n".join([f"start: {thought} ({' | '.join(answers)})", *writer.rules])
    _check(lark, "tools" if request.tools else "response_format")
    return lark


def _check(lark: str, param: str) -> None:
    if len(lark) > MAX_GRAMMAR:
        message = f"the constraint is longer than {MAX_GRAMMAR:,} characters"
        raise InvalidRequestError(message, param)
    try:
        check_grammar(lark)
    except ValueError as error:
        raise InvalidRequestError(f"the constraint cannot be used: {error}", param) from error


def _structure(wanted: StructuredOutput) -> str:
    if wanted.kind == "json":
        return _json(wanted.value)
    if wanted.kind == "choice":
        return " | ".join(map(_quoted, wanted.value))
    try:
        return (lark_of_regex if wanted.kind == "regex" else lark_of_grammar)(wanted.value)
    except ValueError as error:
        message = f"the grammar cannot be read: {error}"
        raise InvalidRequestError(message, "structured_outputs") from error


def _json(schema: dict[str, Any], lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": LAYOUT | {"lenient": lenient}})


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class _GrammarWriter:
    """Its methods give expressions, and add the rules that those refer to."""

    def __init__(self, tokenizer: Tokenizer, markers: Sequence[str]) -> None:
        self.rules = [r"TEXT: /(?s:.*)/"]
        # llguidance lets no special token match text, so a marker that is one goes by its id.
        self._tokens = {marker: tokenizer.token_for(marker) for marker in markers}

    def literal(self, text: str) -> str:
        pieces = re.split("(" + "|".join(map(re.escape, self._tokens)) + ")", text)
        return " ".join(
            _quoted(piece) if (token := self._tokens.get(piece)) is None else f"<[{token}]>"
            for piece in pieces
            if piece
        )

    def text_until(self, marker: str) -> str:
        """Any text and then the marker, as one token or spelled out."""
        name, token = f"until_{len(self.rules)}", self._tokens[marker]
        self.rules.append(f"{name}[lazy]: TEXT {_quoted(marker)}")
        return name if token is None else f"({name} | TEXT <[{token}]>)"

    def calls(
        self, form: CallFormat, tools: Sequence[Tool], many: bool, or_text: bool
    ) -> list[str]:
        def call(tool: Tool) -> str:
            head = f'{{"name": {json.dumps(tool.name)}, "{form.arguments}": '
            return f'{_quoted(head)} {_json(tool.schema, lenient=not tool.strict)} "}}"'

        more = f"({self.literal(form.separator)} call)*" if many else ""
        self.rules.append(f"call: {' | '.join(map(call, tools))}")
        self.rules.append(f"calls: {self.literal(form.start)} call {more} {self.literal(form.end)}")
        if form.bare:
            opening = f"{self.literal(form.opening)}? " * (self._tokens[form.opening] is not None)
            return [f"{opening}calls"] + [r"/\s*[^{\s](?s:.*)/"] * or_text
        if or_text:
            return ["TEXT", f"{self.text_until(form.opening)} calls"]
        return [f"{self.literal(form.opening)} calls"]
