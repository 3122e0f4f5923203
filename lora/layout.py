"""A model's geometry, declared once as shared axes.

The base loader, the adapter sharder and the caches all read these declarations, so they cannot
disagree about a width or about which rank holds a row.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

# The names of what no text passes through, in a model that also takes images or drafts tokens.
NOT_TEXT = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector|mtp)\.")


class Rule(Enum):
    """How an axis is divided among tensor-parallel ranks."""

    WHOLE = auto()  # every rank holds all of it
    SPLIT = auto()  # equal runs of whole units
    SHARE = auto()  # split, or repeat a unit when there are fewer units than ranks
    PAD = auto()  # split after padding the end


class Shard(NamedTuple):
    """One rank's place in its tensor-parallel group."""

    rank: int = 0
    size: int = 1


@dataclass(frozen=True)
class Axis:
    name: str
    units: int
    unit_width: int = 1
    rule: Rule = Rule.WHOLE

    @property
    def width(self) -> int:
        return self.units * self.unit_width

    def take(self, shard: Shard) -> range:
        """The indices that a rank holds. On a padded axis they may run past the width."""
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
        """This axis, split if it was whole."""
        return replace(self, rule=Rule.SPLIT) if self.rule is Rule.WHOLE else self


@dataclass(frozen=True)
class Module:
    """One weight matrix of the checkpoint. Its rows are its output axes, end to end."""

    name: str
    outputs: tuple[Axis, ...]
    bias: bool = False

    @property
    def width(self) -> int:
        return sum(axis.width for axis in self.outputs)

    def rows(self, shard: Shard) -> tuple[range, ...]:
        """The rows that a rank holds: one run for each output axis."""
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
    """Modules that read the same input, and so run as one matrix product."""

    input: Axis
    modules: tuple[Module, ...]
    experts: int = 1  # with more, `modules` holds each expert's in turn
    stacked: str = ""  # the name of the parameter that holds all those experts in transformers

    @property
    def groups(self) -> list[tuple[Module, ...]]:
        """Each expert's modules."""
        size = len(self.modules) // self.experts
        return [self.modules[first : first + size] for first in range(0, len(self.modules), size)]

    @property
    def partial(self) -> bool:
        """Whether each rank computes a partial sum, to be all-reduced."""
        return self.input.rule is not Rule.WHOLE


@dataclass(frozen=True)
class LoraTargets:
    """Everything in a model that an adapter may change."""

    projections: tuple[Projection, ...]
    norms: tuple[tuple[Module, ...], ...]  # each group is applied by one kernel
    vocabulary: Axis
    hidden: Axis
    tied: bool = False
    multimodal: bool = False  # its adapters may also hold tensors that no text passes through
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"

    @property
    def modules(self) -> list[Module]:
        groups = [*(projection.modules for projection in self.projections), *self.norms]
        tables = [Module(name, (self.vocabulary,)) for name in (self.embedding, self.head)]
        return [*(module for group in groups for module in group), *tables]


def text_name(name: str) -> str:
    """A tensor's name in the text model, whichever class of the family it was saved from."""
    return re.sub(r"^model\.language_model\.", "model.", name).removeprefix("language_model.")
