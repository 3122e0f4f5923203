"""One grammar, in llguidance's Lark, for all that a request demands of its answer."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cluster.api.errors import ApiError
from cluster.api.openai.schema import MAX_GRAMMAR, ChatBody, Function, GenerationBody, Structure
from cluster.text.grammar_check import check_grammar, lark_of_grammar, lark_of_regex
from cluster.text.output_parser import THINK, THOUGHT, OutputFormat
from cluster.text.tokenizer import Tokenizer
from cluster.text.tools import CallFormat

# Given free white space, a model can write it until its tokens run out.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def grammar_for(
    body: GenerationBody, output_format: OutputFormat, tokenizer: Tokenizer
) -> str | None:
    if not body.is_constrained:
        return None
    tools = body.callable_tools if isinstance(body, ChatBody) else []
    is_forced = isinstance(body, ChatBody) and body.forces_call
    if body.ignore_eos or body.min_tokens:
        param = "ignore_eos" if body.ignore_eos else "min_tokens"
        raise ApiError(f"{param} cannot be used with a constraint, which decides the end", param)
    writer, answers = _GrammarWriter(tokenizer, output_format.markers), []
    if body.structured_outputs and not is_forced:
        answers.append(_structure(body.structured_outputs))
    if output_format.calls and isinstance(body, ChatBody):
        many = body.parallel_tool_calls and isinstance(body.tool_choice, str)
        # Beside an answer in JSON, a call needs its opening: the two would begin alike.
        form = (
            replace(output_format.calls.form, bare=False) if answers else output_format.calls.form
        )
        answers += writer.calls(form, tools, many, not (is_forced or answers))
    thought = "" if output_format.thinking == "never" else f'{writer.text_until(THOUGHT)} "\\n\\n"'
    if output_format.thinking == "maybe":
        thought = f"({writer.literal(THINK)} {thought})?"
    lark = "\n".join([f"start: {thought} ({' | '.join(answers)})", *writer.rules])
    _check(lark, "tools" if tools else "response_format")
    return lark


def _check(lark: str, param: str) -> None:
    if len(lark) > MAX_GRAMMAR:
        raise ApiError(f"the constraint is longer than {MAX_GRAMMAR:,} characters", param)
    try:
        check_grammar(lark)
    except ValueError as error:
        raise ApiError(f"the constraint cannot be used: {error}", param) from error


def _structure(structure: Structure) -> str:
    if structure.choice is not None:
        return " | ".join(map(_quoted, structure.choice))
    try:
        if structure.regex is not None:
            return lark_of_regex(structure.regex)
        if structure.grammar is not None:
            return lark_of_grammar(structure.grammar)
    except ValueError as error:
        raise ApiError(f"the grammar cannot be read: {error}", "structured_outputs") from error
    return _json({"type": "object"} if structure.json_ is None else structure.json_)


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
        self, form: CallFormat, tools: list[Function], many: bool, or_text: bool
    ) -> list[str]:
        def call(tool: Function) -> str:
            head = f'{{"name": {json.dumps(tool.name)}, "{form.arguments}": '
            return f'{_quoted(head)} {_json(tool.arguments, lenient=not tool.strict)} "}}"'

        more = f"({self.literal(form.separator)} call)*" if many else ""
        self.rules.append(f"call: {' | '.join(map(call, tools))}")
        self.rules.append(f"calls: {self.literal(form.start)} call {more} {self.literal(form.end)}")
        if form.bare:
            opening = f"{self.literal(form.opening)}? " * (self._tokens[form.opening] is not None)
            return [f"{opening}calls"] + [r"/\s*[^{\s](?s:.*)/"] * or_text
        if or_text:
            return ["TEXT", f"{self.text_until(form.opening)} calls"]
        return [f"{self.literal(form.opening)} calls"]
