"""The digest that identifies an adapter's files. The controller uses it, and loads no torch."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from lora.checkpoint.folder import adapter_files
from lora.checkpoint.refusal import RefusedError

HASHED_BYTES = 1 << 20  # Bytes hashed between two calls of `pause`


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
