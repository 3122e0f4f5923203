"""Cutting stacked factors, which hold all of a layer's experts, into one pair for each expert.

Trainers have stacked them in several ways, some with equal shapes. A file's layout is therefore
read from what its writer recorded, and a file that leaves it in doubt is refused.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from lora.checkpoint.bind.claims import TensorClaims
from lora.checkpoint.config import UNSLOTH_MARKER, UNSLOTH_RECORD, AdapterConfig
from lora.checkpoint.plan import Factor, LowRank
from lora.layout import Projection

FIRST_UNTRANSPOSED_PEFT = (0, 19, 1)  # earlier ones factored each expert's transposed update
INTERLEAVED, IN_BLOCKS = "rank_major", "grouped_by_expert"  # Unsloth's names for B's column orders


def bind_stacked(claims: TensorClaims, projections: Sequence[Projection]) -> dict[str, LowRank]:
    """The pairs, by the name of each expert's module."""
    selects = claims.config.selects_parameter
    chosen = [p for p in projections if p.stacked and selects(claims.path(p.stacked))]
    stacks = {
        block + ".base_layer" * depth: projection
        for block, group in groupby(chosen, key=lambda p: p.stacked.rpartition(".")[0])
        # PEFT wraps the block once for each parameter, so the first lies deepest.
        for depth, projection in enumerate(reversed(list(group)))
    }
    for name in claims.config.unknown_fields if stacks else ():
        if "layout" in name.lower():
            claims.refuse(
                f"the unknown field {name!r:.80} may give the order of the stacked experts, which "
                "their shapes cannot show"
            )
    transposed, pairs = _are_transposed(claims, stacks), dict[str, LowRank]()
    for holder, projection in stacks.items():
        pairs |= _unstack(claims, holder, projection, transposed)
    return pairs


def _widths(projection: Projection) -> tuple[int, int]:
    """One expert's outputs and inputs."""
    return sum(module.width for module in projection.groups[0]), projection.input.width


def _are_transposed(claims: TensorClaims, stacks: Mapping[str, Projection]) -> bool:
    """A factor's shape tells, unless the expert's matrix is square. Then PEFT's version must."""
    config, by_shape, squares = claims.config, set[bool](), []
    for holder, projection in stacks.items():
        (outputs, inputs), a = _widths(projection), claims.peek(holder, "lora_A.weight")
        if a and outputs == inputs:
            squares.append(holder)
        elif a and a.shape[1:] in ((outputs,), (inputs,)):
            by_shape.add(a.shape[1] == outputs)
    version = config.written_by
    is_dated = version and not (version == FIRST_UNTRANSPOSED_PEFT and "dev" in config.peft_version)
    by_version = {version < FIRST_UNTRANSPOSED_PEFT} if is_dated else set()
    if not squares:  # only an old PEFT explains swapped widths; otherwise they are a wrong shape
        return by_shape == {True} and by_version != {False}
    if len(evidence := by_shape | by_version) != 1:
        claims.refuse(
            f"{squares[0]} is square, PEFT before 0.19.1 stored it transposed, and peft_version "
            f"{config.peft_version!r:.20} does not settle which this file has; set it to the "
            "version that trained the adapter"
        )
    return evidence == {True}


def _b_layout(claims: TensorClaims, parameter: str) -> Any:
    """The order of B's columns for one parameter, such as `down_proj`."""
    config = claims.config
    record = _unsloth_record(config)
    if (a_layout := record.get("lora_A_layout", IN_BLOCKS)) != IN_BLOCKS:
        claims.refuse(f"lora_A_layout is {a_layout!r:.80}, expected {IN_BLOCKS}")
    own = _mapping(_mapping(record.get("parameters")).get(parameter))
    markers = (place.get(UNSLOTH_MARKER) for place in (own, record, config.notes))
    layout = next(filter(None, markers), None)
    if layout is None and _mapping(config.notes.get("auto_mapping")).get("unsloth_fixed"):
        claims.notice(
            "its stacked experts are read in PEFT's order, but Unsloth before 2026.9.6 trained "
            f'them in another; if that wrote it, add "{UNSLOTH_MARKER}": "{IN_BLOCKS}" to '
            "adapter_config.json"
        )
    if layout not in (None, INTERLEAVED, IN_BLOCKS):
        claims.refuse(f"{UNSLOTH_MARKER} is {layout!r:.80}, expected {INTERLEAVED} or {IN_BLOCKS}")
    return layout


def _unsloth_record(config: AdapterConfig) -> Mapping[str, Any]:
    copy = _mapping(config.notes.get("auto_mapping")).get(UNSLOTH_RECORD)
    return _mapping(config.notes.get(UNSLOTH_RECORD) or copy)


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _unstack(
    claims: TensorClaims, holder: str, projection: Projection, transposed: bool
) -> dict[str, LowRank]:
    """A holds the experts in blocks of rows. B's columns are interleaved, or in blocks too."""
    experts, path = projection.experts, claims.path(projection.stacked)
    in_blocks = _b_layout(claims, path.rpartition(".")[2]) == IN_BLOCKS
    outputs, inputs = _widths(projection)[:: -1 if transposed else 1]
    stacked = claims.pair(holder, path, True, outputs, inputs, experts, b_by_copy=in_blocks)
    if stacked is None:
        return {}
    pairs, rank = {}, stacked.rank
    for expert, modules in enumerate(projection.groups):
        block = slice(expert * rank, (expert + 1) * rank)
        columns = block if in_blocks else slice(expert, None, experts)
        a, b = Factor(stacked.a.key, rows=block), Factor(stacked.b.key, cols=columns)
        if transposed:  # the update is (B @ A).T, which is A.T @ B.T
            a, b = (
                Factor(b.key, rows=columns, transposed=True),
                Factor(a.key, cols=block, transposed=True),
            )
        row = 0
        for module in modules:
            own_rows = b._replace(rows=slice(row, row + module.width))
            pairs[module.name] = stacked._replace(a=a, b=own_rows)
            row += module.width
    return pairs
