"""Binding: matching an adapter's tensors to a model's modules, which validates the adapter.

Every tensor in the file is either used, known to have no effect, or a reason to refuse.
"""

from collections.abc import Collection, Mapping

from lora.checkpoint.bind.claims import WRAPPERS, TensorClaims, TensorInfo
from lora.checkpoint.bind.head import bind_head
from lora.checkpoint.bind.projections import bind_projections
from lora.checkpoint.bind.tower import bind_tower
from lora.checkpoint.bind.vocabulary import bind_vocabulary
from lora.checkpoint.config import AdapterConfig
from lora.checkpoint.plan import LoadPlan, ModuleUpdate
from lora.checkpoint.refusal import RefusedError
from lora.layout import VISION, LoraTargets


def bind(
    lora_targets: LoraTargets,
    config: AdapterConfig,
    header: Mapping[str, TensorInfo],
    copies: Collection[str] | None = None,
) -> LoadPlan:
    """Validate an adapter against a model, and return its load plan. Reads no tensor values.

    `header` gives the shape and dtype of each tensor in the weights file. `copies` is the result of
    `find_unchanged_tables`: the keys of saved embedding or LM head weights that only repeat the
    base model's rows. Pass `None` if they have not been compared yet. The plan then replaces all
    their rows, but they are no reason to refuse an activated LoRA.

    Raises `RefusedError` with every reason found.
    """
    claims = TensorClaims(config, header, lora_targets)
    task, head = bind_head(claims, lora_targets)
    updates = bind_projections(claims, lora_targets.projections)
    for module in (module for group in lora_targets.vectors for module in group):
        name, width = module.name, module.width
        vector = (
            claims.take(name, "bias", width) if module.bias else claims.saved_weight(name, width)
        )
        updates[name] = ModuleUpdate(vector=vector)
    vocabulary, vocabulary_updates = bind_vocabulary(
        claims, lora_targets, copies or (), task == "generate"
    )
    updates = {
        module: update
        for module, update in (updates | vocabulary_updates).items()
        if update != ModuleUpdate()
    }

    invocation = tuple(config.alora_invocation_tokens)
    if invocation:
        if config.task_type != "CAUSAL_LM":
            claims.refuse("alora_invocation_tokens needs task_type CAUSAL_LM, or PEFT ignores it")
        if max(invocation) >= vocabulary:
            claims.refuse(f"alora_invocation_tokens lie outside the vocabulary of {vocabulary}")
        # PEFT applies the changes below to every token, even before the invocation tokens. Here a
        # token gets either the whole adapter or none of it, so the results would differ.
        always_on = any(
            update.vector
            or update.magnitude
            or update.tokens
            or (update.table_rows and copies is not None)
            for update in updates.values()
        )
        if (
            always_on
            or config.modules_to_save
            or vocabulary_updates[lora_targets.embedding].low_rank
            or vocabulary != lora_targets.vocabulary.width
        ):
            claims.refuse("alora_invocation_tokens can be combined only with LoRA on linear layers")
        # An absorbed projection's update applies to all the cached tokens, earlier ones included.
        absorbed = (p.modules[0].name for p in lora_targets.projections if p.absorbed)
        if adapted := [name for name in absorbed if name in updates]:
            claims.refuse(f"alora_invocation_tokens cannot be combined with LoRA on {adapted[0]}")
    if vocabulary > lora_targets.vocabulary.width and not lora_targets.resizable:
        claims.refuse("it adds tokens, for which the model's per-layer embeddings have no rows")
    reasons = claims.finish({module.name for module in lora_targets.modules})
    inert, tower = claims.inert, None
    in_tower = {key: header[key] for key in inert if VISION.match(WRAPPERS.sub("", key))}
    if in_tower and lora_targets.tower:
        inert = [key for key in inert if key not in in_tower]
        tower = bind_tower(lora_targets, lora_targets.tower(), config, in_tower)
        if tower.refusal and updates:
            claims.notice(f"its requests with images are refused: {tower.refusal}")
        elif tower.refusal:
            reasons.append(tower.refusal)
    if not (reasons or updates or tower or head):
        found = "only tensors that do not affect text" if header else "no tensors"
        reasons = [f"the weights file holds {found}, so it would answer as the base model"]
    if reasons:
        raise RefusedError(*reasons)
    if inert:
        claims.notice(f"{len(inert)} tensors, such as {inert[0]}, have no effect on text")
    if unknown := config.unknown_fields:
        claims.notice(
            f"these fields of its config are ignored, as PEFT ignores them: {unknown!r:.300}"
        )
    base_model = str(config.extra_fields.get("base_model_name_or_path", ""))
    return LoadPlan(
        updates, vocabulary, invocation, inert, base_model, tuple(claims.notices), tower, task, head
    )
