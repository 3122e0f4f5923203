"""`ModelSpec`: a model's architecture as data, from which `Decoder` is built."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import TypeVar

from lora.layout import SCORE, Axis, LoraTargets, Projection, Task
from worker.models.blocks import (
    CacheSpec,
    LayerSpec,
    NormSpec,
    Parameter,
    PerLayerInputsSpec,
    RopeSpec,
    RouterSpec,
    VectorSpec,
)
from worker.models.quantization import Quantization
from worker.models.scheme import Scheme
from worker.models.vision import VisionSpec

T = TypeVar("T")


def parts_of(spec: object, kind: type[T]) -> Iterator[T]:
    """Everything of this type within a spec or a tuple of specs, in the order of their fields."""
    if isinstance(spec, kind):
        yield spec
    elif isinstance(spec, tuple):
        for item in spec:
            yield from parts_of(item, kind)
    elif is_dataclass(spec) and not isinstance(spec, Projection | RopeSpec | Axis):
        for field in fields(spec):
            yield from parts_of(getattr(spec, field.name), kind)


@dataclass(frozen=True)
class ModelSpec:
    """A whole model, unsharded. The spec is the same on every rank."""

    vocabulary: Axis
    hidden: Axis
    heads: Axis  # the query heads
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied: bool  # whether the embedding and the head share their weights
    max_model_len: int  # the longest sequence that the model is defined for
    dtype: str  # the dtype that `config.json` declares
    tied_by_default: bool = False  # only the model class says that the tables are tied
    overflows_float16: bool = False  # its activations do, whatever `dtype` says
    embedding: str = "model.embed_tokens"
    embedding_gain: float = 1.0  # multiplies the embeddings
    per_layer_inputs: PerLayerInputsSpec | None = None
    substitutes: tuple[tuple[int, int], ...] = ()  # (token, the token that is embedded for it)
    logit_gain: float = 1.0
    logit_cap: float | None = None  # soft cap on the final logits
    multimodal: bool = False  # its adapters may contain towers' tensors
    vision: VisionSpec | None = None  # if images are served
    task: Task = "generate"
    labels: int = 0  # the outputs of a classifier's head
    pad_token_id: int | None = None  # a sequence classifier passes over it
    score_bias: bool = False  # whether that head has a bias
    renames: tuple[tuple[str, str], ...] = ()  # as in `LoraTargets`
    unused: tuple[str, ...] = ()  # as in `LoraTargets`
    quantization: Quantization | None = None

    def parts(self, kind: type[T]) -> list[T]:
        return list(parts_of((self.final_norm, self.per_layer_inputs, self.layers), kind))

    @cached_property
    def lora_targets(self) -> LoraTargets:
        tables = [self.per_layer_inputs.table] if self.per_layer_inputs else []
        vision = self.vision
        return LoraTargets(
            projections=tuple(self.parts(Projection)),
            vectors=tuple(vector.modules for vector in self.parts(VectorSpec)),
            vocabulary=self.vocabulary,
            hidden=self.hidden,
            tied=self.tied,
            ties_token_rows=self.tied or self.tied_by_default,
            multimodal=self.multimodal,
            embedding=self.embedding,
            renames=self.renames,
            unused=self.unused,
            fixed=frozenset([*tables, *(parameter.name for parameter in self.parts(Parameter))]),
            resizable=not tables,
            task=self.task,
            labels=self.labels,
            tower=(lambda: vision.tower_shapes) if vision else None,
        )

    @cached_property
    def caches(self) -> list[CacheSpec]:
        return list(dict.fromkeys(self.parts(CacheSpec)))

    @cached_property
    def input_width(self) -> int:
        """The width of a row of the decoder's input.

        That is an embedding, and then either per-layer embeddings or an image's deepstack features.
        """
        deepstack = self.vision.deepstack * self.hidden.width if self.vision else 0
        return deepstack + sum(
            w for name, w in self.tables.items() if name != self.lora_targets.head
        )

    @cached_property
    def tables(self) -> dict[str, int]:
        """The width of each matrix that has a row for each token, by module name."""
        widths = dict.fromkeys((self.embedding, self.lora_targets.head), self.hidden.width)
        if own := self.per_layer_inputs:
            widths[own.table] = own.projection.modules[0].width
        return widths

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The unsharded shape of each projection's and each table's weight, by module name."""
        shapes = {name: (self.vocabulary.width, width) for name, width in self.tables.items()}
        projections = self.lora_targets.projections
        return shapes | {m.name: (m.width, p.input.width) for p in projections for m in p.modules}

    @cached_property
    def schemes(self) -> dict[str, Scheme]:
        """The modules that `quantization` says are quantized. A checkpoint may hold others."""
        if not self.quantization:
            return {}
        # Quantizers convert `nn.Linear` modules, which embeddings and most routers are not.
        kept = {own.logits.modules[0].name for own in self.parts(RouterSpec) if not own.is_linear}
        kept |= {name for name in self.tables if self.tied or name != self.lora_targets.head}
        expected = self.quantization.expected
        found = {
            n: expected(n, inputs) for n, (_, inputs) in self.matrices.items() if n not in kept
        }
        return {name: scheme for name, scheme in found.items() if scheme}

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The unsharded and unpacked shape of every tensor that the decoder reads, by name."""
        lora_targets = self.lora_targets
        shapes: dict[str, tuple[int, ...]] = {f"{n}.weight": s for n, s in self.matrices.items()}
        shapes |= {m.vector_name: (m.width,) for group in lora_targets.vectors for m in group}
        modules = (
            module for projection in lora_targets.projections for module in projection.modules
        )
        shapes |= {f"{module.name}.bias": (module.width,) for module in modules if module.bias}
        if self.labels:
            shapes[f"{SCORE}.weight"] = self.labels, self.hidden.width
            shapes |= {f"{SCORE}.bias": (self.labels,)} if self.score_bias else {}
        return shapes | {p.name: (p.module.width, *p.trailing) for p in self.parts(Parameter)}

    @property
    def num_layer_params(self) -> int:
        """The number of parameters in all the layers' projection matrices."""
        return sum(
            p.input.width * m.width for p in self.lora_targets.projections for m in p.modules
        )
