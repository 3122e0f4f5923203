"""The one form of a request. Every API dialect, the batch job and `polyrank.LLM` decode to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from cluster.tenants import NO_TENANT, Tenant
from cluster.text.chat import Conversation
from cluster.text.tools import Tool

Prompt = str | list[int] | Conversation


class StructuredOutput(NamedTuple):
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a JSON schema, a regex, a list of texts, or a GBNF or Lark grammar


PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]


class Pooling(NamedTuple):
    """Asks for vectors in place of text. `None` leaves a field to the model or the adapter."""

    task: PoolingTask | None = None
    use_activation: bool | None = None  # of a classifier: softmax or sigmoid
    normalize: bool | None = None  # an embedding
    dimensions: int | None = None  # an embedding is cut to so many before it is normalized


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """It has `n` choices for each prompt. The decoder has checked each value's range."""

    id: str
    prompts: Sequence[Prompt]
    n: int = 1
    stream: bool = False  # whether events are wanted as they happen, or all at the end
    add_special_tokens: bool = True  # to a prompt that is text
    truncate_prompt_tokens: int | None = None  # the most to keep; -1 is all that fit
    truncation_side: Literal["left", "right"] = "left"  # where they are cut off
    pooling: Pooling | None = None  # if set, the fields of sampling and of the answer have no use

    # Which adapter answers
    model: str  # the base model's name, or an adapter's
    lora_paths: Sequence[str | None] | None = None  # an adapter's name for each prompt
    mixture: Sequence[tuple[str, float]] = ()  # adapters' names and scales

    # Sampling. `None` leaves a field to `generation_config.json`, if `use_model_defaults` is set.
    use_model_defaults: bool = True
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    seed: int | None = None

    # When to stop
    max_tokens: int | None = None  # it is an error if so many do not fit
    default_max_tokens: int | None = None  # the dialect's default, which gives way to the room left
    min_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    # The form of the answer
    structured_output: StructuredOutput | None = None
    tools: Sequence[Tool] = ()  # that may be called; a conversation may show the model more
    requires_tool_call: bool = False
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True

    # What is reported
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to give beside each token
    prompt_logprobs: int | None = None
    echo: bool = False
    return_token_ids: bool = False

    # Scheduling
    priority: int = 0  # lower goes first
    tenant: Tenant = NO_TENANT  # whose adapters, share and limits it has
    cache_scope: str = ""  # requests share cached prefixes only with the same scope and salt
    cache_salt: str = ""

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar decides which tokens may be sampled."""
        has_strict_tool = any(tool.strict for tool in self.tools)
        return bool(self.structured_output or self.requires_tool_call or has_strict_tool)
