"""Finding an adapter that is named by a path or by a hub id."""

import re
from pathlib import Path

from transformers.utils.hub import cached_file

from lora.folder import CONFIG, PICKLED_WEIGHTS, TEXT_FILES, WEIGHTS

HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+")


def locate_adapter(source: str, working_dir: Path) -> Path:
    """A local folder. `owner/name` is a hub id, unless there is a folder `owner`."""
    hub_id = HUB_ID.fullmatch(source)
    if not hub_id or (working_dir / hub_id["owner"]).exists():
        return working_dir / (Path.home() / source[2:] if source.startswith("~/") else source)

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
