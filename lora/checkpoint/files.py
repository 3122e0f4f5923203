"""Opening a PEFT adapter folder, and checking its tensors."""

from collections.abc import Collection
from pathlib import Path

from lora.checkpoint.bind import bind
from lora.checkpoint.config import AdapterConfig
from lora.checkpoint.digest import digest_of
from lora.checkpoint.folder import CONFIG, INDEX, adapter_files, weight_files
from lora.checkpoint.plan import LoadPlan
from lora.checkpoint.refusal import RefusedError
from lora.checkpoint.tensors import Tensors
from lora.layout import LoraTargets


def open_tensors(folder: Path) -> Tensors:
    """Open an adapter's weights, which may be sharded.

    Raises `FileNotFoundError` if there is no such folder, and `RefusedError` if a file is missing
    or damaged.
    """
    adapter_files(folder)  # Called for its errors, which say what the folder lacks
    paths = [path for path in weight_files(folder) if not path.name.endswith(INDEX)]
    return Tensors.joined([Tensors.open(path) for path in paths])


def read_plan(
    folder: Path, lora_targets: LoraTargets, copies: Collection[str] | None = None
) -> LoadPlan:
    """Call `bind` on the adapter in a folder. Uses only its config and its tensors' header."""
    header = open_tensors(folder).header
    return bind(lora_targets, AdapterConfig.read((folder / CONFIG).read_bytes()), header, copies)


def checked_digest(folder: Path) -> str:
    """Return an adapter's digest. Raises `RefusedError` if a tensor holds NaN or infinity."""
    tensors = open_tensors(folder)
    if broken := [key for key in tensors.header if not tensors.is_finite(key)]:
        raise RefusedError(*(f"{key} holds NaN or infinite values" for key in broken))
    return digest_of(adapter_files(folder))
