"""The shapes of a model's weights, and how tensor parallelism (TP) shards them.

Each dimension is declared once, as an `Axis` that weights share. The base weight loader, the
adapter packer and the caches all read these declarations, so they cannot disagree about a width or
about which TP rank holds a row.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal, NamedTuple

# Matches the names of the weights of vision towers and their projectors.
VISION = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector|embed_vision)\.")
# Matches those and the other weights that the decoder does not use: audio towers, and multi-token
# prediction layers.
NOT_TEXT = re.compile(
    rf"{VISION.pattern}|(model\.)?(audio_tower|embed_audio|vision_embedder|mtp)\."
)
# `re.sub` arguments, from such a name in files to its name in the model without an LM head.
TOWER_RENAMES = (r"^model\.", ""), (r"^vision_tower\.vision_model\.", "vision_tower.")

SCORE = "score"  # A classifier's head

# What a model or an adapter is for, by vLLM's names.
Task = Literal["generate", "embed", "classify", "token_classify"]


class Rule(Enum):
    """How an axis is divided among tensor-parallel ranks."""

    WHOLE = auto()  # Replicated: every rank holds the whole axis
    SPLIT = auto()  # Every rank holds an equal, contiguous range of units
    SHARE = auto()  # Like SPLIT, but units are replicated if there are fewer than ranks (KV heads)
    PAD = auto()  # Like SPLIT, after padding the end to a multiple of the TP size (the vocabulary)


class Shard(NamedTuple):
    """A tensor-parallel rank and the size of its group."""

    rank: int = 0
    size: int = 1


@dataclass(frozen=True)
class Axis:
    """One dimension of a weight, made of units that are never split across TP ranks.

    For example, the query axis has one unit per attention head, and `unit_width` is the head size.
    `name` describes the units in error messages.
    """

    name: str
    units: int
    unit_width: int = 1
    rule: Rule = Rule.WHOLE

    @property
    def width(self) -> int:
        return self.units * self.unit_width

    def take(self, shard: Shard) -> range:
        """Return the element indices that a TP rank holds. With `Rule.PAD` they may exceed `width`.

        Raises `ValueError` if the rule cannot divide the units among `shard.size` ranks.
        """
        if self.rule is Rule.WHOLE:
            first, count = 0, self.units
        elif self.rule is Rule.SHARE and shard.size % self.units == 0:
            first, count = shard.rank * self.units // shard.size, 1
        elif self.rule is Rule.PAD or self.units % shard.size == 0:
            count = -(-self.units // shard.size)
            first = shard.rank * count
        else:
            raise ValueError(
                f"a tensor-parallel size of {shard.size} does not divide "
                f"the model's {self.units} {self.name}"
            )
        return range(first * self.unit_width, (first + count) * self.unit_width)

    def local_units(self, shard: Shard) -> int:
        return len(self.take(shard)) // self.unit_width

    def divided(self) -> "Axis":
        """Return this axis with `Rule.WHOLE` changed to `Rule.SPLIT`, for fully sharded LoRA."""
        return replace(self, rule=Rule.SPLIT) if self.rule is Rule.WHOLE else self


@dataclass(frozen=True)
class Module:
    """One weight of the checkpoint, such as a layer's `q_proj`.

    Its rows are its output axes, concatenated: a fused `qkv_proj` has three.
    """

    name: str
    outputs: tuple[Axis, ...]
    bias: bool = False

    @property
    def width(self) -> int:
        return sum(axis.width for axis in self.outputs)

    @property
    def vector_name(self) -> str:
        """The name of its tensor, if it is one of `LoraTargets.vectors`."""
        return f"{self.name}.bias" if self.bias else f"{self.name}.weight"

    def rows(self, shard: Shard) -> tuple[range, ...]:
        """Return the rows of the weight that a TP rank holds, as one range per output axis."""
        runs, offset = [], 0
        for axis in self.outputs:
            held = axis.take(shard)
            runs.append(range(offset + held.start, offset + held.stop))
            offset += axis.width
        return tuple(runs)

    def local_width(self, shard: Shard) -> int:
        return sum(map(len, self.rows(shard)))


@dataclass(frozen=True)
class Projection:
    """Modules that read the same input, and so are fused into one matrix product."""

    input: Axis
    modules: tuple[Module, ...]
    experts: int = 1  # If above 1, `modules` lists all of expert 0's modules, then expert 1's, ...
    # For experts, the name of the 3-D parameter that holds all of them in transformers.
    stacked: str = ""
    transposed: bool = False  # Whether that parameter is `[experts, in, out]`
    # Whether each head's rows multiply that head's own input, as MLA's `kv_b_proj` does once it is
    # absorbed into the queries and the output.
    absorbed: bool = False

    @property
    def groups(self) -> list[tuple[Module, ...]]:
        """The modules, grouped by expert. A dense projection has one group."""
        size = len(self.modules) // self.experts
        return [self.modules[first : first + size] for first in range(0, len(self.modules), size)]

    @property
    def row_parallel(self) -> bool:
        """Whether the projection is row-parallel: each TP rank computes a sum to be all-reduced."""
        return self.input.rule is not Rule.WHOLE


class TowerShapes(NamedTuple):
    """A vision tower and its projector, which are transformers' own modules and are not sharded."""

    tensors: Mapping[str, tuple[int, ...]]  # By name
    layers: tuple[str, ...]  # The linear and convolution layers


@dataclass(frozen=True)
class LoraTargets:
    """Everything in a model that an adapter may change."""

    projections: tuple[Projection, ...]
    # Vectors that it may replace: norms' weights, or with `Module.bias`, a convolution's bias.
    # Those of one inner tuple are applied by one kernel call.
    vectors: tuple[tuple[Module, ...], ...]
    vocabulary: Axis
    hidden: Axis
    tied: bool = False  # Whether the config ties the embedding and the LM head
    # Whether PEFT gives the head the embedding's trainable token rows. It does so for tied tables,
    # and for a model class that ties them by default, even if the checkpoint's tables differ.
    ties_token_rows: bool = False
    multimodal: bool = False  # If so, adapter tensors that match NOT_TEXT are never refused
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"
    renames: tuple[tuple[str, str], ...] = ()  # `re.sub` arguments: from names in files to ours
    unused: tuple[str, ...] = ()  # Prefixes of tensors that files may hold but the model never runs
    fixed: frozenset[str] = frozenset()  # Modules and tensors that the model runs but cannot adapt
    resizable: bool = True  # Whether an adapter may add tokens
    task: Task = "generate"  # The base model's own
    labels: int = 0  # The outputs of the base model's `SCORE`, if it has one
    tower: Callable[[], TowerShapes] | None = None  # A function, since finding the shapes is slow

    @property
    def modules(self) -> list[Module]:
        groups = [*(projection.modules for projection in self.projections), *self.vectors]
        tables = [Module(name, (self.vocabulary,)) for name in (self.embedding, self.head)]
        return [*(module for group in groups for module in group), *tables]


def text_name(name: str) -> str:
    """Convert a name saved from a multimodal class, or an older one, to the text-only class's."""
    name = re.sub(r"^(model\.language_model|backbone)\.", "model.", name)
    return name.removeprefix("language_model.")


def renamed(name: str, renames: tuple[tuple[str, str], ...]) -> str:
    for stored, own in renames:
        name = re.sub(stored, own, name)
    return name
