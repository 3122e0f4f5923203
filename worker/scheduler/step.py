"""The messages between the scheduler and the model runners: a step's plan and its results.

A plan carries only what changed. Each rank keeps the rest in its `InputBatch`, by `req_index`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from worker.messages import Adapter, Image, Logprobs, PoolingParams, SamplingParams
from worker.scheduler.encoder_cache import EncodedImage

NOT_FINITE = -1  # reported in place of a token when the logits were not finite


class AdapterLoad(NamedTuple):
    """Tells every rank to load an adapter into this directory slot and these arena pages."""

    adapter: Adapter
    slot: int
    pages: list[int]


class AdapterLoadResult(NamedTuple):
    """One rank's report that it has finished an `AdapterLoad`."""

    digest: str
    error: str  # empty on success


class NewSequence(NamedTuple):
    """A sequence that starts or resumes, and takes row `req_index` of each rank's `InputBatch`."""

    req_index: int
    slot: int
    tokens: list[int]  # the prompt and any output so far
    prompt_length: int
    sampling: SamplingParams
    first_adapted: int = 0  # earlier positions run on the base model
    state_pages: tuple[int, ...] = ()  # the pages that hold its recurrent state
    rope_offset: int = 0  # the row of position 0 in the RoPE tables
    images: tuple[Image, ...] = ()  # without their files
    pooling: PoolingParams | None = None


class Chunk(NamedTuple):
    """The consecutive positions of one sequence that a step runs: a prefill chunk or a decode."""

    req_index: int
    start: int  # the first position
    rows: int  # the number of positions; each is one row of the batch
    samples: bool  # whether a token is sampled from the last row
    logprob_rows: int  # how many leading rows report the logprob of the next prompt token
    pools: bool = False  # whether its sequence is a pooling request
    # The tokens of all its rows but the first, if they are a draft. Every row is then sampled from.
    draft: tuple[int, ...] = ()


@dataclass
class SchedulerOutput:
    """The plan of one step, which rank 0 broadcasts. It is falsy if there is nothing to do."""

    # (source pages, target pages) copies that save or restore snapshots of recurrent state.
    copies: list[tuple[list[int], list[int]]] = field(default_factory=list)
    loads: list[AdapterLoad] = field(default_factory=list)
    new_sequences: list[NewSequence] = field(default_factory=list)
    # New page table entries, as (KV group, req_index, index in the page table, page).
    page_edits: list[tuple[int, int, int, int]] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    # The rest is not broadcast, since only rank 0 samples and has the vision tower.
    # Grammar bitmasks by req_index: for the next token, and then for that after each draft token.
    masks: dict[int, list[bytes]] = field(default_factory=dict)
    # The features of the images in the chunks, by req_index and the image's first position.
    features: dict[tuple[int, int], Any] = field(default_factory=dict)
    to_encode: list[EncodedImage] = field(default_factory=list)

    @property
    def has_drafts(self) -> bool:
        return any(chunk.draft for chunk in self.chunks)

    def __bool__(self) -> bool:
        return bool(
            self.copies or self.loads or self.new_sequences or self.page_edits or self.chunks
        )


@dataclass
class ModelRunnerOutput:
    """The results of one step, keyed by `req_index`."""

    tokens: dict[int, int] = field(default_factory=dict)
    logprobs: dict[int, Logprobs | None] = field(default_factory=dict)
    # The token that was sampled after each token of a draft, with any logprobs.
    after_draft: dict[int, list[tuple[int, Logprobs | None]]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    pooled: dict[int, Any] = field(default_factory=dict)  # `None` if the values are not finite
