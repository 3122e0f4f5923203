"""Validation that returns the load plan: each tensor is used, inert, or a reason to refuse."""

from collections.abc import Collection, Mapping

from lora.checkpoint.bind.claims import TensorClaims, TensorInfo
from lora.checkpoint.bind.projections import bind_projections
from lora.checkpoint.bind.vocabulary import bind_vocabulary
from lora.checkpoint.config import AdapterConfig
from lora.checkpoint.plan import LoadPlan, ModuleUpdate
from lora.checkpoint.refusal import RefusedError
from lora.layout import LoraTargets


def bind(
    lora_targets: LoraTargets,
    config: AdapterConfig,
    header: Mapping[str, TensorInfo],
    copies: Collection[str] | None = None,
) -> LoadPlan:
    """Match an adapter's tensors to a model, or raise `RefusedError` with every reason.

    `copies` are the keys of tables that repeat the base's rows, or `None` if nobody has compared.
    """
    claims = TensorClaims(config, header, lora_targets.multimodal)
    updates = bind_projections(claims, lora_targets.projections)
    for module in (module for norm in lora_targets.norms for module in norm):
        updates[module.name] = ModuleUpdate(vector=claims.saved_weight(module.name, module.width))
    vocabulary, sides = bind_vocabulary(claims, lora_targets, copies or ())
    updates = {module: own for module, own in (updates | sides).items() if own != ModuleUpdate()}

    invocation = tuple(config.alora_invocation_tokens)
    if invocation:
        if config.task_type != "CAUSAL_LM":
            claims.refuse("alora_invocation_tokens needs task_type CAUSAL_LM, or PEFT ignores it")
        if max(invocation) >= vocabulary:
            claims.refuse(f"alora_invocation_tokens lie outside the vocabulary of {vocabulary}")
        # PEFT applies these from the first token, and we apply a whole adapter or none of it.
        always_on = any(
            own.vector or own.magnitude or own.tokens or (own.table_rows and copies is not None)
            for own in updates.values()
        )
        if (
            always_on
            or config.modules_to_save
            or sides[lora_targets.embedding].low_rank
            or vocabulary != lora_targets.vocabulary.width
        ):
            claims.refuse("alora_invocation_tokens can be combined only with LoRA on linear layers")
    reasons = claims.finish({module.name for module in lora_targets.modules})
    if not (reasons or updates):
        found = "only tensors that do not affect text" if header else "no tensors"
        reasons = [f"the weights file holds {found}, so it would answer as the base model"]
    if reasons:
        raise RefusedError(*reasons)
    if inert := claims.inert:
        claims.notice(f"{len(inert)} tensors, such as {inert[0]}, have no effect on text")
    if unknown := config.unknown_fields:
        claims.notice(
            f"these fields of its config are ignored, as PEFT ignores them: {unknown!r:.300}"
        )
    base_model = str(config.notes.get("base_model_name_or_path", ""))
    return LoadPlan(updates, vocabulary, invocation, inert, base_model, tuple(claims.notices))
