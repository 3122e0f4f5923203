"""The verdict on an adapter folder: the same for `check`, at start-up and while serving."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cluster.tokenizer import Tokenizer
from lora.files import adapter_files, checked_digest, open_tensors, read_plan
from lora.lowering import find_copies
from lora.placement import Placement
from lora.plan import LoadPlan
from lora.refusal import RefusedError
from worker.blueprint import Blueprint
from worker.checkpoint import Checkpoint
from worker.messages import Adapter, Capacity

LONGEST_NAME = 256
REMEMBERED_TOKENIZERS = 8


@dataclass(frozen=True)
class Verdict:
    adapter: Adapter
    plan: LoadPlan
    tokenizer: Tokenizer | None  # if it brings any text files


def check_name(name: str, model_name: str) -> None:
    if not (name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise RefusedError(f"an adapter's name must be 1 to {LONGEST_NAME} printable characters")
    if name == model_name:
        raise RefusedError(f"{name!r} is the base model's name")


class Inspector:
    """Unless it `reads_base`, it cannot tell which saved tables only repeat the base model's.

    It then counts their pages as if none did, and judges the fit as if all did.
    """

    def __init__(self, blueprint: Blueprint, tokenizer: Tokenizer | None, reads_base: bool) -> None:
        self._blueprint, self._tokenizer, self._reads_base = blueprint, tokenizer, reads_base
        # Trainers save the same files beside every adapter.
        self._tokenizers: dict[bytes, Tokenizer] = {}

    def __call__(self, folder: Path, capacity: Capacity | None) -> Verdict:
        surface, layout = self._blueprint.spec.surface, self._blueprint.layout
        plan = least = read_plan(folder, surface)
        copies = frozenset(terms.table for terms in plan.terms.values() if terms.table)
        if self._reads_base and (copies or any(own.token_rows for own in plan.terms.values())):
            copies = find_copies(plan, open_tensors(folder), surface, self._base)
            plan = least = read_plan(folder, surface, copies)
        elif copies:
            least, copies = read_plan(folder, surface, copies), frozenset()
        pages = Placement(plan, layout).pages
        fewest = pages if least is plan else Placement(least, layout).pages
        if capacity and fewest + capacity.state_pages >= capacity.pages:
            taken, arena = fewest * capacity.page_bytes, capacity.pages * capacity.page_bytes
            raise RefusedError(
                f"it takes {taken:,} bytes on each rank, which leaves no room for KV in an arena "
                f"of {arena:,}; raise --cache-memory"
            )
        adapter = Adapter(checked_digest(folder), str(folder), pages, plan.invocation, copies)
        return Verdict(adapter, plan, self._own_tokenizer(folder, plan.vocabulary))

    @cached_property
    def _base(self) -> Checkpoint:
        return Checkpoint(self._blueprint.config.model, self._blueprint.spec.surface)

    def _own_tokenizer(self, folder: Path, vocabulary_size: int) -> Tokenizer | None:
        if not (files := adapter_files(folder)[2:]) or self._tokenizer is None:
            return None
        key = hashlib.sha256(
            b"".join(file.name.encode() + file.read_bytes() for file in files)
        ).digest()
        own = self._tokenizers.get(key) or self._tokenizer.for_adapter(folder)
        self._tokenizers = dict([*self._tokenizers.items(), (key, own)][-REMEMBERED_TOKENIZERS:])
        if beyond := [text for text, token in own.added.items() if token >= vocabulary_size]:
            raise RefusedError(
                f"its tokenizer adds {beyond[0]!r}, but its weights have no row for that token; "
                "save the adapter with save_embedding_layers=True"
            )
        return own
