"""Binding the layers' projections, with every layout of experts turned into per-expert factors."""

from collections.abc import Sequence
from itertools import groupby

from lora.bind.claims import Claims
from lora.layout import Projection
from lora.plan import LowRank, Terms

FIRST_SETTLED_PEFT = (0, 19)  # before it, stacked factors had their inputs and outputs swapped


def bind_projections(claims: Claims, projections: Sequence[Projection]) -> dict[str, Terms]:
    config, terms = claims.config, {}
    for projection in projections:
        for module in projection.modules:
            name, path = module.name, claims.path(module.name)
            # A router is a bare parameter in newer models, and was a linear layer in older ones.
            if config.selects_parameter(f"{path}.weight"):
                path, selected = f"{path}.weight", True
            else:
                selected = config.selects(path)
            if projection.stacked and not any(claims.peek(name, f"lora_{f}.weight") for f in "AB"):
                continue  # experts' tensors may be stacked, or left out one by one
            low_rank = claims.pair(name, path, selected, module.width, projection.input.width)
            if projection.stacked and (config.use_dora or config.lora_bias):
                claims.refuse("use_dora and lora_bias are not supported on experts")
            terms[name] = claims.beside_pair(name, low_rank, module.width)
            if module.bias:
                terms[name].vector = claims.take(name, "bias", module.width)

    chosen = [
        p for p in projections if p.stacked and config.selects_parameter(claims.path(p.stacked))
    ]
    for block, group in groupby(chosen, key=lambda p: p.stacked.rpartition(".")[0]):
        # PEFT wraps the block once for each parameter, so the first lies deepest.
        for depth, projection in enumerate(reversed(list(group))):
            for name, low_rank in _unstack(
                claims, block + ".base_layer" * depth, projection
            ).items():
                if name in terms:
                    claims.refuse(f"{name} has both stacked factors and its own")
                terms[name] = Terms(low_rank)
    return terms


def _unstack(claims: Claims, holder: str, projection: Projection) -> dict[str, LowRank]:
    """A holds the experts in blocks, and B holds them interleaved."""
    experts, inputs = projection.experts, projection.input.width
    outputs = sum(module.width for module in projection.groups[0])
    stacked = claims.pair(holder, claims.path(projection.stacked), True, outputs, inputs, experts)
    if stacked is None:
        return {}
    if inputs == outputs and claims.config.written_by < FIRST_SETTLED_PEFT:
        claims.refuse(
            f"{holder} is square, and PEFT before 0.19 stored it another way; save it again"
        )
    pairs, rank = {}, stacked.rank
    for expert, modules in enumerate(projection.groups):
        a, row = stacked.a._replace(rows=slice(expert * rank, (expert + 1) * rank)), 0
        for module in modules:
            b = stacked.b._replace(
                rows=slice(row, row + module.width), cols=slice(expert, None, experts)
            )
            pairs[module.name] = stacked._replace(a=a, b=b)
            row += module.width
    return pairs
