"""Reads the YAML file of settings that `--config` names."""

from pathlib import Path
from typing import Any

import yaml


def read_config(path: Path) -> dict[str, Any]:
    """Read the file as a mapping whose scalars stay strings, like the values of flags.

    YAML's own typing would read `replicas: 1:4` as the base-60 integer 64. A null becomes `None`.
    Inside a JSON setting that is written as a mapping, numbers and booleans keep their types.

    Raises `ValueError` if the file cannot be read, is not a mapping, or repeats a key.
    """
    try:
        with path.expanduser().open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    if not isinstance(root, yaml.MappingNode | None):
        raise ValueError(f"{path} must hold lines of the form `setting: value`")
    settings: dict[str, Any] = _plain(root) or {}
    for key, node in root.value if root else ():
        # A mapping under `lora-modules` or `lora-paths` holds names and paths, which are text.
        if isinstance(node, yaml.MappingNode) and not key.value.lstrip("-").startswith("lora"):
            try:
                settings[key.value] = yaml.safe_load(yaml.serialize(node))
            except yaml.YAMLError as error:
                raise ValueError(f"{path} cannot be read: {error}") from error
    return settings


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
