"""Splitting gpt-oss's output, in the Harmony format, into reasoning, content and tool calls.

An answer is a series of messages. Each has a header that names a channel and perhaps a recipient:

    <|channel|>analysis<|message|>A thought<|end|>
    <|start|>assistant<|channel|>commentary<|message|>Words before a call<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{}<|call|>
    <|start|>assistant<|channel|>final<|message|>The answer<|return|>
"""

import re
from contextlib import suppress
from dataclasses import dataclass

from cluster.text.output_events import EventWriter, ParsedEvent
from cluster.text.output_parser import LONGEST_HEAD, MAX_MALFORMED_CALLS, partial_start
from cluster.text.thought_formats import THINK
from cluster.text.tool_arguments import JsonArguments
from cluster.text.tools import DECODER, checked_call

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
NEXT_MESSAGE = START + "assistant"

# A marker ends a message only before another message or at the end of the output. Anywhere else,
# the model is writing about the marker.
ENDINGS = tuple(end + then for end in (END, CALL, RETURN) for then in (START, CHANNEL))
_ENDER = r"<\|(?:end|call|return)\|>"
INNER_END = re.compile(_ENDER + r"(?=<\|start\|>|<\|channel\|>)")
LAST_END = re.compile(_ENDER + r"\s*+\Z")
BEFORE_HEADER = re.compile(rf"(?:\s*+{_ENDER})?(?:<\|start\|>assistant)?")
HEADER_OPENINGS = "<|", "to="
CHANNEL_NAME = re.compile(r"<\|channel\|>\s*+(\w++)")
RECIPIENT = re.compile(r"\bto=([^\s<]++)")  # after the role, or after the channel
SPACE = re.compile(r"\s*")


def is_harmony(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


def open_channel(prompt: str) -> str:
    """The channel of the message that a prompt leaves unfinished, or else ""."""
    header, is_open, body = prompt.rpartition(START)[2].partition(MESSAGE)
    channel = CHANNEL_NAME.search(header)
    return channel[1] if channel and is_open and not LAST_END.search(body) else ""


@dataclass(frozen=True)
class HarmonyFormat:
    """What `OutputFormat` is to the families that mark their output with tags."""

    channel: str = ""  # in which the output starts, if it does not start with a header
    separates_reasoning: bool = True
    tools: frozenset[str] = frozenset()  # the names of those that may be called
    parallel_calls: bool = True
    is_structured: bool = False  # a grammar shapes the final message, so nothing follows it

    markers = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN
    # Whatever stop tokens the checkpoint lists, a call ends the turn and a thought does not.
    stops, non_stops = (CALL, RETURN), (END,)

    def parser(self) -> "HarmonyParser":
        return HarmonyParser(self)


class HarmonyParser:
    """It keeps the promises of `OutputParser`, and has its interface.

    Each `_read` method consumes what it can, and returns whether it finished its part.
    """

    def __init__(self, output_format: HarmonyFormat) -> None:
        self.events, self._format = EventWriter(output_format.parallel_calls), output_format
        self._text, self._at = "", 0  # what comes before `_at` has been consumed
        self._channel = ""  # of the message whose text is being read, if one is
        self._arguments: JsonArguments | None = None  # of the call that is being streamed
        self._begun: set[bool] = set()  # whether each earlier message was a thought
        self._malformed, self._is_last, self._is_cut = 0, False, False
        if output_format.channel:
            self._begin_message(output_format.channel)

    def push(self, text: str, finish: str | None) -> list[ParsedEvent]:
        """Take more of the output. `finish` is set with its last piece."""
        self._text, self._at = self._text[self._at :] + text, 0
        self._is_last, self._is_cut = finish is not None, finish == "length"
        while self._read():
            pass
        return self.events.take()

    def _read(self) -> bool:
        if self._arguments:
            return self._read_arguments(self._arguments)
        return self._read_text() if self._channel else self._read_header()

    def _read_header(self) -> bool:
        ahead = self._text[self._at : self._at + LONGEST_HEAD]
        may_grow = len(ahead) < LONGEST_HEAD and not self._is_last
        start = _end_of(BEFORE_HEADER, ahead)
        header, is_whole, body = ahead[start:].partition(MESSAGE)
        head = ahead.lstrip()
        is_header = head.startswith(HEADER_OPENINGS)
        if is_header and is_whole:
            if (name := self._callee(header)) and not body.strip() and may_grow:
                return False  # the first letter of the arguments tells whether it is a call
            self._at += start
            self._open(header, name, has_object=body.lstrip().startswith("{"))
            return True
        if may_grow and (is_header or any(own.startswith(head) for own in HEADER_OPENINGS)):
            return False
        is_rest = self._is_last and len(ahead) < LONGEST_HEAD
        if is_rest and (not header.strip() or (is_header and self._is_cut)):
            return False
        self._at += start
        self._begin_message("commentary")  # text with no header is content
        return True

    def _callee(self, header: str) -> str | None:
        """A recipient outside `functions` counts only if it names one of the tools."""
        recipient = found[1] if (found := RECIPIENT.search(header)) else ""
        if recipient.startswith("functions.") or recipient in self._format.tools:
            return recipient.removeprefix("functions.")
        return None

    def _open(self, header: str, name: str | None, has_object: bool) -> None:
        body_at = self._at + len(header + MESSAGE)
        if not name:
            self._at = body_at
            self._begin_message(found[1] if (found := CHANNEL_NAME.search(header)) else "final")
        elif not (self._format.tools and has_object and self._open_call(name, body_at)):
            self._begin_message("commentary")  # the call is text, with its header

    def _open_call(self, name: str, body_at: int) -> bool:
        """Begin to stream a call, or take all of it if the output has ended and it is sound."""
        at = _end_of(SPACE, self._text, body_at)
        if not self._is_last:
            self.events.call(name)
            self._at, self._arguments = at, JsonArguments(is_wrapped=False)
            return True
        if self._malformed < MAX_MALFORMED_CALLS:
            with suppress(ValueError, RecursionError):
                arguments, end = DECODER.raw_decode(self._text, at)
                call, self._at = checked_call(name, arguments), end
                self.events.call(call.name)
                self.events.arguments(call.arguments)
                return True
        self._malformed += 1
        return False

    def _read_arguments(self, arguments: JsonArguments) -> bool:
        written, self._text = arguments.read(self._text[self._at :])
        self.events.arguments(written)
        self._at, self._arguments = 0, None if arguments.done else arguments
        return arguments.done

    def _begin_message(self, channel: str) -> None:
        self._channel, is_thought = channel, channel == "analysis"
        self._emit("\n" * (is_thought in self._begun))
        self._begun.add(is_thought)
        self._emit_tag(THINK.start)

    def _read_text(self) -> bool:
        text, at = self._text, self._at
        runs_to_end = self._format.is_structured and self._channel == "final"
        ending = None if runs_to_end else INNER_END.search(text, at)
        if ending:
            end, self._at = ending.span()
        elif self._is_last:
            enders = (own for own in (END, CALL, RETURN) if text.endswith(own, at))
            end, self._at = len(text) - len(next(enders, "")), len(text)
        else:
            end = self._at = at + min(partial_start(text[at:], own) for own in ENDINGS)
        self._emit(text[at:end])
        if ending or self._is_last:
            self._emit_tag(THINK.end)
            self._channel = ""
        return bool(ending)

    def _emit(self, text: str) -> None:
        is_reasoning = self._channel == "analysis" and self._format.separates_reasoning
        (self.events.reasoning if is_reasoning else self.events.content)(text)

    def _emit_tag(self, tag: str) -> None:
        """A thought left in the content gets tags that, unlike its own, the template takes back."""
        if self._channel == "analysis" and not self._format.separates_reasoning:
            self.events.content(tag)


def _end_of(pattern: re.Pattern[str], text: str, at: int = 0) -> int:
    return match.end() if (match := pattern.match(text, at)) else at
