"""Binding an adapter's tensors to the vision tower and the projector.

A fault here refuses only the adapter's requests with images, since text is right all the same.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from lora.checkpoint.bind.claims import FLOAT_TYPES, WRAPPERS, TensorClaims, TensorInfo
from lora.checkpoint.config import AdapterConfig
from lora.checkpoint.plan import TowerPlan
from lora.layout import TOWER_RENAMES, LoraTargets, TowerShapes, renamed

# Parts of a key that PEFT adds around a module whose own tensors it saves.
AROUND_SAVED = re.compile(r"\.(base_layer|modules_to_save)\b")


def bind_tower(
    lora_targets: LoraTargets,
    tower: TowerShapes,
    config: AdapterConfig,
    header: Mapping[str, TensorInfo],
) -> TowerPlan:
    """`header` has only the tensors whose names match `VISION`."""
    saved, factors, reasons = {}, {}, []
    for key, info in header.items():
        name = renamed(AROUND_SAVED.sub("", WRAPPERS.sub("", key)), TOWER_RENAMES)
        if name in tower.tensors:
            saved[name] = key
            if info.shape != tower.tensors[name] or info.dtype not in FLOAT_TYPES:
                reasons.append(f"{key} is not floats of the shape {list(tower.tensors[name])}")
        elif ".original_module." not in key:
            factors[key] = info._replace(shape=_as_linear(key, info.shape))
    own_names = replace(lora_targets, multimodal=False, renames=TOWER_RENAMES)
    claims, updates = TensorClaims(config, factors, own_names), {}
    for layer in tower.layers:
        if claims.peek(layer, "lora_A.weight") or claims.peek(layer, "lora_B.weight"):
            (outputs, *inputs), path = tower.tensors[f"{layer}.weight"], claims.path(layer)
            pair = claims.pair(layer, path, config.selects(path), outputs, math.prod(inputs))
            updates[layer] = claims.claim_dora_and_bias(layer, pair, outputs)
    if config.alora_invocation_tokens:
        reasons.append("alora_invocation_tokens cannot be combined with a change to the tower")
    return TowerPlan(updates, saved, next(iter(reasons + claims.finish(tower.layers)), ""))


def _as_linear(key: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a convolution's tensor, as that of a linear layer over a flattened patch."""
    if len(shape) <= 2:
        return shape
    return (math.prod(shape),) if "magnitude" in key else (shape[0], math.prod(shape[1:]))
