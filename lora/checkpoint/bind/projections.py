"""Binding an adapter's tensors to the linear layers of the decoder, MoE experts included."""

from collections.abc import Sequence

from lora.checkpoint.bind.claims import TensorClaims
from lora.checkpoint.bind.experts import bind_stacked
from lora.checkpoint.plan import ModuleUpdate
from lora.layout import Projection


def bind_projections(
    claims: TensorClaims, projections: Sequence[Projection]
) -> dict[str, ModuleUpdate]:
    """Claim the projections' tensors, and return updates by module name. Some may be empty.

    Experts get one update per expert module, whether the file stacks their tensors or not.
    """
    config, updates = claims.config, {}
    for projection in projections:
        for module in projection.modules:
            name, path = module.name, claims.path(module.name)
            # An MoE router is a bare parameter in newer transformers models, and a linear layer in
            # older ones. So either `target_parameters` or `target_modules` may select it.
            if config.selects_parameter(f"{path}.weight"):
                path, selected = f"{path}.weight", True
            else:
                selected = config.selects(path)
            if projection.stacked and not any(claims.peek(name, f"lora_{f}.weight") for f in "AB"):
                continue  # This expert is not adapted, or its tensors are stacked (see below)
            low_rank = claims.pair(name, path, selected, module.width, projection.input.width)
            updates[name] = claims.claim_dora_and_bias(name, low_rank, module.width)
            if module.bias and not projection.stacked:
                updates[name].vector = claims.take(name, "bias", module.width)

    for name, low_rank in bind_stacked(claims, projections).items():
        if name in updates:
            claims.refuse(f"{name} has both stacked factors and its own")
        updates[name] = ModuleUpdate(low_rank)
    experts = (module for p in projections if p.stacked for module in p.modules)
    if (config.use_dora or config.lora_bias) and any(module.name in updates for module in experts):
        claims.refuse("use_dora and lora_bias are not supported on experts")
    return updates
