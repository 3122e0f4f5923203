"""The base of the dialects whose answer is a list of blocks: thoughts, texts and tool calls."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from cluster.api.encoder import Encoder
from cluster.generation.events import Events, Finished, Started, TokenDelta
from cluster.generation.request import GenerationRequest
from cluster.text.output_events import ReasoningDelta, TextDelta, ToolCallDelta, ToolCallStart
from cluster.types import Json


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""  # of the tool
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEncoder(Encoder):
    """For a request with one choice. Each abstract method returns the chunks for one moment."""

    names_events = True

    def __init__(self, request: GenerationRequest) -> None:
        super().__init__(request)
        self._blocks: list[Block] = []
        self._finished: Finished | None = None

    def whole(self, events: Events) -> Json:
        self.chunks(events)
        return self._answer()

    def chunks(self, events: Events) -> list[Json]:
        chunks: list[Json] = []
        for event in events.get(0, ()):
            match event:
                case Started():
                    self._starts[0] = event
                    chunks += self._on_start()
                case TokenDelta():
                    self._generated[0] += len(event.tokens)
                case ReasoningDelta():
                    chunks += self._continue("reasoning", event.text)
                case TextDelta():
                    chunks += self._continue("text", event.text)
                case ToolCallStart():
                    chunks += self._begin(Block(len(self._blocks), "call", event.id, event.name))
                case ToolCallDelta():
                    chunks += self._continue("call", event.arguments)
                case Finished():
                    self._finished = event
                    chunks += self._close() + self._on_finish()
        return chunks

    @abstractmethod
    def _answer(self) -> Json:
        """The whole answer, as far as it has come."""

    @abstractmethod
    def _on_start(self) -> list[Json]: ...

    @abstractmethod
    def _on_open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _on_delta(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _on_close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _on_finish(self) -> list[Json]: ...

    def _continue(self, kind: Literal["reasoning", "text", "call"], text: str) -> list[Json]:
        is_open = self._blocks and self._blocks[-1].kind == kind
        chunks = [] if is_open else self._begin(Block(len(self._blocks), kind))
        self._blocks[-1].pieces.append(text)
        return chunks + self._on_delta(self._blocks[-1], text)

    def _begin(self, block: Block) -> list[Json]:
        chunks = self._close()
        self._blocks.append(block)
        return chunks + self._on_open(block)

    def _close(self) -> list[Json]:
        return self._on_close(self._blocks[-1]) if self._blocks else []
