"""How each model family marks a tool call in its output."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    """A grammar that forces calls writes `opening + start + separator.join(calls) + end`."""

    opening: str  # the marker before a call
    start: str = ""
    separator: str = "; "
    end: str = ""
    others: tuple[str, ...] = ()  # the format's other markers
    arguments: str = "arguments"  # the JSON key that holds them
    bare: bool = False  # JSON calls may also be the whole answer, with no opening
    unmarked: tuple[str, ...] = ()  # how a call begins if the model leaves out the opening
    id_prefix: str = "call_"

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, *self.others

    @property
    def openings(self) -> tuple[str, ...]:
        """Every text that may begin a call in the middle of an answer."""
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
    """The format whose markers a chat template mentions."""
    for form in FORMATS.values():
        if form.opening in template:
            return form
    return LLAMA if "ipython" in template else None
