"""Opening a PEFT adapter folder, and computing the digest that identifies its contents."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from lora.checkpoint.bind import bind
from lora.checkpoint.config import AdapterConfig
from lora.checkpoint.folder import CONFIG, INDEX, adapter_files, weight_files
from lora.checkpoint.plan import LoadPlan
from lora.checkpoint.refusal import RefusedError
from lora.checkpoint.tensors import Tensors
from lora.layout import LoraTargets

HASHED_BYTES = 1 << 20  # Bytes hashed between two calls of `pause`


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


def digest_of(files: Iterable[Path], pause: Callable[[], None] = lambda: None) -> str:
    """Return a SHA-256 hex digest of the files' names and contents, in the order given.

    `pause` is called after each block, so that a background thread can yield the CPU.
    """
    digest = hashlib.sha256()
    for path in files:
        content = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(HASHED_BYTES):
                content.update(block)
                pause()
        digest.update(path.name.encode() + content.digest())
    return digest.hexdigest()


def is_intact(folder: Path, digest: str, pause: Callable[[], None] = lambda: None) -> bool:
    """Return whether the adapter in a folder has this digest. False if files are missing."""
    try:
        return digest_of(adapter_files(folder), pause) == digest
    except (RefusedError, FileNotFoundError):
        return False


def stamp_of(files: Iterable[Path]) -> str:
    """Return a hash of the files' metadata, to detect changes without reading their contents.

    The hash includes ctime, which every write updates and no program can set.
    """
    stats = [(file.name, file.stat()) for file in files]
    facts = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
