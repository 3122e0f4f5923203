"""How each model family marks a thought in its output."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ThoughtFormat:
    parser: str  # its name for `--reasoning-parser`
    start: str
    end: str
    signatures: tuple[str, ...]  # a chat template that has any of these texts uses this format
    others: tuple[str, ...] = ()  # special tokens that are only a part of `start`
    answer_tags: tuple[str, ...] = ()  # the pair that encloses the answer after a thought

    @property
    def markers(self) -> tuple[str, ...]:
        return self.start, self.end, *self.others, *self.answer_tags


# OLMo 3's template opens a thought, and never mentions its end.
THINK = ThoughtFormat("think", "<think>", "</think>", ("</think>", "<think>"))
# The first format whose signature a template has is the one that it uses.
FORMATS = (
    ThoughtFormat(
        "granite", "<think>", "</think>", ("<response></response>",),
        answer_tags=("<response>", "</response>"),
    ),
    THINK,
    ThoughtFormat("gemma4", "<|channel>thought\n", "<channel|>", ("<channel|>",), ("<|channel>",)),
    ThoughtFormat("mistral", "[THINK]", "[/THINK]", ("[/THINK]",)),
    ThoughtFormat(
        "granite", "Here is my thought process:", "Here is my response:", ("Here is my response:",)
    ),
)  # fmt: skip


def detect_thought_format(template: str, parser: str = "auto") -> ThoughtFormat | None:
    """The format that a chat template uses, among those that `parser` names if it names any."""
    named = [form for form in FORMATS if form.parser == parser]
    used = (form for form in named or FORMATS if any(own in template for own in form.signatures))
    return next(used, named[0] if named else None)
