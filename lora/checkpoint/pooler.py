"""How hidden states become an embedding or class probabilities, from a model's or adapter's files.

PEFT saves none of this. It is in a model's `config.json` and in sentence-transformers' files.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lora.checkpoint.folder import MODEL_CONFIG, MODULES, POOLING_CONFIG
from lora.checkpoint.refusal import RefusedError

# vLLM's name for each of sentence-transformers' modes, in its newer and its older spelling.
POOLING_TYPES = {
    "lasttoken": "LAST", "mean": "MEAN", "mean_tokens": "MEAN", "cls": "CLS", "cls_token": "CLS",
}  # fmt: skip
KNOWN_MODULES = "Transformer", "Pooling", "Normalize"


@dataclass(frozen=True)
class Pooler:
    pooling_type: str = "LAST"  # or MEAN, or CLS for the first token; of an embedding
    normalize: bool = True  # an embedding
    use_activation: bool = True  # on a classifier's scores
    labels: tuple[tuple[int, str], ...] = ()  # `id2label`
    problem_type: str | None = None
    pad_token_id: int | None = None  # a sequence is classified at its last other token

    def with_files(self, folder: Path, edits: Mapping[str, Any] | None = None) -> "Pooler":
        """A copy with what the folder's files state. Raises `RefusedError`.

        `edits` replace fields of its `config.json`.
        """
        try:
            config = (_read(folder / MODEL_CONFIG) or {}) | dict(edits or {})
            return replace(self, **_classifier_fields(config), **_embedder_fields(folder))
        except RefusedError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            names = f"{MODEL_CONFIG}, {MODULES} or {POOLING_CONFIG}"
            raise RefusedError(f"{names} cannot be read: {error!r:.200}") from error

    def overridden(self, config: Mapping[str, Any]) -> "Pooler":
        """A copy with `--pooler-config` applied. Raises `ValueError`."""
        fields: dict[str, Any] = {}
        for name, value in ((k, v) for k, v in config.items() if v is not None):
            if name in ("pooling_type", "seq_pooling_type") and value in POOLING_TYPES.values():
                fields["pooling_type"] = value
            elif name == "normalize" and isinstance(value, bool):
                fields["normalize"] = value
            elif name in ("use_activation", "activation", "softmax") and isinstance(value, bool):
                fields = {"normalize": value} | fields | {"use_activation": value}  # as in vLLM
            else:
                raise ValueError(
                    f"--pooler-config sets {name} to {value!r}, which is not supported"
                )
        return replace(self, **fields)


def _classifier_fields(config: dict[str, Any]) -> dict[str, Any]:
    config = (config.get("text_config") or {}) | config
    fields = {name: config[name] for name in ("problem_type", "pad_token_id") if name in config}
    if labels := config.get("id2label"):
        fields["labels"] = tuple((int(index), str(label)) for index, label in labels.items())
    return fields


def _embedder_fields(folder: Path) -> dict[str, Any]:
    if (modules := _read(folder / MODULES)) is None:
        return {}
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if unknown := [kind for kind in kinds if kind not in KNOWN_MODULES]:
        raise RefusedError(f"{MODULES} lists a {unknown[0]:.80} module, which is not supported")
    if (config := _read(folder / POOLING_CONFIG)) is None:
        raise RefusedError(f"there is a {MODULES}, but no {POOLING_CONFIG}")
    switches = (name for name, is_on in config.items() if is_on is True)
    modes = config.get("pooling_mode") or [
        name.removeprefix("pooling_mode_") for name in switches if name.startswith("pooling_mode_")
    ]
    if (mode := modes if isinstance(modes, str) else "+".join(modes)) not in POOLING_TYPES:
        raise RefusedError(f"{POOLING_CONFIG} asks for {mode!r:.80}, which is not supported")
    return {"pooling_type": POOLING_TYPES[mode], "normalize": "Normalize" in kinds}


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else None
