"""What an engine and its client say to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

PAGE_TOKENS = 16
ADAPTER_SHARE = 0.75  # of the arena, so that they cannot crowd out KV. A lone one may take more

Finish = Literal["stop", "length", "error", "full"]  # "full": the queue had no room for it


@dataclass(frozen=True)
class Adapter:
    """One version of an adapter. Its folder must not change while a request holds it."""

    digest: str
    folder: str
    pages: int
    invocation: tuple[int, ...] = ()  # activated LoRA starts at the last occurrence of these tokens
    copies: frozenset[str] = frozenset()  # keys of tables that only repeat the base's rows
    parts: tuple[tuple["Adapter", float], ...] = ()  # a mixture has these, weighted, and no folder


@dataclass(frozen=True)
class SamplingParams:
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
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: int | None = None


class GrammarMatcher(Protocol):
    def after(self, tokens: Sequence[int]) -> bytes:
        """Take more output, and give a bit for each token that may follow. It may be slow."""


class Constraint(Protocol):
    """Structured output, as far as the engine knows it.

    A request is pickled with its constraint. So rank 0 imports the implementation, which is
    `cluster.text.grammar.Grammar`, only when such a request arrives. No other code in `worker`
    depends on `cluster`.
    """

    def matcher(self, stop_tokens: frozenset[int]) -> GrammarMatcher:
        """At the start of the output. This must be quick."""


@dataclass(frozen=True)
class Request:
    """One sequence to generate."""

    id: str
    prompt: list[int]
    adapter: Adapter | None
    sampling: SamplingParams
    priority: int = 0  # lower goes first
    cache_salt: str = ""
    output: tuple[int, ...] = ()  # that another engine made, and from which this one goes on
    accepted: bool = False  # work on its answer has begun, so a full queue may not turn it away
    failed_over: bool = False
    constraint: Constraint | None = None

    @property
    def digest(self) -> str | None:
        return self.adapter.digest if self.adapter else None


@dataclass(frozen=True)
class AdapterAssignment:
    """The adapters to load ahead of their requests, and to evict last."""

    adapters: tuple[Adapter, ...] = ()
    pinned: frozenset[str] = frozenset()  # digests among them that are loaded again if evicted


@dataclass(frozen=True)
class Abort:
    id: str


@dataclass(frozen=True)
class Ping:
    """Asks for `SchedulerStats`. The step loop itself answers, which shows that it is turning."""


class Logprobs(NamedTuple):
    """The model's own view of one position, before temperature and penalties."""

    logprob: float
    rank: int
    top: list[tuple[int, float]]


class EngineCoreOutput(NamedTuple):
    """One more token of a request, or with `error`, the reason why there will be none."""

    id: str
    token: int = -1
    finish: Finish | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # with the first token; from position 1 on
    cached_tokens: int = 0
    error: str = ""
    unloadable: bool = False  # the error was in loading the adapter, which may work elsewhere
    unfollowable: bool = False  # the error lies in the request's constraint


@dataclass(frozen=True)
class Capacity:
    pages: int
    page_bytes: int
    max_model_len: int
    state_pages: int = 0  # that each sequence needs beside its KV
    adapter_slots: int = 0

    def room(self, adapter: Adapter | None) -> int:
        """The most tokens, prompt and output together, that fit beside an adapter."""
        free = self.pages - self.state_pages - (adapter.pages if adapter else 0)
        return min(self.max_model_len, free * PAGE_TOKENS)

    @property
    def adapter_pages(self) -> int:
        return int(self.pages * ADAPTER_SHARE)


@dataclass(frozen=True)
class SchedulerStats:
    running: int
    waiting: int
    pages: int
    kv_pages: int  # held by running sequences, for KV and state
    adapter_pages: int
    batch_adapters: int  # distinct adapters in the last step, with the base as one
    preemptions: int
    loads: int  # of adapters into the arena, since the start
    resident: frozenset[str]  # digests that are ready to use
    evictions: int = 0
    queued: frozenset[str] = frozenset()  # digests with sequences in the queue
