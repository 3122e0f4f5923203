"""One grammar, in llguidance's Lark, for all that a request demands of its answer."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cluster.errors import InvalidRequestError
from cluster.generation.output_format import AnswerFormat
from cluster.generation.request import GenerationRequest, StructuredOutput
from cluster.text.grammar_check import check_grammar, lark_of_grammar, lark_of_regex
from cluster.text.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, NEXT_MESSAGE, HarmonyFormat
from cluster.text.output_parser import OutputFormat
from cluster.text.tokenizer import Tokenizer
from cluster.text.tool_formats import JSON_FRAME, CallFormat
from cluster.text.tools import Tool

MAX_GRAMMAR = 256 << 10  # characters
# Given free white space, a model can write it until its tokens run out.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
PLAIN_NAME = re.compile(r"[\w.-]+")  # a tool's name that needs no quotes in any format


def grammar_for(
    request: GenerationRequest, output_format: AnswerFormat, tokenizer: Tokenizer
) -> str | None:
    """`None` if the request has no constraint. Raises `InvalidRequestError`."""
    if not request.is_constrained:
        return None
    if request.ignore_eos or request.min_tokens:
        param = "ignore_eos" if request.ignore_eos else "min_tokens"
        message = f"{param} cannot be used with a constraint, which decides the end"
        raise InvalidRequestError(message, param)
    writer, structure = _GrammarWriter(tokenizer, output_format.markers), None
    if request.structured_output and not request.requires_tool_call:
        structure = _structure(request.structured_output)
    if isinstance(output_format, HarmonyFormat):
        start = _harmony_answer(writer, request, output_format, structure)
    else:
        start = _tagged_answer(writer, request, output_format, structure)
    lark = "\n".join([f"start: {start}", *writer.rules])
    _check(lark, "tools" if request.tools else "response_format")
    return lark


def _tagged_answer(
    writer: "_GrammarWriter", request: GenerationRequest, form: OutputFormat, structure: str | None
) -> str:
    """A thought, and then the `structure` or calls."""
    answers, thought = [structure] if structure else [], ""
    if form.calls:
        # Beside an answer in JSON, a call needs its opening marker, or the two would begin alike.
        calls = replace(form.calls.form, bare=False) if answers else form.calls.form
        or_text = not (request.requires_tool_call or answers)
        answers += writer.calls(calls, request.tools, request.parallel_tool_calls, or_text)
    if form.thought and form.thinking != "never":
        # Families differ in the newlines that they write around a thought.
        thought = rf"{writer.text_until(form.thought.end)} /\n{{1,2}}/?"
        if form.thinking == "maybe":
            thought = rf'("\n"? {writer.literal(form.thought.start)} {thought})?'
    return f"{thought} ({' | '.join(answers)})"


def _harmony_answer(
    writer: "_GrammarWriter", request: GenerationRequest, form: HarmonyFormat, structure: str | None
) -> str:
    """A thought, and then the `structure` or one call, since a call ends the model's turn."""

    def header(channel: str) -> str:
        return writer.literal(CHANNEL + channel + MESSAGE)

    def call(tool: Tool) -> str:
        if not PLAIN_NAME.fullmatch(tool.name):
            message = f"this model cannot be held to a tool named {tool.name!r}"
            raise InvalidRequestError(message, "tools")
        recipient = f" to=functions.{tool.name}"
        after_channel = writer.literal(f"{CHANNEL}commentary{recipient} {CONSTRAIN}json{MESSAGE}")
        after_role = writer.literal(f"{recipient}{CHANNEL}commentary json{MESSAGE}")
        return f"({after_channel} | {after_role}) {_json(tool.schema, lenient=not tool.strict)}"

    calls = [f"({' | '.join(map(call, request.tools))})"] if request.tools else []
    final = [] if request.requires_tool_call else [structure or "TEXT"]
    if form.channel == "final":  # the prompt has begun the answer, which a call must first end
        ended = [f"{writer.literal(END + NEXT_MESSAGE)} {own}" for own in calls]
        return " | ".join(final or ended)
    rest = f"{writer.text_until(END)} {writer.literal(NEXT_MESSAGE)}"  # of a message
    thought = rest if form.channel else f"({header('analysis')} {rest})?" * form.separates_reasoning
    preamble = f"({header('commentary')} {rest})?" if final == ["TEXT"] else ""
    answers = calls + [f"{header('final')} ({own})" for own in final]
    return f"{thought} {preamble} ({' | '.join(answers)})"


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
        markers = sorted(self._tokens, key=len)  # a token may be the start of a longer marker
        pieces = re.split("(" + "|".join(map(re.escape, markers)) + ")", text)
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
            head, tail = form.frame if form.bare or PLAIN_NAME.fullmatch(tool.name) else JSON_FRAME
            head = head.replace("NAME", _quoted(tool.name)[1:-1])
            arguments = _json(tool.schema, lenient=not tool.strict)
            return f"{self.literal(head)} {arguments} {self.literal(tail)}"

        more = f"({self.literal(form.separator)} call)*" if many else ""
        self.rules.append(f"call: {' | '.join(map(call, tools))}")
        self.rules.append(f"calls: {self.literal(form.start)} call {more} {self.literal(form.end)}")
        if form.bare:
            opening = f"{self.literal(form.opening)}? " * (self._tokens[form.opening] is not None)
            return [f"{opening}calls"] + [r"/\s*[^{\s](?s:.*)/"] * or_text
        if or_text:
            return ["TEXT", f"{self.text_until(form.opening)} calls"]
        return [f"{self.literal(form.opening)} calls"]
