"""Resolving an adapter's source, a path or a Hugging Face hub id, to a local folder."""

import os
import re
from pathlib import Path

from lora.checkpoint.folder import CONFIG, KNOWN_FILES, SHARD, TEXT_FILES, WEIGHT_FILES, shard_names
from worker.models.hub import Snapshot

FOLDERS = r"(?:/\w[\w.=-]*)*"
# `owner/name`, with an optional `@revision` and an optional subfolder before or after the revision.
# `refs/pr/1` is read as a revision, and not as a revision with a subfolder.
HUB_ID = re.compile(
    rf"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?P<before>{FOLDERS})"
    rf"(?:@(?P<revision>(?:refs/\w+/)?\w[\w.-]*)(?P<after>{FOLDERS}))?/?"
)


class OutOfBoundsError(ValueError):
    """The source is a path that the caller is not allowed to load from."""


def locate_within(source: str, root: Path | None) -> Path:
    """Resolve an untrusted caller's source: a folder under `root`, or a hub id to download.

    Raises `OutOfBoundsError` for any other path, and `OSError` if a download fails. The error is
    the same whether or not a path outside the root exists, so callers cannot probe the file system.
    """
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


def locate_adapter(source: str, working_dir: Path, home: Path | None = None) -> Path:
    """Resolve a trusted caller's source: any path, or a hub id, which is downloaded.

    `owner/name` is a hub id unless `working_dir` has an entry named `owner`. A path is not checked
    for existence. Raises `OSError` if a download fails.
    """
    hub_id = HUB_ID.fullmatch(source)
    if not hub_id or (working_dir / hub_id["owner"]).exists():
        is_at_home = source.startswith("~/")
        return (home or Path.home()) / source[2:] if is_at_home else working_dir / source
    return _fetch(hub_id)


def _fetch(hub_id: re.Match[str]) -> Path:
    """Download an adapter's config, weights and tokenizer files, and return their folder."""
    subfolder = (hub_id["before"] + (hub_id["after"] or "")).lstrip("/")
    try:
        snapshot = Snapshot(hub_id["repository"], hub_id["revision"] or "main", CONFIG, subfolder)
    except OSError as error:
        message = f"{hub_id[0]} is not a folder here, nor an adapter on the hub: {error}"
        raise type(error)(message) from error
    weights = next(filter(None, map(snapshot.fetch, WEIGHT_FILES)), None)
    for name in [*(shard_names(weights) if weights else ()), *TEXT_FILES]:
        snapshot.fetch(name)
    return snapshot.folder
