"""One step as rank 0 broadcasts it, and what comes of it. Ranks keep the rest by seat."""

from dataclasses import dataclass, field
from typing import NamedTuple

from worker.messages import Adapter, Logprobs, SamplingParams

NOT_FINITE = -1  # in place of a token, when the logits were not finite


class AdapterLoad(NamedTuple):
    adapter: Adapter
    slot: int
    pages: list[int]


class AdapterLoadResult(NamedTuple):
    """One rank's report on a `AdapterLoad`."""

    digest: str
    error: str


class NewSequence(NamedTuple):
    """A sequence takes a seat: a row of the tables that each rank keeps on its device."""

    req_index: int
    slot: int
    tokens: list[int]
    prompt_length: int
    sampling: SamplingParams
    first_adapted: int = 0  # earlier positions run on the base model
    state_pages: tuple[int, ...] = ()


class Chunk(NamedTuple):
    """Consecutive positions of one sequence to run."""

    req_index: int
    start: int
    rows: int
    samples: bool  # whether its last row yields a token
    scored: int  # how many of its first rows report the next prompt token's log-probability


@dataclass
class SchedulerOutput:
    copies: list[tuple[list[int], list[int]]] = field(default_factory=list)  # pages from and to
    loads: list[AdapterLoad] = field(default_factory=list)
    new_sequences: list[NewSequence] = field(default_factory=list)
    page_edits: list[tuple[int, int, int]] = field(default_factory=list)  # seat, index, page
    chunks: list[Chunk] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)  # by seat. Only rank 0 needs them

    def __bool__(self) -> bool:
        return bool(
            self.copies or self.loads or self.new_sequences or self.page_edits or self.chunks
        )


@dataclass
class ModelRunnerOutput:
    """What a step computed, by seat."""

    tokens: dict[int, int] = field(default_factory=dict)
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
