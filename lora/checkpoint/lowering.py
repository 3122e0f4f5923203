"""The values of an adapter's terms. Some depend on base weights, read here from the checkpoint."""

import hashlib
from typing import Protocol

import torch
from torch import Tensor

from lora.checkpoint.plan import LoadPlan, ModuleUpdate
from lora.checkpoint.refusal import RefusedError
from lora.checkpoint.tensors import Tensors
from lora.layout import LoraTargets, Module

BLOCK = 2048  # rows of a base weight that are held at once


class Weights(Protocol):
    """A base model's tensors."""

    def stored_name(self, name: str) -> str:
        """The same for two names that are one tied tensor."""

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        """Part of a tensor that must have this shape. Ranges are cut short at its end."""


def find_copies(
    plan: LoadPlan, tensors: Tensors, lora_targets: LoraTargets, base: Weights
) -> frozenset[str]:
    """PEFT saves the embedding and the head beside LoRA on them, usually unchanged."""
    shape = lora_targets.vocabulary.width, lora_targets.hidden.width
    _check_tie(plan, lora_targets, base)
    verdicts: dict[str, bool] = {}
    for name in lora_targets.embedding, lora_targets.head:
        if key := plan.updates.get(name, ModuleUpdate()).table:
            table = tensors.read(key)
            verdicts[key] = verdicts.get(key, True) and all(
                torch.equal(
                    table[r.start : r.stop].float(), base.read(f"{name}.weight", shape, r).float()
                )
                for r in _blocks(range(min(len(table), shape[0])))
            )
    return frozenset(key for key, same in verdicts.items() if same)


def tables_digest(lora_targets: LoraTargets, base: Weights) -> str:
    """A hash of all that `find_copies` reads of a base model."""
    digest, shape = hashlib.sha256(), (lora_targets.vocabulary.width, lora_targets.hidden.width)
    names = (f"{name}.weight" for name in (lora_targets.embedding, lora_targets.head))
    for name in {base.stored_name(name): name for name in names}.values():
        for rows in _blocks(range(shape[0])):
            digest.update(base.read(name, shape, rows).float().contiguous().numpy().data)
    return digest.hexdigest()


def _check_tie(plan: LoadPlan, lora_targets: LoraTargets, base: Weights) -> None:
    """transformers unties a model whose checkpoint holds two tables that differ."""
    sides = lora_targets.embedding, lora_targets.head
    embedding, head = (plan.updates.get(name, ModuleUpdate()) for name in sides)
    shared = {embedding.table, embedding.token_rows} & {head.table, head.token_rows} - {None}
    names, shape = (
        [f"{name}.weight" for name in sides],
        (lora_targets.vocabulary.width, lora_targets.hidden.width),
    )
    if shared and base.stored_name(names[0]) != base.stored_name(names[1]):
        for rows in _blocks(range(shape[0])):
            if not torch.equal(*(base.read(name, shape, rows).float() for name in names)):
                raise RefusedError(
                    "it changes tied tables, but the base checkpoint's embedding and head differ; "
                    "set tie_word_embeddings to false in the model's config.json"
                )


class UpdateValues:
    """Everything that it returns is float32, on the host."""

    def __init__(self, tensors: Tensors, base: Weights, device: torch.device) -> None:
        self.tensors, self._base, self._device = tensors, base, device

    def projection_affine(
        self, module: Module, inputs: int, update: ModuleUpdate, rows: range
    ) -> Tensor:
        """`[scale - 1, shift]` for some rows, to apply after the base bias and the pair."""
        part, shape = slice(rows.start, rows.stop), (module.width, inputs)
        scale = torch.ones(len(rows))
        if update.magnitude:
            blocks = (
                (r, self._base.read(f"{module.name}.weight", shape, r)) for r in _blocks(rows)
            )
            norms = [self._merged(weight, update, r).norm(dim=1).cpu() for r, weight in blocks]
            scale = self.tensors.read(update.magnitude)[part] / torch.cat(norms)
        bias = torch.zeros(len(rows))
        if module.bias:
            bias = self._base.read(f"{module.name}.bias", shape[:1], rows).float()
        wanted = self.tensors.read(update.vector)[part] if update.vector else bias
        return torch.stack([scale - 1, wanted - scale * bias + self._lora_bias(update, rows)])

    def norm_affine(self, module: Module, update: ModuleUpdate, rows: range) -> Tensor:
        """A replaced weight is a shift of the base's, whether the norm adds 1 to it or not."""
        assert update.vector is not None
        base = self._base.read(f"{module.name}.weight", (module.width,), rows).float()
        return torch.stack([torch.zeros_like(base), self.tensors.read(update.vector) - base])

    def vocabulary_affine(
        self, lora_targets: LoraTargets, name: str, update: ModuleUpdate, size: int
    ) -> Tensor:
        """`[scale - 1, shift]` over the head's tokens, or over the embedding's features."""
        is_head, shape = (
            name == lora_targets.head,
            (lora_targets.vocabulary.width, lora_targets.hidden.width),
        )
        outputs = range(size if is_head else shape[1])
        scale = torch.ones(len(outputs))
        if update.magnitude:
            squares = []
            for r in _blocks(range(size)):
                own = update.table and self.tensors.read(update.table)[r.start : r.stop]
                weight = (
                    own if isinstance(own, Tensor) else self._base.read(f"{name}.weight", shape, r)
                )
                merged = self._merged(weight, update, r, transposed=not is_head)
                squares.append(merged.square().sum(int(is_head)).cpu())
            norms = (torch.cat(squares) if is_head else torch.stack(squares).sum(0)).sqrt()
            scale = self.tensors.read(update.magnitude) / norms
        return torch.stack([scale - 1, self._lora_bias(update, outputs)])

    def replaced_rows(self, update: ModuleUpdate, tokens: list[int], width: int) -> Tensor:
        """The adapter's own rows for some of its `replaced_tokens`."""
        rows = (
            self.tensors.read(update.table)[tokens].float()
            if update.table
            else torch.zeros(len(tokens), width)
        )
        trained = {token: index for index, token in enumerate(update.tokens)}
        if update.token_rows and (
            places := [i for i, token in enumerate(tokens) if token in trained]
        ):
            rows[places] = self.tensors.read(update.token_rows)[
                [trained[tokens[i]] for i in places]
            ].float()
        return rows

    def _merged(
        self, weight: Tensor, update: ModuleUpdate, rows: range, transposed: bool = False
    ) -> Tensor:
        """Whole rows of `W + scale * B @ A`, since DoRA's norm spans every rank's columns."""
        assert update.low_rank is not None
        a, b = self.tensors.factor(update.low_rank.a), self.tensors.factor(update.low_rank.b)
        left, right = (a.T, b.T) if transposed else (b, a)
        left, right = left[rows.start : rows.stop].to(self._device), right.to(self._device)
        return torch.addmm(
            weight.to(self._device).float(), left, right, alpha=update.low_rank.scale
        )

    def _lora_bias(self, update: ModuleUpdate, rows: range) -> Tensor:
        if not (update.lora_bias and update.low_rank):
            return torch.zeros(len(rows))
        return (
            update.low_rank.scale
            * self.tensors.read(update.lora_bias)[rows.start : rows.stop].float()
        )


def _blocks(rows: range) -> list[range]:
    return [rows[start : start + BLOCK] for start in range(0, len(rows), BLOCK)]
