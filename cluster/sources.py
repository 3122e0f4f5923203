"""Finding an adapter that is named by a path or by a hub id."""

import os
import re
from pathlib import Path

from transformers.utils.hub import cached_file

from lora.folder import CONFIG, KNOWN_FILES, PICKLED_WEIGHTS, TEXT_FILES, WEIGHTS

HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+")


class OutOfBoundsError(ValueError):
    pass


def locate_within(source: str, root: Path | None) -> Path:
    """A folder under `root` or a hub id. The answer is the same whatever lies outside the root."""
    hub_id = HUB_ID.fullmatch(source)
    if hub_id and not (root and (root / hub_id["owner"]).exists()):
        return _fetch(source)
    if root is None:
        raise OutOfBoundsError("upload the adapter, or start the server with --adapter-root")
    folder = Path(os.path.realpath(root / source))
    # A folder inside may still hold links to files outside.
    paths = [folder, *(folder / name for name in KNOWN_FILES)]
    if not all(Path(os.path.realpath(path)).is_relative_to(root.resolve()) for path in paths):
        raise OutOfBoundsError(f"{source!r:.300} leads outside --adapter-root")
    return folder


def locate_adapter(source: str, working_dir: Path, home: Path | None = None) -> Path:
    """A local folder. `owner/name` is a hub id, unless there is a folder `owner`."""
    hub_id = HUB_ID.fullmatch(source)
    if not hub_id or (working_dir / hub_id["owner"]).exists():
        is_at_home = source.startswith("~/")
        return (home or Path.home()) / source[2:] if is_at_home else working_dir / source
    return _fetch(source)


def _fetch(source: str) -> Path:
    if Path(source).exists():  # in this process's own folder, where transformers would look first
        raise FileNotFoundError(f"{source} is not an adapter folder, nor a hub id")

    def fetch(name: str) -> str | None:
        return cached_file(source, name, _raise_exceptions_for_missing_entries=False)

    try:
        config = cached_file(source, CONFIG)
        if not fetch(WEIGHTS):
            fetch(PICKLED_WEIGHTS)
        for name in TEXT_FILES:
            fetch(name)
    except OSError as error:
        cause = str(error).splitlines()[0]
        raise FileNotFoundError(
            f"{source} is not a folder here, nor an adapter on the hub: {cause}"
        ) from error
    return Path(str(config)).parent
