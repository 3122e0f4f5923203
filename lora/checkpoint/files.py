"""Reading a PEFT adapter folder."""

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

HASHED_BYTES = 1 << 20  # at a time


def open_tensors(folder: Path) -> Tensors:
    adapter_files(folder)  # it explains a folder that holds no adapter
    paths = [path for path in weight_files(folder) if not path.name.endswith(INDEX)]
    return Tensors.joined([Tensors.open(path) for path in paths])


def read_plan(
    folder: Path, lora_targets: LoraTargets, copies: Collection[str] | None = None
) -> LoadPlan:
    """Bind an adapter to a model from its config and its tensors' header alone."""
    header = open_tensors(folder).header
    return bind(lora_targets, AdapterConfig.read((folder / CONFIG).read_bytes()), header, copies)


def checked_digest(folder: Path) -> str:
    """The adapter's identity, given once every value has been found finite."""
    tensors = open_tensors(folder)
    if broken := [key for key in tensors.header if not tensors.is_finite(key)]:
        raise RefusedError(*(f"{key} holds NaN or infinite values" for key in broken))
    return digest_of(adapter_files(folder))


def digest_of(files: Iterable[Path], pause: Callable[[], None] = lambda: None) -> str:
    """`pause` is called between small pieces of the work."""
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
    """Whether a folder still holds the very files that have this digest."""
    try:
        return digest_of(adapter_files(folder), pause) == digest
    except (RefusedError, FileNotFoundError):
        return False


def stamp_of(files: Iterable[Path]) -> str:
    """A quick stand-in for a digest. Any write changes it, since no program can set a ctime."""
    stats = [(file.name, file.stat()) for file in files]
    facts = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
