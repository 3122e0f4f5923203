"""Settings from a YAML file."""

from pathlib import Path
from typing import Any

import yaml


def read_config(path: Path) -> dict[str, Any]:
    """Every value stays text, as a flag's does. YAML's own types would read `1:4` as 64."""
    try:
        with path.expanduser().open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    if not isinstance(root, yaml.MappingNode | None):
        raise ValueError(f"{path} must hold lines of the form `setting: value`")
    return _plain(root) or {}


def _plain(node: yaml.Node | None) -> Any:
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return node.value
    mapping = {}
    for key, value in node.value:
        if (name := str(key.value)) in mapping:
            raise ValueError(f"{key.start_mark.name} has {name} twice")
        mapping[name] = _plain(value)
    return mapping
