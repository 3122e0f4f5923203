"""The one form of an answer. Every API dialect, the batch job and `polyrank.LLM` encode from it.

A choice's events begin with `Started` and end with `Finished`. The events of its text, reasoning
and tool calls are defined beside the parsers that make them.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster.text.output_events import (
    ParsedEvent,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
)
from cluster.text.tokenizer import Tokenizer
from worker.messages import Logprobs


class Echo(NamedTuple):
    """A prompt's text, and where each of its tokens begins."""

    text: str
    offsets: list[int]
    is_decoded: bool = False  # from token ids, and so without a character that the last one cuts


@dataclass(frozen=True)
class Started:
    """Sent with a choice's first token."""

    prompt: list[int]
    tokenizer: Tokenizer  # the adapter's own, for spelling tokens
    replica: str
    adapter_digest: str | None
    cached_tokens: int
    prompt_logprobs: list[Logprobs] | None  # from the prompt's second token on
    echo: Echo | None


@dataclass
class TokenDelta:
    """Sampled tokens. Their text may follow later, as when it might begin a stop string."""

    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each begins in the output's text
    logprobs: list[Logprobs] = field(default_factory=list)  # if the request asked for them


@dataclass(frozen=True)
class Finished:
    reason: Literal["stop", "length", "tool_calls"]
    matched: str | int | None  # the request's own stop string or stop token, if one ended it


@dataclass(frozen=True)
class Pooled:
    """The whole result of a pooling request's prompt."""

    values: NDArray[np.float32]  # a vector, or one for each token
    label: str | None = None  # a sequence classifier's best


Event = Started | TokenDelta | ParsedEvent | Pooled | Finished
Events = dict[int, list[Event]]  # by the index of the choice


@dataclass
class ChoiceOutput:
    """Some of one choice's events, joined: all of them for a whole answer, or a few for a chunk."""

    started: Started | None = None
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    call_starts: dict[int, ToolCallStart] = field(default_factory=dict)  # by the call's index
    call_arguments: dict[int, str] = field(default_factory=dict)  # of each call that has news
    pooled: Pooled | None = None
    finished: Finished | None = None


def collect(events: list[Event]) -> ChoiceOutput:
    output = ChoiceOutput()
    for event in events:
        match event:
            case Started():
                output.started = event
            case TokenDelta():
                output.tokens += event.tokens
                output.offsets += event.offsets
                output.logprobs += event.logprobs
            case TextDelta():
                output.text += event.text
            case ReasoningDelta():
                output.reasoning += event.text
            case ToolCallStart():
                output.call_starts[event.index], output.call_arguments[event.index] = event, ""
            case ToolCallDelta():
                so_far = output.call_arguments.get(event.index, "")
                output.call_arguments[event.index] = so_far + event.arguments
            case Pooled():
                output.pooled = event
            case Finished():
                output.finished = event
    return output
