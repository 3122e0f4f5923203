"""Splitting a chat model's text into reasoning, content and tool calls, in pieces of any size."""

import re
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from cluster.text.output_events import EventWriter, ParsedEvent
from cluster.text.thought_formats import THINK, ThoughtFormat
from cluster.text.tool_arguments import ArgumentReader
from cluster.text.tools import CallReader

MAX_MALFORMED_CALLS = 16  # after that the rest is text, since each attempt may read all of it
LONGEST_HEAD = 1024  # characters before a call's arguments, beyond which the call is not streamed

# Whether the output is not searched for reasoning, may open with it, or starts inside it.
Thinking = Literal["never", "maybe", "begun"]


@dataclass(frozen=True)
class OutputFormat:
    """What an answer may hold beside plain text."""

    thinking: Thinking = "never"
    calls: CallReader | None = None
    parallel_calls: bool = True  # if not, calls after the first are dropped
    is_structured: bool = False  # a grammar shapes it, so reasoning can only come first
    thought: ThoughtFormat | None = None  # the model's own, even if `thinking` is "never"

    stops = non_stops = tuple[str, ...]()  # the checkpoint's stop tokens need no change

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that the parser needs to see, even where they are special tokens."""
        tags = self.thought.markers if self.thought else ()
        return tags + (self.calls.form.markers if self.calls else ())

    def parser(self) -> "OutputParser":
        return OutputParser(self)


class OutputParser:
    """A state machine. Each stage consumes what it can of the held text, or picks the next stage.

    A tool call is passed on from the moment that its name is read, and cannot be taken back. What
    is still held when the output ends is parsed as a whole, and a malformed call in it is text.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        self.events = EventWriter(output_format.parallel_calls)
        self._format, self._calls = output_format, output_format.calls
        self._tags = output_format.thought or THINK
        first = {"never": self._begin, "maybe": self._await_thought, "begun": self._read_thought}
        self._stage = first[output_format.thinking]
        self._call_marker = (self._calls.form.opening,) if self._calls else ()
        self._openings = self._calls.form.openings if self._calls else ()  # these interrupt content
        if output_format.is_structured:  # its JSON may look like a call that has no marker
            self._openings = self._call_marker
        elif output_format.thinking != "never":
            self._openings += (self._tags.start,)
        self._held = ""  # text that is not yet passed on
        self._unread: list[str] = []  # pieces that follow it, and that no stage has seen
        self._content: list[str] = []  # what was passed on as content, since the last call
        self._arguments: ArgumentReader | None = None  # of the call that is being streamed
        self._after_call = self._is_last = self._is_cut = False

    def push(self, text: str, finish: str | None) -> list[ParsedEvent]:
        """Take more of the output. `finish` is set with its last piece."""
        self._unread.append(text)
        if finish is None and self._changes_nothing(text):
            return []
        self._held, self._unread = self._held + "".join(self._unread), []
        self._is_last, self._is_cut = finish is not None, finish == "length"
        stage = None
        while stage != self._stage:
            (stage := self._stage)()
        if self._is_last:
            del self._stage  # a bound method is a reference cycle, which would delay freeing
        return self.events.take()

    def _changes_nothing(self, text: str) -> bool:
        """Whether the stage would only read all the held text again, and go on waiting."""
        if self._stage in (self._await_thought, self._await_enclosed_answer, self._begin):
            return text.isspace() and len(self._held) > LONGEST_HEAD
        return self._stage == self._await_end

    # Stages of a leading thought

    def _await_thought(self) -> None:
        head = self._held.lstrip()
        if head.startswith(self._tags.start):
            self._held, self._stage = head.removeprefix(self._tags.start), self._read_thought
        elif self._is_last or not self._tags.start.startswith(head):
            self._stage = self._begin

    def _read_thought(self) -> None:
        self.events.reasoning(self._take_until(self._tags.end, *self._call_marker))
        if self._held.startswith((self._tags.end, *self._call_marker)):
            self._stage = self._end_thought

    def _end_thought(self) -> None:
        """A call in a thought is a draft if the thought is closed later, and otherwise real."""
        draft, closing, rest = self._held.partition(self._tags.end)
        if closing:
            self.events.reasoning(draft)
            self._held, self._stage = rest, self._skip_newlines
        elif self._is_last:
            at = self._call_in_thought(self._held)
            self.events.reasoning(self._held[:at])
            self._held, self._stage = self._held[at:], self._await_call

    def _skip_newlines(self) -> None:
        self._held = self._held.lstrip("\n")
        if self._held:
            is_enclosed = self._tags.answer_tags and not self._format.is_structured
            self._stage = self._await_enclosed_answer if is_enclosed else self._begin

    def _await_enclosed_answer(self) -> None:
        head, opening = self._held.lstrip(), self._tags.answer_tags[0]
        if head.startswith(opening):
            self._held, self._stage = head.removeprefix(opening), self._read_enclosed_answer
        elif self._is_last or not opening.startswith(head):
            self._stage = self._begin

    def _read_enclosed_answer(self) -> None:
        self._emit_content(self._take_until(closing := self._tags.answer_tags[1]))
        if self._held.startswith(closing):
            self._held, self._stage = self._held.removeprefix(closing), self._read_content

    # Stages of the answer

    def _begin(self) -> None:
        """White space before a first call is not content, so it waits for what follows it."""
        head, form = self._held.lstrip(), self._calls and self._calls.form
        if form and (head.startswith(form.opening) or (form.bare and head.startswith("{"))):
            self._stage = self._await_call
        elif not form or self._is_last or not form.opening.startswith(head):
            self._stage = self._read_content

    def _read_content(self) -> None:
        self._emit_content(self._take_until(*self._openings))
        if self._held.startswith(self._openings):
            self._stage = self._await_call

    def _await_call(self) -> None:
        """Hold the text until a call's name is read, or else until the output ends."""
        if self._is_last or not self._calls or self._is_in_thought():
            self._stage = self._await_end
        elif call := self._calls.open(self._held.lstrip(), self._after_call):
            self._emit_call(call.name)
            self._held, self._arguments = call.rest, call.arguments
            self._stage = self._read_arguments
        elif self._after_call and (words := self._calls.words_after_call(self._held)):
            self._held, self._after_call, self._stage = words, False, self._read_content
        elif len(self._held) > LONGEST_HEAD:  # each attempt may read all of it
            self._stage = self._await_end

    def _is_in_thought(self) -> bool:
        """Inside a thought that is left in the content, a call may be a draft."""
        content, self._content = "".join(self._content), []
        return content.rfind(self._tags.start) > content.rfind(self._tags.end)

    def _read_arguments(self) -> None:
        assert self._arguments is not None
        written, self._held = self._arguments.read(self._held)
        self.events.arguments(written)
        if self._arguments.done:
            self._after_call, self._stage = True, self._await_call

    # Once the output has ended

    def _await_end(self) -> None:
        if self._is_last:
            self._parse_rest()

    def _parse_rest(self) -> None:
        """Calls, thoughts and content, in any order."""
        if self._after_call:
            self._take_calls(self._held)
        malformed = 0
        while self._held and malformed < MAX_MALFORMED_CALLS:
            head = self._held.lstrip()
            if not (self._take_thought(head) or self._take_calls(head)):
                malformed += head.startswith(self._openings)
                self._emit_content(self._take(len(self._held) - len(head) + 1))
                self._emit_content(self._take_until(*self._openings))
        self._emit_content(self._held)

    def _take_thought(self, head: str) -> bool:
        """Consume a thought at the start of `head`, if it is closed or a call ends it."""
        if not (self._tags.start in self._openings and head.startswith(self._tags.start)):
            return False
        thought, closing, rest = head.removeprefix(self._tags.start).partition(self._tags.end)
        if not closing:
            if (at := self._call_in_thought(thought)) == len(thought):
                return False
            thought, rest = thought[:at], thought[at:]
        self.events.reasoning(thought)
        self._held = rest.lstrip("\n")
        return True

    def _take_calls(self, head: str) -> bool:
        """Consume the calls at the start of `head`, if there are any."""
        after_call, self._after_call = self._after_call, False
        calls, rest = self._calls.read(head, after_call) if self._calls else ([], head)
        if calls and self._tags.end in rest.partition(self._tags.start)[0]:
            # They are drafts, in a thought that was not split off or that had no opening tag.
            after_thought = rest.partition(self._tags.end)[2]
            self._emit_content(self._take(len(self._held) - len(after_thought)))
        elif calls or after_call:
            for call in calls:
                self._emit_call(call.name)
                self.events.arguments(call.arguments)
            self._held = rest
        return bool(calls)

    def _call_in_thought(self, thought: str) -> int:
        """Where a call ends an unclosed thought, or else the thought's length.

        If the output was cut short, the thought might have gone on, so no call counts.
        """
        if self._calls and not self._is_cut:
            openings = re.finditer(re.escape(self._calls.form.opening), thought)
            for opening in islice(openings, MAX_MALFORMED_CALLS):
                if self._calls.read(thought[opening.start() :])[0]:
                    return opening.start()
        return len(thought)

    def _take_until(self, *markers: str) -> str:
        """Consume the text before the first marker, or before what may yet become one."""
        starts = [at for marker in markers if (at := self._held.find(marker)) >= 0]
        if not (starts or self._is_last):
            starts = [partial_start(self._held, marker) for marker in markers]
        return self._take(min(starts, default=len(self._held)))

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _emit_content(self, text: str) -> None:
        self._content.append(text)
        self.events.content(text)

    def _emit_call(self, name: str) -> None:
        assert self._calls is not None
        self.events.call(name, self._calls.form.id_prefix)


def partial_start(text: str, marker: str) -> int:
    """Where the end of a text may be the start of a marker, or else the text's length."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((at for at in starts if marker.startswith(text[at:])), len(text))
