"""Binding MoE adapters whose A and B each stack all the experts of a layer.

PEFT's `target_parameters` saves such tensors, and this module slices them into one pair per expert.
Trainers have used several layouts, some with identical shapes. So the layout is read from what the
trainer recorded in the config, and a file that leaves it ambiguous is refused.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from lora.checkpoint.bind.claims import TensorClaims
from lora.checkpoint.config import UNSLOTH_MARKER, UNSLOTH_RECORD, AdapterConfig
from lora.checkpoint.plan import Factor, LowRank
from lora.layout import Projection

# Before this PEFT version, `B @ A` was the transpose of each expert's update.
FIRST_UNTRANSPOSED_PEFT = (0, 19, 1)
# For a parameter that is `[experts, in, out]`, as in gpt-oss, that was so only in this version.
ONLY_TRANSPOSED_PEFT = (0, 19, 0)
# Unsloth's names for the order of B's columns. Interleaved, which is PEFT's order, gives expert `e`
# the columns `e::experts`. In blocks, each expert has `rank` adjacent columns.
INTERLEAVED, IN_BLOCKS = "rank_major", "grouped_by_expert"


def bind_stacked(claims: TensorClaims, projections: Sequence[Projection]) -> dict[str, LowRank]:
    """Claim the stacked tensors, and return the A and B of each expert's modules by module name."""
    selects = claims.config.selects_parameter
    chosen = [p for p in projections if p.stacked and selects(claims.path(p.stacked))]
    stacks = {
        block + ".base_layer" * depth: projection
        for block, group in groupby(chosen, key=lambda p: p.stacked.rpartition(".")[0])
        # PEFT wraps the experts module once per targeted parameter, and each later wrapper adds
        # `.base_layer` to the earlier ones' keys. So the first parameter is nested deepest.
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
    """Return one expert's output width and input width."""
    return sum(module.width for module in projection.groups[0]), projection.input.width


def _are_transposed(claims: TensorClaims, stacks: Mapping[str, Projection]) -> bool:
    """Return whether the file uses the transposed layout of PEFT before 0.19.1.

    A's shape shows the layout, unless the expert's weight is square. Then the other stacked tensors
    and `peft_version` must point to exactly one layout, or the adapter is refused.
    """
    config, by_shape, squares = claims.config, set[bool](), []
    for holder, projection in stacks.items():
        (outputs, inputs), a = _widths(projection), claims.peek(holder, "lora_A.weight")
        if a and outputs == inputs:
            squares.append(holder)
        elif a and a.shape[1:] in ((outputs,), (inputs,)):
            by_shape.add(a.shape[1] == outputs)
    by_version = _transposed_by_version(config, any(own.transposed for own in stacks.values()))
    # Swapped widths from a PEFT known to be newer are a shape error, not the old layout.
    if not squares:
        return by_shape == {True} and by_version != {False}
    if len(evidence := by_shape | by_version) != 1:
        claims.refuse(
            f"{squares[0]} is square, some PEFT releases stored it transposed, and peft_version "
            f"{config.peft_version!r:.20} does not settle which this file has; set it to the "
            "version that trained the adapter"
        )
    return evidence == {True}


def _transposed_by_version(config: AdapterConfig, is_in_out: bool) -> set[bool]:
    """Return what `peft_version` says of the layout. A development version may have either."""
    version = config.peft_version_tuple
    last_certain = (0, 18, 1) if is_in_out else ONLY_TRANSPOSED_PEFT
    is_between = last_certain < version <= FIRST_UNTRANSPOSED_PEFT
    if not version or (is_between and "dev" in config.peft_version):
        return set()
    return {version == ONLY_TRANSPOSED_PEFT if is_in_out else version < FIRST_UNTRANSPOSED_PEFT}


def _b_layout(claims: TensorClaims, parameter: str) -> Any:
    """Return the recorded order of B's columns for a parameter such as `down_proj`, or `None`."""
    config = claims.config
    record = _unsloth_record(config)
    if (a_layout := record.get("lora_A_layout", IN_BLOCKS)) != IN_BLOCKS:
        claims.refuse(f"lora_A_layout is {a_layout!r:.80}, expected {IN_BLOCKS}")
    parameter_record = _mapping(_mapping(record.get("parameters")).get(parameter))
    markers = (
        place.get(UNSLOTH_MARKER) for place in (parameter_record, record, config.extra_fields)
    )
    layout = next(filter(None, markers), None)
    if layout is None and _mapping(config.extra_fields.get("auto_mapping")).get("unsloth_fixed"):
        claims.notice(
            "its stacked experts are read in PEFT's order, but Unsloth before 2026.9.6 trained "
            f'them in another; if that wrote it, add "{UNSLOTH_MARKER}": "{IN_BLOCKS}" to '
            "adapter_config.json"
        )
    if layout not in (None, INTERLEAVED, IN_BLOCKS):
        claims.refuse(f"{UNSLOTH_MARKER} is {layout!r:.80}, expected {INTERLEAVED} or {IN_BLOCKS}")
    return layout


def _unsloth_record(config: AdapterConfig) -> Mapping[str, Any]:
    """Return Unsloth's layout metadata, from the config's top level or else from `auto_mapping`."""
    copy = _mapping(config.extra_fields.get("auto_mapping")).get(UNSLOTH_RECORD)
    return _mapping(config.extra_fields.get(UNSLOTH_RECORD) or copy)


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _unstack(
    claims: TensorClaims, holder: str, projection: Projection, transposed: bool
) -> dict[str, LowRank]:
    """Claim one stacked A and B, and slice them into a pair for each module of each expert.

    Each expert has `rank` adjacent rows of A. Its columns of B are interleaved or adjacent.
    """
    experts, path = projection.experts, claims.path(projection.stacked)
    in_blocks = _b_layout(claims, path.rpartition(".")[2]) == IN_BLOCKS
    outputs, inputs = _widths(projection)[:: -1 if transposed else 1]
    stacked = claims.pair(holder, path, True, outputs, inputs, experts, b_per_expert=in_blocks)
    if stacked is None:
        return {}
    pairs, rank = {}, stacked.rank
    for expert, modules in enumerate(projection.groups):
        block = slice(expert * rank, (expert + 1) * rank)
        columns = block if in_blocks else slice(expert, None, experts)
        a, b = Factor(stacked.a.key, rows=block), Factor(stacked.b.key, cols=columns)
        if transposed:  # The update is (B @ A).T, which equals A.T @ B.T
            a, b = (
                Factor(b.key, rows=columns, transposed=True),
                Factor(a.key, cols=block, transposed=True),
            )
        row = 0
        for module in modules:
            module_b = b._replace(rows=slice(row, row + module.width))
            pairs[module.name] = stacked._replace(a=a, b=module_b)
            row += module.width
    return pairs
