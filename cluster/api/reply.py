"""Splitting a chat model's text into reasoning, answer and tool calls, however it is cut up."""

from dataclasses import dataclass, field
from typing import Literal

from cluster.api.text import partial_start
from cluster.api.tools import Call, CallReader

THINK, THOUGHT = "<think>", "</think>"

Thinking = Literal["never", "maybe", "begun"]


@dataclass(frozen=True)
class Dialect:
    """What an answer may hold beside plain text."""

    thinking: Thinking = "never"
    calls: CallReader | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        thoughts = () if self.thinking == "never" else (THINK, THOUGHT)
        return thoughts + (self.calls.form.markers if self.calls else ())


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class Reply:
    """Calls are held to the end, so that one which turns out malformed can still be text."""

    def __init__(self, dialect: Dialect) -> None:
        stages = {"never": self._begin, "maybe": self._await_thought, "begun": self._think}
        self._stage, self._calls = stages[dialect.thinking], dialect.calls
        self._held, self._last, self._parts = "", False, Parts()

    def push(self, text: str, last: bool) -> Parts:
        self._held, self._last, self._parts = self._held + text, last, Parts()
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
        self._parts.reasoning = self._take_until(THOUGHT)
        if self._held.startswith(THOUGHT):
            self._held, self._stage = self._held.removeprefix(THOUGHT), self._skip_gap

    def _skip_gap(self) -> None:
        self._held = self._held.lstrip("\n")
        if self._held:
            self._stage = self._begin

    def _begin(self) -> None:
        """Space before a call is no answer, so it waits until something else follows."""
        head, form = self._held.lstrip(), self._calls and self._calls.form
        if form and (head.startswith(form.opening) or (form.bare and head.startswith("{"))):
            self._stage = self._call
        elif not form or self._last or not form.opening.startswith(head):
            self._stage = self._answer

    def _answer(self) -> None:
        if self._calls is None:
            self._parts.content, self._held = self._held, ""
            return
        self._parts.content = self._take_until(self._calls.form.opening)
        if self._held.startswith(self._calls.form.opening):
            self._stage = self._call

    def _call(self) -> None:
        if self._calls and self._last:
            self._parts.calls, rest = self._calls.read(self._held.lstrip())
            self._parts.content += rest if self._parts.calls else self._held

    def _take_until(self, marker: str) -> str:
        """What lies before the marker, or before what may yet become it."""
        if (at := self._held.find(marker)) < 0:
            at = len(self._held) if self._last else partial_start(self._held, marker)
        taken, self._held = self._held[:at], self._held[at:]
        return taken
