"""A local folder or a bucket, behind the few operations that a state dir needs."""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import fsspec

STAGING = "staging-"


class StateError(OSError):
    """The state dir cannot be used, for now or for good."""


class FullError(StateError):
    """The state dir's disk has no room."""


class Storage(Protocol):
    """What is written is durable on return. Failures are `StateError`, but for the two named."""

    location: str

    def read(self, path: str) -> bytes:
        """Raises `FileNotFoundError`."""

    def create(self, path: str, data: bytes) -> None:
        """Write a whole file or nothing. Raises `FileExistsError`, even in a race."""

    def children(self, folder: str) -> set[str]: ...

    def remove(self, paths: list[str]) -> None:
        """Files and whole folders, if they are there."""

    def staging(self, parent: str) -> AbstractContextManager[str]:
        """A local folder to fill, and perhaps to `publish` in `parent`."""

    def publish(self, staged: Path, folder: str) -> None: ...


def is_remote(location: str) -> bool:
    return "://" in location


def open_storage(location: str) -> Storage:
    return Bucket(location) if is_remote(location) else Folder(location)


@contextmanager
def local_copy(folder: str, names: list[str] | None = None) -> Iterator[str]:
    """A stored folder, or at least these files of it, on this machine."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="polyrank-") as copy:
        Bucket(folder).download(Path(copy), names)
        yield copy


class Folder:
    def __init__(self, location: str) -> None:
        self.location, self._root = location, Path(location)

    def read(self, path: str) -> bytes:
        with _reported(self.location, FileNotFoundError):
            return (self._root / path).read_bytes()

    def create(self, path: str, data: bytes) -> None:
        target = self._root / path
        with _reported(self.location):
            _make_folder(target.parent)
        with (
            _reported(self.location, FileExistsError),
            self._draft(target.parent) as draft,
        ):
            draft.write_bytes(data)
            _sync(draft)
            target.hardlink_to(draft)  # unlike a rename, this fails if the name is taken
            _sync(target.parent)

    def children(self, folder: str) -> set[str]:
        with _reported(self.location), suppress(FileNotFoundError):
            return set(os.listdir(self._root / folder))
        return set()

    def remove(self, paths: list[str]) -> None:
        for path in map(self._root.joinpath, paths):
            with _reported(self.location), suppress(FileNotFoundError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def staging(self, parent: str) -> AbstractContextManager[str]:
        with _reported(self.location):
            _make_folder(self._root / parent)
            return tempfile.TemporaryDirectory(prefix=STAGING, dir=self._root / parent)

    def publish(self, staged: Path, folder: str) -> None:
        target = self._root / folder
        with _reported(self.location):
            # Other nodes may run as other users, and a temporary folder is its owner's alone.
            shutil.copymode(target.parent, staged)
            for path in [*staged.rglob("*"), staged]:
                _sync(path)
            staged.rename(target)
            _sync(target.parent)

    @staticmethod
    @contextmanager
    def _draft(folder: Path) -> Iterator[Path]:
        draft = folder / f"{STAGING}{secrets.token_hex(8)}"
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)


class Bucket:
    """Any fsspec file system that can create a file exclusively, as S3, GCS and Azure can."""

    def __init__(self, location: str) -> None:
        self.location = location
        with _reported(location):
            self._fs, self._root = fsspec.url_to_fs(location, use_listings_cache=False)

    def read(self, path: str) -> bytes:
        with _reported(self.location, FileNotFoundError):
            return bytes(self._fs.cat_file(f"{self._root}/{path}"))

    def create(self, path: str, data: bytes) -> None:
        with _reported(self.location, FileExistsError):
            self._fs.pipe_file(f"{self._root}/{path}", data, mode="create")

    def children(self, folder: str) -> set[str]:
        with _reported(self.location), suppress(FileNotFoundError):
            paths = self._fs.ls(f"{self._root}/{folder}".rstrip("/"), detail=False)
            return {path.rstrip("/").rpartition("/")[2] for path in paths}
        return set()

    def remove(self, paths: list[str]) -> None:
        if paths:
            with _reported(self.location), suppress(FileNotFoundError):
                self._fs.rm([f"{self._root}/{path}" for path in paths], recursive=True)

    def staging(self, parent: str) -> AbstractContextManager[str]:
        return tempfile.TemporaryDirectory(prefix="polyrank-")

    def publish(self, staged: Path, folder: str) -> None:
        with _reported(self.location):
            for file in filter(Path.is_file, staged.rglob("*")):
                self._fs.put_file(str(file), f"{self._root}/{folder}/{file.relative_to(staged)}")

    def download(self, target: Path, names: list[str] | None) -> None:
        with _reported(self.location):
            found = names or [
                own.removeprefix(f"{self._root}/") for own in self._fs.find(self._root)
            ]
            for name in found:
                (target / name).parent.mkdir(exist_ok=True)
                self._fs.get_file(f"{self._root}/{name}", str(target / name))


@contextmanager
def _reported(location: str, *expected: type[OSError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each cloud's client has exceptions of its own
        if isinstance(error, (StateError, *expected)):
            raise
        kind = FullError if is_full(error) else StateError
        raise kind(f"the --state-dir {location} cannot be used: {error}") from error


def is_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
