"""Splitting a chat model's text into reasoning, answer and tool calls, however it is cut up."""

import re
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from cluster.text.tools import CallReader, ParsedToolCall

THINK, THOUGHT = "<think>", "</think>"
MOST_MALFORMED = 16  # calls, after which the rest is text. Each attempt may read all that is left

Thinking = Literal["never", "maybe", "begun"]


@dataclass(frozen=True)
class OutputFormat:
    """What an answer may hold beside plain text."""

    thinking: Thinking = "never"
    calls: CallReader | None = None
    is_structured: bool = False  # it has a set form, in which a thought can only come first

    @property
    def markers(self) -> tuple[str, ...]:
        thoughts = () if self.thinking == "never" else (THINK, THOUGHT)
        return thoughts + (self.calls.form.markers if self.calls else ())


@dataclass
class ParsedOutput:
    reasoning: str = ""
    content: str = ""
    calls: list[ParsedToolCall] = field(default_factory=list)


class OutputParser:
    """Text is passed on as it comes, up to a call or a thought that is not the first thing in it.

    From there it is held to the end, so that what turns out malformed can still be text.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        stages = {"never": self._begin, "maybe": self._await_thought, "begun": self._think}
        self._stage, self._calls = stages[output_format.thinking], output_format.calls
        form = output_format.calls and output_format.calls.form
        self._in_thought = (form.opening,) if form else ()  # what may end an open thought
        self._openings = form.openings if form else ()
        if output_format.is_structured:  # where only a call's own marker is no part of the answer
            self._openings = self._in_thought
        elif output_format.thinking != "never":
            self._openings += (THINK,)
        self._held, self._parts = "", ParsedOutput()
        self._last = self._is_cut = False

    def push(self, text: str, finish: str | None) -> ParsedOutput:
        self._held, self._parts = self._held + text, ParsedOutput()
        self._last, self._is_cut = finish is not None, finish == "length"
        stage = None
        while stage != self._stage:
            (stage := self._stage)()
        return self._parts

    def _await_thought(self) -> None:
        head = self._held.lstrip()
        if head.startswith(THINK):
            self._held, self._stage = head.removeprefix(THINK), self._think
        elif self._last or not THINK.startswith(head):
            self._stage = self._begin

    def _think(self) -> None:
        self._parts.reasoning += self._take_until(THOUGHT, *self._in_thought)
        if self._held.startswith((THOUGHT, *self._in_thought)):
            self._stage = self._end_thought

    def _end_thought(self) -> None:
        """A call in a thought is a draft if the thought is closed, and real if it ends the text."""
        draft, closing, rest = self._held.partition(THOUGHT)
        if closing:
            self._parts.reasoning += draft
            self._held, self._stage = rest, self._skip_gap
        elif self._last:
            at = self._call_in_thought(self._held)
            self._parts.reasoning += self._held[:at]
            self._held, self._stage = self._held[at:], self._read_rest

    def _skip_gap(self) -> None:
        self._held = self._held.lstrip("\n")
        if self._held:
            self._stage = self._begin

    def _begin(self) -> None:
        """Space before a call is no answer, so it waits until something else follows."""
        head, form = self._held.lstrip(), self._calls and self._calls.form
        if form and (head.startswith(form.opening) or (form.bare and head.startswith("{"))):
            self._stage = self._read_rest
        elif not form or self._last or not form.opening.startswith(head):
            self._stage = self._answer

    def _answer(self) -> None:
        self._parts.content += self._take_until(*self._openings)
        if self._held.startswith(self._openings):
            self._stage = self._read_rest

    def _read_rest(self) -> None:
        """Calls, thoughts and words, in any order."""
        parts, malformed = self._parts, 0
        while self._last and self._held and malformed < MOST_MALFORMED:
            head = self._held.lstrip()
            if THINK in self._openings and head.startswith(THINK) and self._read_thought(head):
                continue
            calls, rest = self._calls.read(head) if self._calls else ([], head)
            if calls and THOUGHT in rest.partition(THINK)[0]:  # a draft in a thought that is text
                end = len(self._held) - len(rest.partition(THOUGHT)[2])
                parts.content += self._held[:end]
                self._held = self._held[end:]
                continue
            if calls:
                parts.calls += calls
                self._held = rest if rest.strip() else ""
                continue
            malformed += head.startswith(self._openings)
            skipped = len(self._held) - len(head) + 1
            parts.content += self._held[:skipped]
            self._held = self._held[skipped:]
            parts.content += self._take_until(*self._openings)
        if self._last:
            parts.content += self._held
            parts.calls = parts.calls if self._calls and self._calls.parallel else parts.calls[:1]

    def _read_thought(self, head: str) -> bool:
        """Take a thought that is closed, or that a call ends."""
        thought, closing, rest = head.removeprefix(THINK).partition(THOUGHT)
        if not closing:
            if (at := self._call_in_thought(thought)) == len(thought):
                return False
            thought, rest = thought[:at], thought[at:]
        self._parts.reasoning += thought
        self._held = rest.lstrip("\n")
        return True

    def _call_in_thought(self, thought: str) -> int:
        """Where a call ends an open thought, or else its end. A cut thought may have gone on."""
        if self._calls and not self._is_cut:
            openings = re.finditer(re.escape(self._calls.form.opening), thought)
            for opening in islice(openings, MOST_MALFORMED):
                if self._calls.read(thought[opening.start() :])[0]:
                    return opening.start()
        return len(thought)

    def _take_until(self, *markers: str) -> str:
        """What lies before the first marker, or before what may yet become one."""
        text = self._held
        starts = [at for marker in markers if (at := text.find(marker)) >= 0]
        if not (starts or self._last):
            starts = [_partial_start(text, marker) for marker in markers]
        at = min(starts, default=len(text))
        self._held = text[at:]
        return text[:at]


def _partial_start(text: str, marker: str) -> int:
    """Where a marker may be beginning at the end of a text, or else that end."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((at for at in starts if marker.startswith(text[at:])), len(text))
