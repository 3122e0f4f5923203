"""The base class of each dialect's encoder, which turns events into its JSON."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from cluster.api.errors import describe
from cluster.generation.events import ChoiceOutput, Events, Started, collect
from cluster.generation.request import GenerationRequest
from cluster.types import Json


class Encoder(ABC):
    """For one request. It gets either one call of `whole`, or `chunks` for each batch of events."""

    # Whether a stream names each event by its chunk's `type`. Otherwise it ends with `[DONE]`.
    names_events = False

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        # What the events so far have told of each choice:
        self._starts: dict[int, Started] = {}
        self._generated: Counter[int] = Counter()

    @abstractmethod
    def whole(self, events: Events) -> Any:
        """The response to a request that is not a stream."""

    @abstractmethod
    def chunks(self, events: Events) -> list[Json]: ...

    def last_chunks(self) -> list[Json]:
        """What ends a stream that did not fail."""
        return []

    def error_chunk(self, error: Exception) -> Json:
        """What ends a stream that failed after its status line was sent."""
        return describe(error)[1]

    def _collect(self, events: Events) -> dict[int, ChoiceOutput]:
        outputs = {index: collect(events[index]) for index in sorted(events)}
        for index, output in outputs.items():
            self._generated[index] += len(output.tokens)
            if output.started:
                self._starts[index] = output.started
        return outputs
