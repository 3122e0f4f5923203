"""Resolving an adapter's source, a path, a bucket's URI or a hub id, to a local folder."""

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import fsspec

from lora.checkpoint.folder import (
    CONFIG,
    KNOWN_FILES,
    POOLER_FILES,
    SHARD,
    TEXT_FILES,
    WEIGHT_FILES,
    shard_names,
)
from worker.models.hub import Snapshot

FOLDERS = r"(?:/\w[\w.=-]*)*"
# `owner/name`, with an optional `@revision` and an optional subfolder before or after the revision.
# `refs/pr/1` is read as a revision, and not as a revision with a subfolder.
HUB_ID = re.compile(
    rf"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?P<before>{FOLDERS})"
    rf"(?:@(?P<revision>(?:refs/\w+/)?\w[\w.-]*)(?P<after>{FOLDERS}))?/?"
)
BUCKET = re.compile(r"(s3a?|gs|gcs|az|abfss?)://")


class OutOfBoundsError(ValueError):
    """The source is a path that the caller is not allowed to load from."""


def locate_within(source: str, root: Path | None, scratch: Path) -> Path:
    """Resolve an untrusted caller's source: a folder under `root`, or a hub id or URI to download.

    Raises `OutOfBoundsError` for any other path, and `OSError` if a download fails. The error is
    the same whether or not a path outside the root exists, so callers cannot probe the file system.
    """
    if BUCKET.match(source):
        return _download(source, scratch)
    hub_id = HUB_ID.fullmatch(source)
    if hub_id and not (root and (root / hub_id["owner"]).exists()):
        return _fetch(hub_id)
    if root is None:
        raise OutOfBoundsError("upload the adapter, or start the server with --adapter-root")
    folder = Path(os.path.realpath(root / source))
    # A folder inside the root may still contain symlinks to files outside it.
    shards = [path for path in folder.glob("*-of-*") if SHARD.fullmatch(path.name)]
    paths = [folder, *(folder / name for name in KNOWN_FILES), *shards]
    if not all(Path(os.path.realpath(path)).is_relative_to(root.resolve()) for path in paths):
        raise OutOfBoundsError(f"{source!r:.300} leads outside --adapter-root")
    return folder


def locate_adapter(
    source: str, working_dir: Path, home: Path | None = None, scratch: Path | None = None
) -> Path:
    """Resolve a trusted caller's source: any path, or a hub id or URI, which is downloaded.

    `owner/name` is a hub id unless `working_dir` has an entry named `owner`. A path is not checked
    for existence. A bucket's files go into `scratch`, or else are kept until the process ends.
    Raises `OSError` if a download fails.
    """
    if BUCKET.match(source):
        return _download(source, scratch or Path(mkdtemp(dir=_downloads().name)))
    hub_id = HUB_ID.fullmatch(source)
    if not hub_id or (working_dir / hub_id["owner"]).exists():
        is_at_home = source.startswith("~/")
        return (home or Path.home()) / source[2:] if is_at_home else working_dir / source
    return _fetch(hub_id)


def _download(uri: str, target: Path) -> Path:
    """Copy the adapter at a bucket's URI into the folder `target`."""

    def fetch(name: str) -> Path | None:
        (path := target / name).parent.mkdir(exist_ok=True)
        try:
            bucket, root = fsspec.url_to_fs(uri.rstrip("/"), use_listings_cache=False)
            bucket.get_file(f"{root}/{name}", str(path))
        except FileNotFoundError:
            path.unlink(missing_ok=True)
            return None
        except Exception as error:  # each cloud's client has exceptions of its own
            raise OSError(f"{uri} cannot be read: {error!s:.200}") from error
        return path

    if not fetch(CONFIG):
        raise FileNotFoundError(f"there is no adapter at {uri}")
    _fetch_files(fetch)
    return target


@cache
def _downloads() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="polyrank-")


def _fetch(hub_id: re.Match[str]) -> Path:
    """Download an adapter's config, weights and tokenizer files, and return their folder."""
    subfolder = (hub_id["before"] + (hub_id["after"] or "")).lstrip("/")
    try:
        snapshot = Snapshot(hub_id["repository"], hub_id["revision"] or "main", CONFIG, subfolder)
    except OSError as error:
        message = f"{hub_id[0]} is not a folder here, nor an adapter on the hub: {error}"
        raise type(error)(message) from error
    _fetch_files(snapshot.fetch)
    return snapshot.folder


def _fetch_files(fetch: Callable[[str], Path | None]) -> None:
    """Fetch all but an adapter's config. `fetch` gives `None` for a file that is absent."""
    weights = next(filter(None, map(fetch, WEIGHT_FILES)), None)
    for name in [*(shard_names(weights) if weights else ()), *TEXT_FILES, *POOLER_FILES]:
        fetch(name)
