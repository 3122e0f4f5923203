"""What a parser finds in a chat model's text: reasoning, content and tool calls."""

import random
import string
from dataclasses import dataclass

ID_LETTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class ToolCallStart:
    index: int  # among the choice's calls
    id: str
    name: str


@dataclass(frozen=True)
class ToolCallDelta:
    index: int
    arguments: str  # the next piece of their JSON


ParsedEvent = TextDelta | ReasoningDelta | ToolCallStart | ToolCallDelta


class EventWriter:
    """Collects a parser's events. Without `parallel_calls`, calls after the first are dropped."""

    def __init__(self, parallel_calls: bool) -> None:
        self.call_count, self._parallel_calls = 0, parallel_calls
        self._events: list[ParsedEvent] = []

    def take(self) -> list[ParsedEvent]:
        events, self._events = self._events, []
        return events

    def content(self, text: str) -> None:
        if text:
            self._events.append(TextDelta(text))

    def reasoning(self, text: str) -> None:
        if text:
            self._events.append(ReasoningDelta(text))

    def call(self, name: str, id_prefix: str = "call_") -> None:
        self.call_count += 1
        if self._parallel_calls or self.call_count == 1:
            call_id = id_prefix + "".join(random.choices(ID_LETTERS, k=24 if id_prefix else 9))
            self._events.append(ToolCallStart(self.call_count - 1, call_id, name))

    def arguments(self, text: str) -> None:
        if text and (self._parallel_calls or self.call_count == 1):
            self._events.append(ToolCallDelta(self.call_count - 1, text))
