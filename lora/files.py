"""Reading a PEFT adapter folder."""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path

from lora.bind import bind
from lora.config import AdapterConfig
from lora.folder import CONFIG, adapter_files
from lora.layout import Surface
from lora.plan import LoadPlan
from lora.refusal import RefusedError
from lora.tensors import Tensors


def open_tensors(folder: Path) -> Tensors:
    return Tensors.open(adapter_files(folder)[1])


def read_plan(folder: Path, surface: Surface, copies: Collection[str] | None = None) -> LoadPlan:
    """Bind an adapter to a model from its config and its tensors' header alone."""
    header = open_tensors(folder).header
    return bind(surface, AdapterConfig.read((folder / CONFIG).read_bytes()), header, copies)


def checked_digest(folder: Path) -> str:
    """The adapter's identity, given once every value has been found finite."""
    tensors = open_tensors(folder)
    if broken := [key for key in tensors.header if not tensors.is_finite(key)]:
        raise RefusedError(*(f"{key} holds NaN or infinite values" for key in broken))
    return digest_of(adapter_files(folder))


def digest_of(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
