"""Binding an adapter's tensors to the embedding and the LM head.

The two get separate updates even when the model ties their weights.
"""

from collections.abc import Collection

from lora.checkpoint.bind.claims import TensorClaims
from lora.checkpoint.plan import ModuleUpdate
from lora.layout import LoraTargets

EMBEDDING_ROLES = "lora_embedding_A", "lora_embedding_B"


def bind_vocabulary(
    claims: TensorClaims, lora_targets: LoraTargets, copies: Collection[str], generates: bool
) -> tuple[int, dict[str, ModuleUpdate]]:
    """Claim the embedding's and LM head's tensors. Return the vocabulary size and both updates.

    The config does not record a resized vocabulary, so the size is the row count of a saved weight,
    or else the base model's size. `copies` is as in `bind`. Unless the adapter `generates`, its LM
    head is never run.
    """
    config = claims.config
    hidden = lora_targets.hidden.width
    base_size = lora_targets.vocabulary.width
    names = embedding, head = lora_targets.embedding, lora_targets.head
    found = [
        claims.peek(name, role) for name in names for role in ("weight", "modules_to_save.weight")
    ]
    size = next(
        (info.shape[0] for info in found if info and info.shape and info.shape[0]), base_size
    )

    tables = {name: claims.saved_weight(name, size, hidden) for name in names}
    untied = {name for name in names if config.saves(claims.path(name))}
    # Tied modules share one weight. If both are saved, PEFT loads the head's last, so it wins.
    if lora_targets.tied and not untied:
        tables = dict.fromkeys(names, tables[head] or tables[embedding])

    updates: dict[str, ModuleUpdate] = {}
    for name in names:
        path = claims.path(name)
        selected = config.target_modules != "all-linear" and config.selects(path)
        if name == embedding:
            low_rank = claims.pair(name, path, selected, hidden, size, roles=EMBEDDING_ROLES)
        else:  # `ensure_weight_tying` extends the embedding's selection to the head
            selected |= config.ensure_weight_tying and bool(updates[embedding].low_rank)
            low_rank = claims.pair(name, path, selected, size, hidden)
        updates[name] = update = claims.claim_dora_and_bias(
            name, low_rank, hidden if name == embedding else size
        )
        update.table = tables[name]
        if update.table:
            update.table_rows = range(min(size, base_size) if update.table in copies else 0, size)
        elif size != base_size and (generates or name == embedding):
            claims.refuse(
                f"the vocabulary is resized to {size}, but the file has no weight for {name}"
            )
        tokens = config.trained_tokens(path, name == embedding)
        if lora_targets.ties_token_rows and name == head:
            tokens = tokens or list(updates[embedding].tokens)
        _bind_tokens(claims, name, update, tokens, size, hidden)

    # A tied embedding and head share the rows of their trainable tokens, so the file may hold those
    # rows only once. PEFT 0.15 could train the two separately, so a module that has its own rows in
    # the file keeps them.
    if (
        lora_targets.ties_token_rows
        and updates[head].tokens
        and updates[head].tokens == updates[embedding].tokens
    ):
        if untied or updates[head].low_rank:
            claims.refuse(
                "on a tied model, trainable_token_indices cannot be mixed with another change "
                "to the head"
            )
        shared = updates[head].token_rows or updates[embedding].token_rows
        for update in updates.values():
            update.token_rows = update.token_rows or shared
    for name in names:
        if updates[name].tokens and not updates[name].token_rows:
            claims.refuse(f"trainable_token_indices names {name}, but the file has no rows for it")
    return size, updates if generates else updates | {head: ModuleUpdate()}


def _bind_tokens(
    claims: TensorClaims, name: str, update: ModuleUpdate, tokens: list[int], size: int, hidden: int
) -> None:
    """Validate a module's `trainable_token_indices`, and record them and their rows in `update`."""
    if not tokens:
        return
    if not 0 <= min(tokens) <= max(tokens) < size or len(set(tokens)) < len(tokens):
        claims.refuse(
            f"trainable_token_indices must be distinct, and within the vocabulary of {size}"
        )
    update.tokens = tuple(tokens)
    update.token_rows = claims.take(name, "trainable_tokens_delta", len(tokens), hidden)
