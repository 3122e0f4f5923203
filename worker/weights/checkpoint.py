"""Reads slices of a base model's weights, quantized or not, and checks them against its spec."""

import hashlib
import re
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from lora.layout import NOT_TEXT, TOWER_RENAMES, VISION, LoraTargets, renamed
from worker.models.files import fetch_weights
from worker.models.scheme import Scheme
from worker.models.spec import ModelSpec
from worker.weights.at_load import quantizer
from worker.weights.formats import find_reader
from worker.weights.module_tensors import ModuleTensors
from worker.weights.reader import Reader
from worker.weights.stacks import unstack
from worker.weights.tensor_files import FLOAT_TYPES, TensorFiles

SAMPLED_ROWS = 16
CPU = torch.device("cpu")
# Tensors that are safe to ignore: heads for other tasks, and RoPE tables that transformers
# recomputes from the config.
UNUSED = re.compile(r"(score|v_head)\.|.*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$")
# In a quantized checkpoint, also a packed weight's shape, and what quantizes activations and KV.
UNUSED_IF_QUANTIZED = re.compile(
    r".*\.(weight_shape|(input|output|activation|[qkv]|kv|prob)_(scale|global_scale|zero_point))$"
)
# And these, if they are all zero. AutoGPTQ gave every module a bias.
UNUSED_IF_ZERO = re.compile(r".*\.(bias|weight_zero_point)$")
LOOKS_QUANTIZED = re.compile("scale|qweight|qzeros|g_idx|absmax")


def fingerprint(model: str, lora_targets: LoraTargets) -> str:
    """A hash that identifies a base model, whatever its path and however it is split into files.

    It covers a sample of rows from the embedding, the head and the last layer's matrices. State
    dirs store the value, so the way it is computed must never change.
    """
    modules = [module.name for p in lora_targets.projections for module in p.modules]
    last = max(int(name.split(".")[2]) for name in modules if name.startswith("model.layers."))
    prefixes = f"{lora_targets.embedding}.", f"{lora_targets.head}.", f"model.layers.{last}."
    digest, files = hashlib.sha256(), _open(model, lora_targets, prefixes)
    for name, (_, _, shape, *_) in sorted(files.places.items()):
        # Skip experts: the same model may store them stacked or one by one.
        if name.startswith(prefixes) and ".experts." not in name and len(shape) == 2:
            for row in range(0, shape[0], -(-shape[0] // SAMPLED_ROWS)):
                sample = files.read(name, range(row, row + 1))
                digest.update(sample.bfloat16().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()


class Checkpoint:
    """Implements `BaseWeights` over a model's files.

    A hub model's files are downloaded first. `prefixes` limits that to the files that contain
    tensors with such names.
    """

    def __init__(self, model: str, spec: ModelSpec, prefixes: tuple[str, ...] = ("",)) -> None:
        self._files, self._spec = _open(model, spec.lora_targets, prefixes), spec
        block_rows = (
            {1, *(rows for rows, _ in spec.quantization.blocks)} if spec.quantization else {1}
        )
        for projection in (own for own in spec.lora_targets.projections if own.stacked):
            unstack(self._files.places, projection, block_rows)
        self._used: set[str] = set()  # the tensors that readers have claimed
        # A module is read in several slices, and its reader may keep what they share.
        self.reader = lru_cache(2)(self._reader)

    @classmethod
    def checked(cls, model: str, spec: ModelSpec) -> "Checkpoint":
        """Open all of a model's weights, and check them against `spec`.

        Raises `ValueError` if a tensor is missing or of the wrong type or shape, or if a stored
        tensor is neither used nor known to be safe to ignore.
        """
        checkpoint = cls(model, spec)
        quantized = {f"{module}.weight" for module in checkpoint.schemes}
        plain = {name: shape for name, shape in spec.tensor_shapes.items() if name not in quantized}
        for name, place in checkpoint._files.places.items():
            if not (name in plain or name in checkpoint._used or checkpoint._is_ignored(name)):
                lacks_config = not spec.quantization and LOOKS_QUANTIZED.search(name)
                raise ValueError(
                    f"the checkpoint holds {place.key}, which config.json gives no use"
                    + ("; it has no quantization_config" if lacks_config else "")
                )
        for name, shape in plain.items():
            checkpoint._check_plain(name, shape)
        return checkpoint

    @cached_property
    def schemes(self) -> dict[str, Scheme]:
        readers = ((name, self.reader(name, own, CPU)) for name, own in self._spec.matrices.items())
        return {name: reader.scheme for name, reader in readers if reader}

    def stored_name(self, name: str) -> str:
        return place.key if (place := self._files.places.get(name)) else name

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        module = name.removesuffix(".weight")
        if module in self._spec.matrices and (reader := self.reader(module, shape, CPU)):
            rows, cols, *_ = *ranges, *map(range, shape[len(ranges) :])
            if rows.start >= shape[0]:
                return torch.empty(0, len(cols))
            return reader.load(rows, cols).dense()
        self._check_plain(name, shape)
        return self._files.read(name, *ranges)

    def read_tower(self, name: str, shape: tuple[int, ...], is_linear: bool) -> Tensor:
        """One of the vision tower's tensors, whole. A linear layer's weight may be quantized."""
        if is_linear and (quantization := self._spec.quantization):
            module, (rows, cols) = name.removesuffix(".weight"), shape
            tensors = ModuleTensors(self._files, module, (rows, cols), quantization, CPU)
            # As in QLoRA's training, NF4 at load covers the tower. FP8 would only lose precision.
            if (
                reader := quantizer(tensors)
                if quantization.method == "nf4"
                else find_reader(tensors)
            ):
                return reader.load(range(rows), range(cols)).dense()
        self._check_plain(name, shape)
        return self._files.read(name).clone()

    def _reader(self, module: str, shape: tuple[int, int], device: torch.device) -> Reader | None:
        if not (quantization := self._spec.quantization):
            return None
        tensors = ModuleTensors(self._files, module, shape, quantization, device)
        if quantization.source_dtype:
            reader = quantizer(tensors) if module in self._spec.schemes else None
        else:
            reader = find_reader(tensors)
        self._used |= tensors.used
        return reader

    def _is_ignored(self, name: str) -> bool:
        layer, quantization = re.match(r"model\.layers\.(\d+)\.", name), self._spec.quantization
        # transformers also ignores layers beyond the config's `num_hidden_layers`.
        is_cut_off = layer and int(layer[1]) >= len(self._spec.layers)
        is_unused = name.startswith(self._spec.unused) or UNUSED.match(name)
        if is_cut_off or is_unused or NOT_TEXT.match(name):
            return True
        if not quantization or quantization.source_dtype:
            return False
        is_zero = UNUSED_IF_ZERO.match(name) and not self._files.read(name).float().any()
        return bool(is_zero or UNUSED_IF_QUANTIZED.match(name))

    def _check_plain(self, name: str, shape: tuple[int, ...]) -> None:
        place = self._files.find(name)
        if place.dtype not in FLOAT_TYPES:
            raise ValueError(
                f"{place.key} is {place.dtype}, but config.json gives it no supported quantization"
            )
        place.check_shape(shape)


def _open(model: str, lora_targets: LoraTargets, prefixes: tuple[str, ...]) -> TensorFiles:
    """Open the files, and give their tensors the spec's names. Tied tables get both."""
    files = TensorFiles(fetch_weights(model, prefixes))
    places = files.places = {
        renamed(name, TOWER_RENAMES if VISION.match(name) else lora_targets.renames): place
        for name, place in files.places.items()
    }
    # A tied checkpoint may hold either table, or both. One that pools may have no LM head; the
    # embedding then stands in for it, and `Capacity.generates` is false.
    if lora_targets.tied or lora_targets.task != "generate":
        tables = f"{lora_targets.embedding}.", f"{lora_targets.head}."
        held = [{n: places[n] for n in places if n.startswith(table)} for table in tables]
        for own, other in (0, 1), (1, 0):
            if not any("weight" in name for name in held[own]):
                places |= {n.replace(tables[other], tables[own]): p for n, p in held[other].items()}
    return files
