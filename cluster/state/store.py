"""Private copies of adapters, so that their sources may change or vanish."""

import hashlib
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from cluster.state.storage import STAGING, FullError, StateError, Storage, is_full, local_copy
from lora.checkpoint.files import is_intact
from lora.checkpoint.folder import CONFIG, adapter_files

FILES = "files"
MANIFEST = "manifest.json"
FOLDER = re.compile(rf"[0-9a-f]{{64}}-[0-9a-f]{{8}}|{STAGING}\w+")


class DamagedError(StateError):
    def __init__(self, location: str) -> None:
        super().__init__(f"the files in {location} are damaged; load the adapter again")


def digest_in(folder: str) -> str:
    return folder.partition("-")[0]


class Manifest(BaseModel):
    """What was learnt from an adapter's large files, so that an ingress need not fetch them."""

    tensors: dict[str, tuple[tuple[int, ...], str]]  # shape and type
    copies: frozenset[str]  # tables that only repeat the base model's rows
    text_files: list[str]
    text_digest: str
    # Both are empty in a manifest that release 0.1 wrote.
    tables_digest: str = ""  # of the base model's tables, for which `copies` holds
    config_digest: str = ""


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
                    copy = folder / file.relative_to(source)
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, copy)
                yield Path(folder)
            except OSError as error:
                if is_full(error):  # which is not the source's fault
                    raise FullError(f"there is no room for a copy in {folder}") from error
                raise

    def publish(self, staged: Path, digest: str, manifest: Manifest) -> str:
        folder = f"{digest}-{secrets.token_hex(4)}"
        (staged / MANIFEST).write_text(manifest.model_dump_json())
        self._storage.publish(staged, f"{FILES}/{folder}")
        return folder

    def describe(self, folder: str) -> tuple[bytes, Manifest]:
        """An adapter's config and manifest. Raises `DamagedError`."""
        try:
            config, data = (
                self._storage.read(f"{FILES}/{folder}/{name}") for name in (CONFIG, MANIFEST)
            )
            manifest = Manifest.model_validate_json(data)
        except (FileNotFoundError, ValidationError) as error:
            raise DamagedError(self.location(folder)) from error
        if manifest.config_digest not in ("", hashlib.sha256(config).hexdigest()):
            raise DamagedError(self.location(folder))
        return config, manifest

    def is_sound(self, folder: str, expected: Manifest) -> bool:
        """Whether a folder still has the digest in its name, and its manifest is true."""
        try:
            _, manifest = self.describe(folder)
        except DamagedError:
            return False
        facts = {"tensors", "text_files", "text_digest"}
        if manifest.model_dump(include=facts) != expected.model_dump(include=facts):
            return False
        with local_copy(self.location(folder)) as copy:
            return is_intact(Path(copy), digest_in(folder))

    def location(self, folder: str) -> str:
        return f"{self._storage.location}/{FILES}/{folder}"

    def folders(self) -> set[str]:
        """Ours alone, whatever else someone keeps here."""
        return set(filter(FOLDER.fullmatch, self._storage.children(FILES)))

    def remove(self, folders: Iterable[str]) -> None:
        self._storage.remove([f"{FILES}/{folder}" for folder in folders])
