"""The state dir's own copies of adapters' files, so that the originals may change or be deleted."""

import hashlib
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from cluster.state.storage import STAGING, FullError, StateError, Storage, is_full, local_copy
from lora.checkpoint.digest import is_intact
from lora.checkpoint.folder import CONFIG, adapter_files

FILES = "files"  # the store's folder in the state dir
MANIFEST = "manifest.json"
# The name of an adapter's folder, `<digest>-<random>`, or of a staging folder.
FOLDER = re.compile(rf"[0-9a-f]{{64}}-[0-9a-f]{{8}}|{STAGING}\w+")


class DamagedError(StateError):
    """A stored adapter's files are missing, or do not match their digest."""

    def __init__(self, location: str) -> None:
        super().__init__(f"the files in {location} are damaged; load the adapter again")


def digest_in(folder: str) -> str:
    """The adapter digest in a stored folder's name."""
    return folder.partition("-")[0]


class Manifest(BaseModel):
    """Facts about an adapter, stored beside it so that an ingress need not fetch its large files.

    The field names are a stored format, and must not change.
    """

    tensors: dict[str, tuple[tuple[int, ...], str]]  # each tensor's shape and dtype, by key
    # Keys of the saved embedding and head tensors that only repeat the base model's rows.
    copies: frozenset[str]
    # Relative paths of the adapter's tokenizer, chat template and generation config files.
    text_files: list[str]
    text_digest: str  # the hash of `text_files`, or empty if there are none
    # The hash of the base model's embedding and head that `copies` was computed against. Empty if
    # the adapter saves neither, or if release 0.1 wrote the manifest.
    tables_digest: str = ""
    config_digest: str = ""  # the SHA-256 of the adapter's config; empty if release 0.1 wrote it
    pooler_files: list[str] = []  # like `text_files`, for the files that say how it pools


class Store:
    """Keeps each adapter in an immutable folder. Its methods block, and may raise `StateError`.

    A folder's name is the adapter's digest and a random suffix, and is never reused. So a sweeper
    that deletes an old copy cannot delete one that another writer has just stored.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @contextmanager
    def staged(self, source: Path) -> Iterator[Path]:
        """Copy an adapter to a temporary folder, and yield that for validation and `publish`.

        The copy cannot change after it is validated, even if a trainer overwrites the source.
        """
        files = adapter_files(source)
        with self._storage.staging(FILES) as folder:
            try:
                for file in files:
                    copy = folder / file.relative_to(source)
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, copy)
                yield Path(folder)
            except OSError as error:
                if is_full(error):  # report this as the state dir's error, and not the adapter's
                    raise FullError(f"there is no room for a copy in {folder}") from error
                raise

    def publish(self, staged: Path, digest: str, manifest: Manifest) -> str:
        """Store a staged adapter with its manifest, and return the new folder's name."""
        folder = f"{digest}-{secrets.token_hex(4)}"
        (staged / MANIFEST).write_text(manifest.model_dump_json())
        self._storage.publish(staged, f"{FILES}/{folder}")
        return folder

    def describe(self, folder: str) -> tuple[bytes, Manifest]:
        """Read a stored adapter's config file and manifest. Raises `DamagedError`."""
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

    def is_intact(self, folder: str, expected: Manifest) -> bool:
        """Whether a folder's files match its digest, and its manifest agrees with `expected`.

        This reads all of the adapter's files.
        """
        try:
            _, manifest = self.describe(folder)
        except DamagedError:
            return False
        facts = {"tensors", "text_files", "text_digest"}
        if manifest.model_dump(include=facts) != expected.model_dump(include=facts):
            return False
        with local_copy(self.location(folder)) as copy:
            return is_intact(Path(copy), digest_in(folder))

    def is_whole(self, folder: str) -> bool:
        """Whether a folder has a manifest, and files that match its digest. This reads them all."""
        try:
            return self.is_intact(folder, self.describe(folder)[1])
        except DamagedError:
            return False

    def size(self, folder: str) -> int:
        """The bytes of a stored adapter's own files, or 0 if they are missing."""
        return sum(self.files(folder).values())

    def files(self, folder: str) -> dict[str, int]:
        """The size of each of a stored adapter's own files, by its path in the folder."""
        sizes = self._storage.sizes(f"{FILES}/{folder}")
        return {path: size for path, size in sizes.items() if path != MANIFEST}

    def read_part(self, folder: str, path: str, start: int, length: int) -> bytes:
        return self._storage.read_part(f"{FILES}/{folder}/{path}", start, length)

    def location(self, folder: str) -> str:
        """A stored folder's full path or URI."""
        return f"{self._storage.location}/{FILES}/{folder}"

    def folders(self) -> set[str]:
        """The names of the adapter and staging folders. Entries with other names are ignored."""
        return set(filter(FOLDER.fullmatch, self._storage.children(FILES)))

    def remove(self, folders: Iterable[str]) -> None:
        self._storage.remove([f"{FILES}/{folder}" for folder in folders])
