"""Computing the tensor values that a `LoadPlan` calls for, other than plain A and B.

Some values, such as DoRA's scale, depend on base weights. Those are read unsharded from the base
checkpoint, so no collective is needed. This module also compares an adapter's saved embedding and
LM head with the base model's.
"""

import hashlib
from functools import partial
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.checkpoint.plan import LoadPlan, ModuleUpdate
from lora.checkpoint.refusal import RefusedError
from lora.checkpoint.tensors import Tensors
from lora.layout import LoraTargets, Module

BLOCK = 2048  # Rows of a base weight that are read at a time, to bound memory use

# The norms of DoRA's merged weights, by module name and first output feature.
Norms = dict[tuple[str, int], NDArray[np.float32]]


class Weights(Protocol):
    """Read access to the base model's checkpoint."""

    def stored_name(self, name: str) -> str:
        """Return the name under which a tensor is stored. Tied weights have the same one."""

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        """Read part of a tensor whose full shape must be `shape`.

        `ranges` index the leading dimensions, and are clipped to the tensor's size.
        """


def find_unchanged_tables(
    plan: LoadPlan, tensors: Tensors, lora_targets: LoraTargets, base: Weights
) -> frozenset[str]:
    """Return the keys of saved embedding and LM head weights that equal the base model's.

    PEFT saves these weights whenever LoRA targets them, usually unchanged, and an unchanged copy
    needs no pages. Rows beyond the base vocabulary are not compared. Raises `RefusedError` if the
    adapter relies on tied weights that differ in the base checkpoint.
    """
    shape = lora_targets.vocabulary.width, lora_targets.hidden.width
    _check_tie(plan, lora_targets, base)
    is_copy: dict[str, bool] = {}
    for name in lora_targets.embedding, lora_targets.head:
        if key := plan.updates.get(name, ModuleUpdate()).table:
            table = tensors.read(key)
            is_copy[key] = is_copy.get(key, True) and all(
                torch.equal(
                    table[r.start : r.stop].float(), base.read(f"{name}.weight", shape, r).float()
                )
                for r in in_blocks(range(min(len(table), shape[0])))
            )
    return frozenset(key for key, same in is_copy.items() if same)


def tables_digest(lora_targets: LoraTargets, base: Weights) -> str:
    """Hash the base embedding and LM head, on which `find_unchanged_tables` depends."""
    digest, shape = hashlib.sha256(), (lora_targets.vocabulary.width, lora_targets.hidden.width)
    names = (f"{name}.weight" for name in (lora_targets.embedding, lora_targets.head))
    for name in {base.stored_name(name): name for name in names}.values():
        for rows in in_blocks(range(shape[0])):
            digest.update(base.read(name, shape, rows).float().contiguous().numpy().data)
    return digest.hexdigest()


def _check_tie(plan: LoadPlan, lora_targets: LoraTargets, base: Weights) -> None:
    """Refuse an adapter that shares a tensor between embedding and head, if the base's differ.

    transformers unties the two when the checkpoint holds different weights for them, even if the
    config says that they are tied.
    """
    modules = lora_targets.embedding, lora_targets.head
    embedding, head = (plan.updates.get(name, ModuleUpdate()) for name in modules)
    shared = {embedding.table, embedding.token_rows} & {head.table, head.token_rows} - {None}
    names = [f"{name}.weight" for name in modules]
    shape = (lora_targets.vocabulary.width, lora_targets.hidden.width)
    if shared and lora_targets.tied and base.stored_name(names[0]) != base.stored_name(names[1]):
        for rows in in_blocks(range(shape[0])):
            if not torch.equal(*(base.read(name, shape, rows).float() for name in names)):
                raise RefusedError(
                    "it changes tied tables, but the base checkpoint's embedding and head differ; "
                    "set tie_word_embeddings to false in the model's config.json"
                )


class UpdateValues:
    """Computes an adapter's affine updates and replaced rows, as float32 tensors on the host.

    An affine update is `[2, outputs]`: `scale - 1` and `shift`, applied as `y * scale + shift`.
    Storing `scale - 1` keeps a scale near 1 precise in 16 bits. `device` is where the matrix
    products for DoRA's norms run. Those are added to `norms`, and any that it has are not computed.
    """

    def __init__(
        self, tensors: Tensors, base: Weights, device: torch.device, norms: Norms | None = None
    ) -> None:
        self.tensors, self._base, self._device = tensors, base, device
        self.norms = norms or {}

    def projection_affine(
        self, module: Module, inputs: int, update: ModuleUpdate, rows: range
    ) -> Tensor:
        """Return the affine update of the output features `rows` of a linear layer.

        The update applies to an output that already includes the base bias and `B @ A @ x`. DoRA
        does not scale the bias, so the shift removes the scaled bias and adds the right one.
        """
        part, shape = slice(rows.start, rows.stop), (module.width, inputs)
        scale = torch.ones(len(rows))
        if update.magnitude:
            if (key := (module.name, rows.start)) not in self.norms:
                read = partial(self._base.read, f"{module.name}.weight", shape)
                blocks = (self._merged(read(r), update, r) for r in in_blocks(rows))
                self.norms[key] = torch.cat([block.norm(dim=1).cpu() for block in blocks]).numpy()
            scale = self.tensors.read(update.magnitude)[part] / torch.from_numpy(self.norms[key])
        bias = torch.zeros(len(rows))
        if module.bias:
            bias = self._base.read(f"{module.name}.bias", shape[:1], rows).float()
        new_bias = self.tensors.read(update.vector)[part] if update.vector else bias
        return torch.stack([scale - 1, new_bias - scale * bias + self._lora_bias(update, rows)])

    def norm_affine(self, module: Module, update: ModuleUpdate, rows: range) -> Tensor:
        """Return the affine update that turns a base norm's weight, or a bias, into the adapter's.

        The shift is the difference of the two, so it also suits norms that use `1 + weight`.
        """
        assert update.vector is not None
        base = self._base.read(module.vector_name, (module.width,), rows).float()
        own = self.tensors.read(update.vector)[rows.start : rows.stop]
        return torch.stack([torch.zeros_like(base), own - base])

    def vocabulary_affine(
        self, lora_targets: LoraTargets, name: str, update: ModuleUpdate, size: int
    ) -> Tensor:
        """Return the affine update of the LM head's `size` logits, or of the embedding's output."""
        is_head = name == lora_targets.head
        shape = (lora_targets.vocabulary.width, lora_targets.hidden.width)
        outputs = range(size if is_head else shape[1])
        scale = torch.ones(len(outputs))
        if update.magnitude and (name, 0) not in self.norms:
            squares = []
            for r in in_blocks(range(size)):
                saved = update.table and self.tensors.read(update.table)[r.start : r.stop]
                weight = (
                    saved
                    if isinstance(saved, Tensor)
                    else self._base.read(f"{name}.weight", shape, r)
                )
                merged = self._merged(weight, update, r, transposed=not is_head)
                squares.append(merged.square().sum(int(is_head)).cpu())
            norms = (torch.cat(squares) if is_head else torch.stack(squares).sum(0)).sqrt()
            self.norms[name, 0] = norms.numpy()
        if update.magnitude:
            scale = self.tensors.read(update.magnitude) / torch.from_numpy(self.norms[name, 0])
        return torch.stack([scale - 1, self._lora_bias(update, outputs)])

    def replaced_rows(self, update: ModuleUpdate, tokens: list[int], width: int) -> Tensor:
        """Return the adapter's `[len(tokens), width]` rows for some of `update.replaced_tokens`."""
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
        """Return `rows` of `W + scale * B @ A`, given those rows of W as `weight`.

        The rows are unsharded, because DoRA's norm spans the columns of every TP rank. `transposed`
        is for the embedding, whose update is `(B @ A).T`.
        """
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


def in_blocks(whole: range, size: int = BLOCK) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]
