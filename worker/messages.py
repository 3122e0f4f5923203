"""The messages between an engine and its client. They are pickled, and need no torch."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

BLOCK_TOKENS = 16  # vLLM's block size. A page holds the KV of a multiple of this many tokens
# The share of the arena that adapters may take together, so that they cannot crowd out KV. A single
# adapter may take more.
ADAPTER_SHARE = 0.75

Finish = Literal["stop", "length", "error", "full"]  # "full": rejected because the queue was full
Phase = Literal["queue", "load", "prefill", "decode"]  # "load": of the request's adapter


@dataclass(frozen=True)
class Adapter:
    """One version of an adapter. Its folder must not change while a request uses it."""

    # Its identity in the engine: the hash of its files, and for a tenant's own adapter a slash and
    # the tenant's name. Otherwise a quick load would tell a tenant that another has the same files.
    digest: str
    folder: str  # where its PEFT files are; opened with `EngineConfig.fetch`
    pages: int
    invocation: tuple[int, ...] = ()  # activated LoRA starts at the last occurrence of these tokens
    # Keys of the adapter's saved embedding or head tensors that only repeat the base model's rows.
    copies: frozenset[str] = frozenset()
    # A mixture of adapters has (adapter, weight) parts and no folder.
    parts: tuple[tuple["Adapter", float], ...] = ()
    adapts_tower: bool = False  # whether it changes the vision tower or the projector
    image_refusal: str = ""  # unless empty, why it cannot be used with images

    @property
    def files_digest(self) -> str:
        return self.digest.partition("/")[0]


@dataclass(frozen=True)
class Image:
    """An image in a prompt. Its span runs from its first placeholder token to its last."""

    digest: str  # of `data`
    data: bytes = field(repr=False)  # the file
    start: int
    end: int
    rows: int  # of its grid of tokens
    cols: int

    @property
    def tokens(self) -> int:
        """The placeholders in its span, which may also hold tokens that mark the rows."""
        return self.rows * self.cols


@dataclass(frozen=True)
class SamplingParams:
    """A request's sampling options, modelled on vLLM's. The default is greedy decoding."""

    max_tokens: int = 16
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    suppressed: frozenset[int] = frozenset()  # tokens that are never sampled
    suppressed_first: frozenset[int] = frozenset()  # tokens that may not begin the output
    allowed: bytes = b""  # unless empty, a bitmask of the only tokens that may be sampled
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of several tokens that may not be output
    processed_logprobs: bool = (
        False  # report the distribution that is sampled from, not the model's
    )
    logprobs: int | None = None  # how many top logprobs to report with each output token
    prompt_logprobs: int | None = None  # the same for each prompt token


class PoolingParams(NamedTuple):
    """What a request gets from the final hidden states, in place of output tokens."""

    positions: range
    scored: bool = False  # whether a classifier's head is applied to each
    summed: bool = False  # whether each chunk's rows are added up


class GrammarMatcher(Protocol):
    """Tracks one sequence's position in a grammar."""

    def advance(self, tokens: Sequence[int]) -> bytes:
        """Consume new output tokens, and return the bitmask of the tokens allowed next.

        Token `t` is bit `t % 8` of byte `t // 8`. This may be slow, so it runs on a `MaskWorkers`
        thread. An exception fails the request; `OSError` means that a tokenizer could not be
        loaded.
        """

    def look_ahead(self, draft: Sequence[int]) -> list[bytes]:
        """The bitmask after each token of a draft, as far as it is allowed. It consumes nothing."""


class Constraint(Protocol):
    """The engine's interface to structured output.

    The implementation is `cluster.text.grammar.Grammar`. A request is pickled with its constraint,
    so rank 0 imports the `cluster` package when it unpickles such a request. That is an upward
    import, which import-linter cannot see. An engine that gets no constrained request runs without
    `cluster`.
    """

    def matcher(self, stop_tokens: frozenset[int]) -> GrammarMatcher:
        """A new matcher at the start of the output. It must be quick: the step loop calls this."""


@dataclass(frozen=True)
class Request:
    """One sequence to generate, or to pool."""

    id: str
    prompt: list[int]  # token ids
    adapter: Adapter | None
    sampling: SamplingParams
    priority: int = 0  # lower goes first
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    output: tuple[int, ...] = ()  # tokens that another engine generated; this engine continues them
    accepted: bool = False  # work on the response has begun, so a full queue may not reject it
    failed_over: bool = False  # moved here from another replica; used only for metrics
    constraint: Constraint | None = None
    images: tuple[Image, ...] = ()  # in the prompt's order
    pooling: PoolingParams | None = None  # if set, `sampling` has no use
    tenant: str = ""  # tenants that compete get tokens in proportion to their weights
    weight: float = 1  # the tenant's
    name: str = ""  # the adapter's name as it was asked for; used only for metrics
    traced: bool = False  # whether it gets `Progress` before its first token

    @property
    def digest(self) -> str | None:
        return self.adapter.digest if self.adapter else None

    @property
    def files_digest(self) -> str | None:
        return self.adapter.files_digest if self.adapter else None


@dataclass(frozen=True)
class AdapterAssignment:
    """The adapters that the controller wants this engine to prefetch, and to evict last."""

    adapters: tuple[Adapter, ...] = ()
    pinned: frozenset[str] = frozenset()  # digests of those to prefetch again after an eviction


@dataclass(frozen=True)
class Abort:
    """Cancels the request with this id. The engine sends no reply."""

    id: str


@dataclass(frozen=True)
class ResetPrefixCache:
    """Empties the prefix cache, and the outputs kept for drafts. Running sequences keep theirs."""


EngineInput = Request | Abort | AdapterAssignment | ResetPrefixCache


@dataclass(frozen=True)
class Ping:
    """Asks for `SchedulerStats`. The step loop itself replies, so a reply shows it is not stuck."""


class Logprobs(NamedTuple):
    """The log-probabilities at one position. Unless processed, they are the model's own."""

    logprob: float  # of the sampled token, or of the prompt's token
    rank: int  # of that token; 1 is the most likely
    top: list[tuple[int, float]]  # (token, logprob) of the most likely tokens


class Progress(NamedTuple):
    """What a request waits for now, and the seconds that it has spent outside the queue so far."""

    phase: Phase
    load_s: float = 0
    prefill_s: float = 0


class EngineCoreOutput(NamedTuple):
    """One new token of a request, unless it has `pooled` or `progress`, or ends in a failure."""

    id: str
    token: int = -1
    finish: Finish | None = None  # set on the request's last output
    logprobs: Logprobs | None = None
    # Sent with the first token. It starts at prompt position 1, since position 0 has no logprob.
    prompt_logprobs: list[Logprobs] | None = None
    cached_tokens: int = 0  # prompt tokens that hit the prefix cache
    error: str = ""
    unloadable: bool = False  # the adapter failed to load here; another replica may succeed
    unfollowable: bool = False  # the request's constraint caused the error
    queued_s: float = 0  # how long the request waited before it first ran
    pooled: Sequence[Any] = ()  # for a pooling request, its chunks' rows as NumPy matrices
    progress: Progress | None = None


class KVGroup(NamedTuple):
    """Attention layers whose KV is stored in the same pages, like vLLM's KV cache group."""

    page_tokens: int = BLOCK_TOKENS
    window: int | None = None  # the sliding window in tokens; `None` for full attention
    image_tokens: int = 0  # unless 0, an image of up to so many tokens must run in one chunk

    def pages_needed(self, tokens: int) -> int:
        """The most pages that a sequence of up to `tokens` cannot do without."""
        if self.window:  # which may begin at a page's last token
            tokens = min(tokens, self.window + self.image_tokens + self.page_tokens - 1)
        return -(-tokens // self.page_tokens)

    def first_visible(self, position: int) -> int:
        """The index of the first page that this position attends to."""
        return max(0, position + 1 - self.window) // self.page_tokens if self.window else 0


@dataclass(frozen=True)
class Capacity:
    """The size of an engine's arena and the limits that follow. Pages and bytes are per rank."""

    pages: int
    page_bytes: int
    max_model_len: int
    state_pages: int = 0  # pages of recurrent state that each sequence needs besides its KV
    adapter_slots: int = 0  # the most adapters that can be resident at once
    # What failed the self-test at start-up: kernels, whose twins now run, or "cuda_graphs".
    fallbacks: tuple[str, ...] = ()
    kv_groups: tuple[KVGroup, ...] = (KVGroup(),)
    long_rope_after: int = 0  # unless 0, a longer sequence uses LongRoPE's long frequencies
    image_refusal: str = ""  # unless empty, why images are not served
    generates: bool = True  # false if the checkpoint has no LM head

    @property
    def keeps_images_whole(self) -> bool:
        """Whether an image's tokens attend to its later ones, so that it cannot be run in parts."""
        return self.kv_groups[0].image_tokens > 0

    def sequence_pages(self, tokens: int) -> int:
        """The pages of KV and state that a sequence of so many tokens needs."""
        return self.state_pages + sum(group.pages_needed(tokens) for group in self.kv_groups)

    def room(self, adapter: Adapter | None) -> int:
        """The most tokens, prompt plus output, that one request with this adapter may have."""
        free = self.pages - (adapter.pages if adapter else 0)
        if self.sequence_pages(self.max_model_len) <= free:
            return self.max_model_len
        return bisect_right(range(1, self.max_model_len), free, key=self.sequence_pages)

    @property
    def adapter_pages(self) -> int:
        """The most pages that adapters may take together."""
        return int(self.pages * ADAPTER_SHARE)


class SpeculationCosts(NamedTuple):
    """A model of a decode step's time, in units of the time that one more row takes."""

    fixed_rows: float  # what a step takes whatever its rows, mostly to read the weights
    max_rows: int  # of a step that has drafts
    overhead: float = 0  # the share by which having any draft lengthens a step


class DraftCounts(NamedTuple):
    """Draft tokens that were run, and those of them that were accepted."""

    drafted: int = 0
    accepted: int = 0

    def plus(self, drafted: int, accepted: int) -> "DraftCounts":
        return DraftCounts(self.drafted + drafted, self.accepted + accepted)


@dataclass(frozen=True)
class SchedulerStats:
    """The scheduler's current load and its counters, as the reply to a `Ping`."""

    running: int
    waiting: int
    pages: int
    kv_pages: int  # held by running sequences, for KV and state
    adapter_pages: int
    batch_adapters: int  # distinct adapters in the last batch, counting the base model as one
    preemptions: int
    loads: int  # adapter loads started, in total
    resident: frozenset[str]  # digests of the adapters that are ready to use
    evictions: int = 0  # adapters removed from the arena, in total, including failed loads
    queued: frozenset[str] = frozenset()  # digests of the adapters with waiting sequences
    drafts: DraftCounts = field(default_factory=DraftCounts)  # in total
    adapter_drafts: Mapping[str, DraftCounts] = field(default_factory=dict)  # of recent digests
