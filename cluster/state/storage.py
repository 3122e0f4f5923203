"""The file operations that a state dir needs, implemented for a local folder and for a bucket."""

import errno
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Protocol

import fsspec

STAGING = "staging-"  # the name prefix of files and folders that are still being written
# Seconds to wait before each attempt to create a file in a bucket. AWS answers 409 while another
# write to the same name is in progress, and that write may yet fail.
CREATE_DELAYS_S = 0, 0.05, 0.2, 0.5, 1, 2


class StateError(OSError):
    """The state dir cannot be used, temporarily or permanently."""


class FullError(StateError):
    """The state dir's disk is full, or its quota is used up."""


class Storage(Protocol):
    """Blocking file operations, on paths relative to the state dir.

    A write is durable when its call returns. Failures raise `StateError`, except where `read` and
    `create` say otherwise.
    """

    location: str  # the state dir's absolute path or URI

    def read(self, path: str) -> bytes:
        """Return a file's content. Raises `FileNotFoundError` if there is no such file."""

    def read_part(self, path: str, start: int, length: int) -> bytes:
        """Return up to `length` bytes of a file, from `start` on."""

    def create(self, path: str, data: bytes) -> None:
        """Create a file atomically. Raises `FileExistsError` if it exists, even in a race."""

    def children(self, folder: str) -> set[str]:
        """The names directly inside a folder. A missing folder has none."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of each file under a folder, by its path from there."""

    def remove(self, paths: list[str]) -> None:
        """Delete files and whole folders. Missing ones are ignored."""

    def staging(self, parent: str) -> AbstractContextManager[str]:
        """A temporary local folder to fill, which can then be published inside `parent`."""

    def publish(self, staged: Path, folder: str) -> None:
        """Store the files of a staging folder as `folder`. In a bucket this is not atomic."""


def is_remote(location: str) -> bool:
    return "://" in location


def absolute_location(given: str) -> str:
    """Normalize a folder as a user typed it, to a remote URI or an absolute path."""
    if is_remote(given := given.removeprefix("file://")):
        return given.rstrip("/")
    return str(Path(given).expanduser().absolute())


def open_storage(location: str) -> Storage:
    return Bucket(location) if is_remote(location) else Folder(location)


@contextmanager
def local_copy(folder: str, names: list[str] | None = None) -> Iterator[str]:
    """Yield a local path with the files of `folder`, which is a full path or URI.

    A local folder is yielded as it is. From a bucket, the files in `names`, or else all files, are
    downloaded to a temporary folder.
    """
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="polyrank-") as copy:
        Bucket(folder).download(Path(copy), names)
        yield copy


class Folder:
    """`Storage` in a local or mounted folder. The file system must support hard links."""

    def __init__(self, location: str) -> None:
        self.location, self._root = location, Path(location)

    def read(self, path: str) -> bytes:
        with _as_state_error(self.location, FileNotFoundError):
            return (self._root / path).read_bytes()

    def read_part(self, path: str, start: int, length: int) -> bytes:
        with _as_state_error(self.location), (self._root / path).open("rb") as file:
            return os.pread(file.fileno(), length, start)

    def create(self, path: str, data: bytes) -> None:
        target = self._root / path
        with _as_state_error(self.location):
            _make_folder(target.parent)
        with _as_state_error(self.location, FileExistsError), self._draft(target.parent) as draft:
            draft.write_bytes(data)
            sync(draft)
            target.hardlink_to(draft)  # unlike a rename, this fails if the name is taken
            sync(target.parent)

    def children(self, folder: str) -> set[str]:
        with _as_state_error(self.location), suppress(FileNotFoundError):
            return set(os.listdir(self._root / folder))
        return set()

    def sizes(self, folder: str) -> dict[str, int]:
        with _as_state_error(self.location):
            files = filter(Path.is_file, (root := self._root / folder).rglob("*"))
            return {str(file.relative_to(root)): file.stat().st_size for file in files}

    def remove(self, paths: list[str]) -> None:
        for path in map(self._root.joinpath, paths):
            with _as_state_error(self.location), suppress(FileNotFoundError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def staging(self, parent: str) -> AbstractContextManager[str]:
        with _as_state_error(self.location):
            _make_folder(self._root / parent)
            return tempfile.TemporaryDirectory(prefix=STAGING, dir=self._root / parent)

    def publish(self, staged: Path, folder: str) -> None:
        target = self._root / folder
        with _as_state_error(self.location):
            # A temporary folder is readable only by its owner, and other nodes may run as other
            # users.
            shutil.copymode(target.parent, staged)
            for path in [*staged.rglob("*"), staged]:
                sync(path)
            staged.rename(target)
            sync(target.parent)

    @staticmethod
    @contextmanager
    def _draft(folder: Path) -> Iterator[Path]:
        """Yield a temporary file name in `folder`, and delete that file on exit."""
        draft = folder / f"{STAGING}{secrets.token_hex(8)}"
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)


class Bucket:
    """`Storage` on any fsspec file system that can create a file exclusively: S3, GCS or Azure."""

    def __init__(self, location: str) -> None:
        self.location = location
        with _as_state_error(location):
            self._fs, self._root = fsspec.url_to_fs(location, use_listings_cache=False)

    def read(self, path: str) -> bytes:
        with _as_state_error(self.location, FileNotFoundError):
            return bytes(self._fs.cat_file(f"{self._root}/{path}"))

    def read_part(self, path: str, start: int, length: int) -> bytes:
        with _as_state_error(self.location):
            return bytes(self._fs.cat_file(f"{self._root}/{path}", start=start, end=start + length))

    def create(self, path: str, data: bytes) -> None:
        with _as_state_error(self.location, FileExistsError):
            for delay in CREATE_DELAYS_S:
                time.sleep(delay)
                try:
                    self._fs.pipe_file(f"{self._root}/{path}", data, mode="create")
                    return
                except OSError as error:
                    status = _s3_status(error)
                    # s3fs raises `FileExistsError` only for a 412 with AWS's body, and not MinIO's.
                    if status == HTTPStatus.PRECONDITION_FAILED:
                        raise FileExistsError(path) from error
                    if status != HTTPStatus.CONFLICT or delay == CREATE_DELAYS_S[-1]:
                        raise

    def children(self, folder: str) -> set[str]:
        with _as_state_error(self.location), suppress(FileNotFoundError):
            paths = self._fs.ls(f"{self._root}/{folder}".rstrip("/"), detail=False)
            return {path.rstrip("/").rpartition("/")[2] for path in paths}
        return set()

    def sizes(self, folder: str) -> dict[str, int]:
        with _as_state_error(self.location):
            found = self._fs.du(root := f"{self._root}/{folder}", total=False)
            return {path.removeprefix(f"{root}/"): size for path, size in found.items()}

    def remove(self, paths: list[str]) -> None:
        if paths:
            with _as_state_error(self.location), suppress(FileNotFoundError):
                self._fs.rm([f"{self._root}/{path}" for path in paths], recursive=True)

    def staging(self, parent: str) -> AbstractContextManager[str]:
        return tempfile.TemporaryDirectory(prefix="polyrank-")

    def publish(self, staged: Path, folder: str) -> None:
        with _as_state_error(self.location):
            for file in filter(Path.is_file, staged.rglob("*")):
                self._fs.put_file(str(file), f"{self._root}/{folder}/{file.relative_to(staged)}")

    def download(self, target: Path, names: list[str] | None) -> None:
        """Copy the files in `names`, or else all files, into the local folder `target`."""
        with _as_state_error(self.location):
            found = names or [
                path.removeprefix(f"{self._root}/") for path in self._fs.find(self._root)
            ]
            for name in found:
                (target / name).parent.mkdir(exist_ok=True)
                self._fs.get_file(f"{self._root}/{name}", str(target / name))


@contextmanager
def _as_state_error(location: str, *expected: type[OSError]) -> Iterator[None]:
    """Turn any exception, except the `expected` types, into `StateError` or `FullError`."""
    try:
        yield
    except Exception as error:  # each cloud's client has exceptions of its own
        if isinstance(error, (StateError, *expected)):
            raise
        kind = FullError if is_full(error) else StateError
        raise kind(f"the --state-dir {location} cannot be used: {error}") from error


def _s3_status(error: OSError) -> int | None:
    """The HTTP status in the botocore error that caused an s3fs error, if there is one."""
    response = getattr(error.__cause__, "response", None)
    metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    status: int | None = metadata.get("HTTPStatusCode")
    return status


def is_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _make_folder(folder: Path) -> None:
    """Create a folder and its missing parents, and make each durable with fsync."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
