"""What an adapter does to a model. Every PEFT option lowers to these few terms of a module."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Factor(NamedTuple):
    """A matrix in the adapter's file: a tensor, or one expert's part of a stacked one."""

    key: str
    rows: slice = slice(None)
    cols: slice = slice(None)
    transposed: bool = False  # before `rows` and `cols` are taken


class LowRank(NamedTuple):
    """The update `scale * B @ A`."""

    a: Factor
    b: Factor
    rank: int
    scale: float


@dataclass
class ModuleUpdate:
    """The strings are keys in the adapter's file."""

    low_rank: LowRank | None = None
    magnitude: str | None = None  # DoRA's, which becomes a scale on the output
    lora_bias: str | None = None
    vector: str | None = None  # replaces a projection's bias, or a norm's weight
    # For the embedding and the head:
    table: str | None = None  # replaces the whole matrix
    table_rows: range = range(0)  # those of its rows that may differ from the base's
    token_rows: str | None = None  # replaces the rows of `tokens`
    tokens: tuple[int, ...] = ()

    @property
    def affine(self) -> bool:
        """Whether the output is scaled or shifted."""
        return bool(self.magnitude or self.lora_bias or self.vector)

    @property
    def replaced_tokens(self) -> list[int]:
        return sorted({*self.table_rows, *self.tokens})


@dataclass(frozen=True)
class LoadPlan:
    """Only `bind` makes one from an adapter's files, and `mixed_plan` from other plans."""

    updates: Mapping[str, ModuleUpdate]  # by module
    vocabulary: int
    invocation: tuple[int, ...] = ()  # activated LoRA starts at the last occurrence of these tokens
    inert: list[str] = field(default_factory=list)  # keys that cannot affect text
    base_model: str = ""  # as `adapter_config.json` names it
    notices: tuple[str, ...] = ()  # what the adapter's owner should know, though it is served
