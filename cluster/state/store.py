"""Private copies of adapters, so that their sources may change or vanish."""

import errno
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from cluster.state.storage import STAGING, StateError, Storage
from lora.folder import CONFIG, adapter_files

FILES = "files"
MANIFEST = "manifest.json"
FOLDER = re.compile(rf"[0-9a-f]{{64}}-[0-9a-f]{{8}}|{STAGING}\w+")


class Manifest(BaseModel):
    """What was learnt from an adapter's large files, so that an ingress need not fetch them."""

    tensors: dict[str, tuple[tuple[int, ...], str]]  # shape and type
    copies: frozenset[str]  # tables that only repeat the base model's rows
    text_files: list[str]
    text_digest: str


class Store:
    """A folder's name is its digest and a random part, and is used once.

    So files that are being collected can never be those that another writer has just stored.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @contextmanager
    def staged(self, source: Path) -> Iterator[Path]:
        """A copy to judge, which no trainer can rewrite meanwhile."""
        files = adapter_files(source)
        with self._storage.staging(FILES) as folder:
            try:
                for file in files:
                    shutil.copyfile(file, Path(folder, file.name))
                yield Path(folder)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):  # which is not the source's fault
                    raise StateError(f"there is no room for a copy in {folder}") from error
                raise

    def publish(self, staged: Path, digest: str, manifest: Manifest) -> str:
        folder = f"{digest}-{secrets.token_hex(4)}"
        (staged / MANIFEST).write_text(manifest.model_dump_json())
        self._storage.publish(staged, f"{FILES}/{folder}")
        return folder

    def describe(self, folder: str) -> tuple[bytes, Manifest]:
        """An adapter's config and manifest."""
        try:
            config, manifest = (
                self._storage.read(f"{FILES}/{folder}/{name}") for name in (CONFIG, MANIFEST)
            )
            return config, Manifest.model_validate_json(manifest)
        except (FileNotFoundError, ValidationError) as error:
            message = f"the files in {self.location(folder)} are damaged; load the adapter again"
            raise StateError(message) from error

    def location(self, folder: str) -> str:
        return f"{self._storage.location}/{FILES}/{folder}"

    def folders(self) -> set[str]:
        """Ours alone, whatever else someone keeps here."""
        return set(filter(FOLDER.fullmatch, self._storage.children(FILES)))

    def remove(self, folders: Iterable[str]) -> None:
        self._storage.remove([f"{FILES}/{folder}" for folder in folders])
