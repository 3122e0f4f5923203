"""How each model family marks a tool call in its output, and the syntax inside the marks."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from cluster.text.literal_arguments import LiteralArguments
from cluster.text.tool_arguments import (
    ARG_TAGS,
    PARAMETER_TAGS,
    ArgumentReader,
    JsonArguments,
    XmlArguments,
)
from cluster.types import Json


class Syntax(NamedTuple):
    """One way to write a call's name and arguments."""

    head: re.Pattern[str]  # what comes before the arguments; its group is the tool's name
    reader: Callable[[Json], ArgumentReader]  # of the arguments, given the tool's schema
    needs_marker: bool = True  # without one, the head could be ordinary words


def _json_after(head: str) -> Syntax:
    return Syntax(re.compile(head + r"\s*+(?=\{)"), lambda _: JsonArguments(is_wrapped=False))


NAME = r"""([^\s<>{}()\[\]"]++)"""
JSON_OBJECT = Syntax(
    re.compile(
        r"""\{ \s* (?:"type" \s*:\s* "function" \s*,\s*)? "name" \s*:\s* "([^"\\]+)" \s*,\s*
        "(?:arguments|parameters)" \s*:\s* (?=\{)""",
        re.VERBOSE,
    ),
    lambda _: JsonArguments(is_wrapped=True),
    needs_marker=False,
)
FUNCTION_ELEMENT = Syntax(
    re.compile(r"<function=([^>\n]+)>"),
    lambda schema: XmlArguments(PARAMETER_TAGS, schema),
    needs_marker=False,
)
ARG_ELEMENTS = Syntax(
    re.compile(NAME + r"\s*+(?=<arg_key>|</tool_call>)"),
    lambda schema: XmlArguments(ARG_TAGS, schema),
)
GEMMA_CALL = Syntax(re.compile(rf"call:{NAME}\s*+(?=\{{)"), lambda _: LiteralArguments())
PYTHON_CALL = Syntax(re.compile(NAME + r"(?=\()"), lambda _: LiteralArguments())
MISTRAL_CALL = _json_after(r"([\w.-]++)(?:\[CALL_ID\]\w++)?(?:\[ARGS\])?")
_CALLS_BEGIN, _BEGIN, _SEP, _END, _CALLS_END = (
    f"<\N{FULLWIDTH VERTICAL LINE}tool▁{words}\N{FULLWIDTH VERTICAL LINE}>"
    for words in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)  # DeepSeek's markers
DEEPSEEK_CALLS = (
    _json_after(f"function{_SEP}{NAME}\\s*+```json"),
    _json_after(f"{NAME}{_SEP}"),
)

# What a grammar writes before and after a call's arguments, which it always holds to JSON.
JSON_FRAME = '{"name": "NAME", "arguments": ', "}"


@dataclass(frozen=True)
class CallFormat:
    """A grammar that forces calls writes `opening + start + separator.join(calls) + end`."""

    parser: str  # its name for `--tool-call-parser`
    opening: str  # the marker before a call
    start: str = ""
    separator: str = "; "
    end: str = ""
    others: tuple[str, ...] = ()  # the format's other markers
    frame: tuple[str, str] = JSON_FRAME
    syntaxes: tuple[Syntax, ...] = ()  # beside the two that every format may hold
    closing: str = ""  # the marker after the last call, where one opening serves several
    bare: bool = False  # JSON calls may also be the whole answer, with no opening
    unmarked: tuple[str, ...] = ()  # how a call begins if the model leaves out the opening
    signature: str = ""  # what tells its chat templates from others, if the opening does not
    id_prefix: str = "call_"

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, *self.others, self.closing)))

    @property
    def openings(self) -> tuple[str, ...]:
        """Every text that may begin a call in the middle of an answer."""
        return self.opening, *self.unmarked


HERMES = CallFormat(
    "hermes", "<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>",
    ("</tool_call>",), unmarked=("<function=",),
)  # fmt: skip
GLM = replace(
    HERMES, parser="glm45", signature="<arg_key>", syntaxes=(ARG_ELEMENTS,),
    others=("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)  # fmt: skip
LLAMA = CallFormat(
    "llama3_json", "<|python_tag|>", frame=('{"name": "NAME", "parameters": ', "}"), bare=True,
    unmarked=('{"name"', '{"type"'),
)  # fmt: skip
# Mistral's templates reject any id but nine letters and digits.
MISTRAL_LIST = CallFormat(
    "mistral", "[TOOL_CALLS]", "[", ", ", "]", ("[ARGS]", "[CALL_ID]"), syntaxes=(MISTRAL_CALL,),
    id_prefix="",
)  # fmt: skip
MISTRAL = replace(
    MISTRAL_LIST, start="", separator="[TOOL_CALLS]", end="", frame=("NAME[ARGS]", ""),
    signature="[ARGS]",
)  # fmt: skip
GEMMA = CallFormat(
    "gemma4", "<|tool_call>", "", "<tool_call|><|tool_call>", "<tool_call|>",
    ("<tool_call|>", '<|"|>'), ("call:NAME", ""), (GEMMA_CALL,),
)  # fmt: skip
DEEPSEEK_V31 = CallFormat(
    "deepseek_v31", _CALLS_BEGIN, _BEGIN, _END + _BEGIN, _END + _CALLS_END,
    (_BEGIN, _SEP, _END, "```"), ("NAME" + _SEP, ""), DEEPSEEK_CALLS, _CALLS_END,
)  # fmt: skip
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31, parser="deepseek_v3", separator=f"{_END}\n{_BEGIN}",
    frame=(f"function{_SEP}NAME\n```json\n", "\n```"), signature=f"['type'] + '{_SEP}'",
)  # fmt: skip
OLMO = CallFormat(
    "olmo3", "<function_calls>", "", "\n", "</function_calls>", syntaxes=(PYTHON_CALL,),
    closing="</function_calls>",
)  # fmt: skip
GRANITE = CallFormat("granite", "<|tool_call|>", "[", ", ", "]")
NEMOTRON = CallFormat(
    "nemotron_json", "<TOOLCALL>", "[", ", ", "]</TOOLCALL>", closing="</TOOLCALL>"
)
# The first format whose signature a template has is the one that it uses.
FORMATS = (
    GLM, HERMES, replace(HERMES, parser="qwen3_xml"), LLAMA, MISTRAL, MISTRAL_LIST, GEMMA,
    DEEPSEEK_V3, DEEPSEEK_V31, OLMO, GRANITE, NEMOTRON, replace(LLAMA, signature="ipython"),
)  # fmt: skip


def detect_format(template: str, parser: str = "auto") -> CallFormat | None:
    """The format that a chat template uses, among those that `parser` names if it names any."""
    named = [form for form in FORMATS if form.parser == parser]
    used = (form for form in named or FORMATS if (form.signature or form.opening) in template)
    return next(used, named[-1] if named else None)
