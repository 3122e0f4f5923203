"""`--hf-overrides`: edits to a model's `config.json`."""

from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING

ROPE = "rope_parameters", "rope_scaling"  # transformers' name, and its older one
# The parameters that a change of RoPE's scaling leaves as they are, unless it gives them too.
KEPT = "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"
OF_TEXT = (*ROPE, "rope_theta", "max_position_embeddings")


def overridden(stated: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`config.json`'s fields with the edits. Raises `ValueError` for one that has no effect."""
    fields = dict(stated)
    for name, value in overrides.items():
        if name in OF_TEXT and isinstance(fields.get("text_config"), dict):
            name, value = "text_config", {name: value}
        if name.endswith("_config") and isinstance(value, dict) and fields.get(name):
            fields[name] = overridden(fields[name], value)
        elif name in ROPE or name == "rope_theta":
            fields |= _with_rope(fields, name, value)
        elif name in fields or _is_known(name, fields.get("model_type", "")):
            fields[name] = value
        else:
            raise ValueError(f"--hf-overrides sets {name}, which the model's config does not have")
    return fields


def _with_rope(fields: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    place = ROPE[0] if fields.get(ROPE[0]) else ROPE[1]
    old, new = fields.get(place) or {}, {name: value} if name == "rope_theta" else value or {}
    if not isinstance(new, dict) or any(isinstance(own, dict) for own in old.values()):
        raise ValueError(f"--hf-overrides cannot set {name} so; edit a copy of config.json")
    if name == "rope_theta":
        return new | ({place: old | new} if name in old else {})
    return {place: {key: old[key] for key in KEPT if key in old} | new or None}


def _is_known(name: str, model_type: str) -> bool:
    return model_type not in CONFIG_MAPPING or hasattr(CONFIG_MAPPING[model_type](), name)
