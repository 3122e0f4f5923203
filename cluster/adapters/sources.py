"""Finding an adapter that is named by a path or by a hub id."""

import os
import re
from pathlib import Path

from lora.checkpoint.folder import CONFIG, KNOWN_FILES, SHARD, TEXT_FILES, WEIGHT_FILES, shard_names
from worker.models.hub import Snapshot

FOLDERS = r"(?:/\w[\w.=-]*)*"
# `owner/name`, with a folder in it before or after a revision. `refs/pr/1` is one revision.
HUB_ID = re.compile(
    rf"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?P<before>{FOLDERS})"
    rf"(?:@(?P<revision>(?:refs/\w+/)?\w[\w.-]*)(?P<after>{FOLDERS}))?/?"
)


class OutOfBoundsError(ValueError):
    pass


def locate_within(source: str, root: Path | None) -> Path:
    """A folder under `root` or a hub id. The answer is the same whatever lies outside the root."""
    hub_id = HUB_ID.fullmatch(source)
    if hub_id and not (root and (root / hub_id["owner"]).exists()):
        return _fetch(hub_id)
    if root is None:
        raise OutOfBoundsError("upload the adapter, or start the server with --adapter-root")
    folder = Path(os.path.realpath(root / source))
    # A folder inside may still hold links to files outside.
    shards = [path for path in folder.glob("*-of-*") if SHARD.fullmatch(path.name)]
    paths = [folder, *(folder / name for name in KNOWN_FILES), *shards]
    if not all(Path(os.path.realpath(path)).is_relative_to(root.resolve()) for path in paths):
        raise OutOfBoundsError(f"{source!r:.300} leads outside --adapter-root")
    return folder


def locate_adapter(source: str, working_dir: Path, home: Path | None = None) -> Path:
    """A local folder. `owner/name` is a hub id, unless there is a folder `owner`."""
    hub_id = HUB_ID.fullmatch(source)
    if not hub_id or (working_dir / hub_id["owner"]).exists():
        is_at_home = source.startswith("~/")
        return (home or Path.home()) / source[2:] if is_at_home else working_dir / source
    return _fetch(hub_id)


def _fetch(hub_id: re.Match[str]) -> Path:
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
