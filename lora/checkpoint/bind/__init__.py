"""Validation that returns the load plan: each tensor is used, inert, or a reason to refuse."""

from collections.abc import Collection, Mapping

from lora.checkpoint.bind.claims import Claims, TensorInfo
from lora.checkpoint.bind.projections import bind_projections
from lora.checkpoint.bind.vocabulary import bind_vocabulary
from lora.checkpoint.config import AdapterConfig
from lora.checkpoint.plan import LoadPlan, Terms
from lora.checkpoint.refusal import RefusedError
from lora.layout import Surface


def bind(
    surface: Surface,
    config: AdapterConfig,
    header: Mapping[str, TensorInfo],
    copies: Collection[str] | None = None,
) -> LoadPlan:
    """Match an adapter's tensors to a model, or raise `RefusedError` with every reason.

    `copies` are the keys of tables that repeat the base's rows, or `None` if nobody has compared.
    """
    claims = Claims(config, header, surface.multimodal)
    terms = bind_projections(claims, surface.projections)
    for module in (module for norm in surface.norms for module in norm):
        terms[module.name] = Terms(vector=claims.saved_weight(module.name, module.width))
    vocabulary, sides = bind_vocabulary(claims, surface, copies or ())
    terms = {module: own for module, own in (terms | sides).items() if own != Terms()}

    invocation = tuple(config.alora_invocation_tokens)
    if invocation:
        if config.task_type != "CAUSAL_LM":
            claims.refuse("alora_invocation_tokens needs task_type CAUSAL_LM, or PEFT ignores it")
        if max(invocation) >= vocabulary:
            claims.refuse(f"alora_invocation_tokens lie outside the vocabulary of {vocabulary}")
        # PEFT applies these from the first token, and we apply a whole adapter or none of it.
        always_on = any(
            own.vector or own.magnitude or own.tokens or (own.table_rows and copies is not None)
            for own in terms.values()
        )
        if (
            always_on
            or config.modules_to_save
            or sides[surface.embedding].low_rank
            or vocabulary != surface.vocabulary.width
        ):
            claims.refuse("alora_invocation_tokens can be combined only with LoRA on linear layers")
    reasons = claims.finish({module.name for module in surface.modules})
    if not (reasons or terms):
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
    return LoadPlan(terms, vocabulary, invocation, inert, tuple(claims.notices))
