"""transformers' vision tower and projector, with an adapter as an argument."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lora.checkpoint.plan import ModuleUpdate, TowerPlan
from lora.checkpoint.tensors import Tensors
from worker.models.vision import VisionSpec
from worker.weights.reader import BaseWeights


class Tower:
    """The constructor raises `ValueError` if the checkpoint lacks one of the tower's tensors."""

    def __init__(
        self, spec: VisionSpec, weights: BaseWeights, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._spec, self._device, self._dtype = spec, device, dtype
        model = spec.empty_tower()
        modules = model.named_modules()
        linear = {f"{name}.weight" for name, own in modules if type(own) is torch.nn.Linear}
        stored = {
            name: weights.read_tower(name, tuple(empty.shape), name in linear).to(device, dtype)
            for name, empty in model.state_dict().items()
        }
        # transformers computes the buffers that are not stored, such as RoPE's frequencies, as it
        # initializes a model. It skips the tensors that are marked as loaded.
        model.to_empty(device=device).load_state_dict(stored, assign=True)
        for tensor in model.state_dict(keep_vars=True).values():
            tensor._is_hf_initialized = True
        for module in model.modules():
            module._is_hf_initialized = False
        model.initialize_weights()
        self._model = model.requires_grad_(False)

    @torch.no_grad()
    def encode(self, processed: Any, adapter: tuple[TowerPlan, Tensors] | None) -> Tensor:
        """One image's `[tokens, features]`: its embeddings, and then any deepstack features."""
        inputs = {
            name: torch.as_tensor(processed[name]).to(self._device) for name in self._spec.inputs
        }
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        model = self._adapted(*adapter) if adapter else self._model
        output = model.get_image_features(**inputs, return_dict=True)
        deepstack = output.deepstack_features if self._spec.deepstack else []
        # Each is one image's matrix, or a batch or a tuple of just that.
        parts = (
            part if isinstance(part, Tensor) else part[0]
            for part in (output.pooler_output, *deepstack)
        )
        return torch.cat([part.flatten(0, -2) for part in parts], dim=1)

    def _adapted(self, plan: TowerPlan, tensors: Tensors) -> Any:
        """A copy of the modules for one call. It shares every tensor that the adapter leaves."""
        own = self._model.state_dict(keep_vars=True)
        shared = {
            id(tensor): tensor for tensor in (*self._model.parameters(), *self._model.buffers())
        }
        for name, key in plan.saved.items():
            saved = tensors.read(key).to(self._device, self._dtype)
            shared[id(own[name])] = torch.nn.Parameter(saved, requires_grad=False)
        model = copy.deepcopy(self._model, shared)
        for name, update in plan.updates.items():
            layer = model.get_submodule(name)
            layer.forward = _with_update(layer, update, tensors)
        return model


def _with_update(layer: Any, update: ModuleUpdate, tensors: Tensors) -> Any:
    """The forward pass of a linear or convolution layer, with its LoRA in PEFT's form."""
    assert update.low_rank is not None
    weight, pair = layer.weight, update.low_rank
    a, b = (tensors.factor(factor).to(weight.device) for factor in (pair.a, pair.b))
    scale, shift = weight.new_ones(len(weight)), 0 if layer.bias is None else layer.bias
    if update.magnitude:
        norms = torch.addmm(weight.flatten(1).float(), b, a, alpha=pair.scale).norm(dim=1)
        scale = tensors.read(update.magnitude).to(norms).flatten() / norms
    if update.lora_bias:
        shift = shift + pair.scale * tensors.read(update.lora_bias).to(weight)
    a, b = a.to(weight).view(-1, *weight.shape[1:]), (pair.scale * b).to(weight)
    is_linear = isinstance(layer, torch.nn.Linear)
    product = functional.linear if is_linear else partial(layer._conv_forward, bias=None)
    features = -1 if is_linear else 1  # the dimension of the output's features

    def forward(x: Tensor) -> Tensor:
        y, low = (product(x, matrix).movedim(features, -1) for matrix in (weight, a))
        adapted: Tensor = ((y + low @ b.T) * scale + shift).to(y.dtype).movedim(-1, features)
        return adapted

    return forward
