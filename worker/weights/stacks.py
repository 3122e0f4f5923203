"""Naming each expert's part of the tensors that stack all of a layer's experts."""

import math

from lora.layout import Projection
from worker.weights.tensor_files import Place

# By what follows a stack's name in a file: what follows an expert's module in the name of its part.
SUFFIXES = {
    "": "weight",
    "_bias": "bias",
    "_blocks": "weight",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
}


def unstack(places: dict[str, Place], projection: Projection, block_rows: set[int]) -> None:
    """Replace a projection's stacks in `places` with the tensors of its modules.

    `block_rows` are the numbers of rows that the config lets share a scale.
    """
    groups = projection.groups
    outputs, inputs = sum(module.width for module in groups[0]), projection.input.width
    for suffix, name in SUFFIXES.items():
        if not (stack := places.pop(projection.stacked + suffix, None)):
            continue
        # Qwen3-VL's published stacks are transposed too, which only their shapes show.
        is_turned = stack.shape[1:] == (inputs, outputs) != (outputs, inputs)
        transposed = not suffix and (projection.transposed or is_turned)
        if transposed:
            stack.check_shape((len(groups), inputs, outputs))
        rows, *others = stack.shape[:0:-1] if transposed else stack.shape[1:] or (1,)
        # A scale may cover several rows, as long as each module begins a new block.
        size = outputs if len(groups[0]) == 1 else outputs // rows
        fits = name.startswith("weight_scale") and (size == outputs or size in block_rows)
        if not transposed:
            stack.check_shape((len(groups), rows if fits else outputs, *others))
        for expert, modules in enumerate(groups):
            first = 0
            for module in modules:
                count, rest = divmod(module.width * rows, outputs)
                if rest:
                    raise ValueError(f"{stack.key} has scales that span an expert's gate and up")
                shape = (count, math.prod(others)) if others else (count,)
                part = stack._replace(shape=shape, within=(expert, first), transposed=transposed)
                places[f"{module.name}.{name}"], first = part, first + count
