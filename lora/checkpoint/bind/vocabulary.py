"""Binding the embedding and the head. They are two sites, even on a tied model."""

from collections.abc import Collection

from lora.checkpoint.bind.claims import TensorClaims
from lora.checkpoint.plan import ModuleUpdate
from lora.layout import LoraTargets

EMBEDDING_ROLES = "lora_embedding_A", "lora_embedding_B"


def bind_vocabulary(
    claims: TensorClaims, lora_targets: LoraTargets, copies: Collection[str]
) -> tuple[int, dict[str, ModuleUpdate]]:
    """The adapter's vocabulary size, which only its tables' row counts tell, and both sides."""
    config, hidden, base_size = (
        claims.config,
        lora_targets.hidden.width,
        lora_targets.vocabulary.width,
    )
    names = embedding, head = lora_targets.embedding, lora_targets.head
    found = [
        claims.peek(name, role) for name in names for role in ("weight", "modules_to_save.weight")
    ]
    size = next(
        (info.shape[0] for info in found if info and info.shape and info.shape[0]), base_size
    )

    tables = {name: claims.saved_weight(name, size, hidden) for name in names}
    untied = {name for name in names if config.saves(claims.path(name))}
    if lora_targets.tied and not untied:  # one tensor serves both, and PEFT loads the head's last
        tables = dict.fromkeys(names, tables[head] or tables[embedding])

    sides: dict[str, ModuleUpdate] = {}
    for name in names:
        path = claims.path(name)
        selected = config.target_modules != "all-linear" and config.selects(path)
        if name == embedding:
            low_rank = claims.pair(name, path, selected, hidden, size, roles=EMBEDDING_ROLES)
        else:  # `ensure_weight_tying` extends the embedding's selection to the head
            selected |= config.ensure_weight_tying and bool(sides[embedding].low_rank)
            low_rank = claims.pair(name, path, selected, size, hidden)
        sides[name] = side = claims.beside_pair(
            name, low_rank, hidden if name == embedding else size
        )
        side.table = tables[name]
        if side.table:
            side.table_rows = range(min(size, base_size) if side.table in copies else 0, size)
        elif size != base_size:
            claims.refuse(
                f"the vocabulary is resized to {size}, but the file has no weight for {name}"
            )
        tokens = config.trained_tokens(path, name == embedding)
        if lora_targets.tied and name == head:
            tokens = tokens or list(sides[embedding].tokens)
        _bind_tokens(claims, name, side, tokens, size, hidden)

    # On a tied model the same tokens share their rows, and the file may hold them only once.
    # PEFT 0.15 could train the two sides apart, so a side that has rows of its own keeps them.
    if lora_targets.tied and sides[head].tokens and sides[head].tokens == sides[embedding].tokens:
        if untied or sides[head].low_rank:
            claims.refuse(
                "on a tied model, trainable_token_indices cannot be mixed with another change "
                "to the head"
            )
        shared = sides[head].token_rows or sides[embedding].token_rows
        for side in sides.values():
            side.token_rows = side.token_rows or shared
    for name in names:
        if sides[name].tokens and not sides[name].token_rows:
            claims.refuse(f"trainable_token_indices names {name}, but the file has no rows for it")
    return size, sides


def _bind_tokens(
    claims: TensorClaims, name: str, side: ModuleUpdate, tokens: list[int], size: int, hidden: int
) -> None:
    if not tokens:
        return
    if not 0 <= min(tokens) <= max(tokens) < size or len(set(tokens)) < len(tokens):
        claims.refuse(
            f"trainable_token_indices must be distinct, and within the vocabulary of {size}"
        )
    side.tokens = tuple(tokens)
    side.token_rows = claims.take(name, "trainable_tokens_delta", len(tokens), hidden)
