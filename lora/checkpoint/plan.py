"""`LoadPlan`: what a validated adapter changes in each module of a model.

Every supported PEFT option reduces to the few fields of `ModuleUpdate`. A plan refers to tensors by
their keys in the adapter's weights file, and holds no tensor values.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lora.layout import Task


class Factor(NamedTuple):
    """Where to find an A or B matrix: a whole tensor, or one expert's slice of a stacked tensor."""

    key: str
    rows: slice = slice(None)
    cols: slice = slice(None)
    transposed: bool = False  # Whether to transpose the tensor before taking `rows` and `cols`


class LowRank(NamedTuple):
    """The LoRA update `scale * B @ A`, where A is `[rank, inputs]` and B is `[outputs, rank]`."""

    a: Factor
    b: Factor
    rank: int
    scale: float


@dataclass
class ModuleUpdate:
    """What an adapter changes in one module. Each string is a key in the adapter's weights file."""

    low_rank: LowRank | None = None
    magnitude: str | None = None  # DoRA's magnitude vector, applied as a scale on the output
    lora_bias: str | None = None  # The bias of `lora_B`
    vector: str | None = None  # Replaces a projection's bias, or a norm's weight
    # The remaining fields apply only to the embedding and the LM head.
    table: str | None = None  # Replaces the whole weight matrix
    table_rows: range = range(0)  # The rows of `table` that may differ from the base model's
    token_rows: str | None = None  # Replaces the rows of `tokens`
    tokens: tuple[int, ...] = ()  # PEFT's `trainable_token_indices`

    @property
    def affine(self) -> bool:
        """Whether the module's output needs an elementwise scale or shift."""
        return bool(self.magnitude or self.lora_bias or self.vector)

    @property
    def replaced_tokens(self) -> list[int]:
        """The sorted ids of the tokens whose rows come from the adapter, not the base model."""
        return sorted({*self.table_rows, *self.tokens})


class Head(NamedTuple):
    """A classifier's linear head: the keys of its tensors, and the number of its outputs."""

    weight: str
    bias: str | None
    labels: int


@dataclass(frozen=True)
class TowerPlan:
    """What an adapter changes in the vision tower and the projector."""

    updates: Mapping[str, ModuleUpdate]  # By layer: its LoRA, with any DoRA magnitude and LoRA bias
    saved: Mapping[str, str]  # By a tensor's name in the tower: the key of its replacement
    # Unless empty, why these cannot be applied. The adapter is then served only for text.
    refusal: str = ""


@dataclass(frozen=True)
class LoadPlan:
    """A validated adapter. A served one comes from `bind` (files) or `mixed_plan` (plans)."""

    updates: Mapping[str, ModuleUpdate]  # By module name; unchanged modules are left out
    vocabulary: int  # The adapter's vocabulary size, which may differ from the base model's
    # For activated LoRA (aLoRA): the adapter applies from the last occurrence of these tokens.
    invocation: tuple[int, ...] = ()
    inert: list[str] = field(default_factory=list)  # Ignored keys, which cannot affect text output
    base_model: str = ""  # `base_model_name_or_path` in adapter_config.json
    notices: tuple[str, ...] = ()  # Warnings for the user that do not prevent serving the adapter
    tower: TowerPlan | None = None
    task: Task = "generate"
    head: Head | None = None  # A classifier that has none uses the base model's
