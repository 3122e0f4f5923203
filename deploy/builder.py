"""Builds the Ray Serve application for `serve run`, `serve deploy` and a KubeRay RayService."""

from collections.abc import Mapping
from typing import Any

from cluster.serve.application import application
from cluster.serve.runtime import available_gpus
from deploy.config.settings import Settings, without_nulls
from deploy.preflight import Preflight

# YAML 1.1 reads an unquoted MIN:MAX as a base-60 integer, and the smallest range, 1:1, as 61.
MIN_SEXAGESIMAL = 61


def build(arguments: Mapping[str, Any]) -> Any:
    """Check the settings, store the start-up adapters, and return the bound Serve application.

    `arguments` are the `args` of a Serve config file. Raises `ValueError` or `OSError`.
    """
    settings = Settings(**without_nulls(arguments))
    if settings.route_prefix != "/":
        raise ValueError("here Serve sets the route prefix; give route_prefix beside import_path")
    if isinstance(count := arguments.get("replicas"), int) and count >= MIN_SEXAGESIMAL:
        raise ValueError(
            f"YAML reads replicas: {count // 60}:{count % 60} as {count}; put either in quotes"
        )
    if "host" not in settings.model_fields_set:
        # Serve's own config sets the listening address here, so assume its default. The value only
        # decides the access rules, which are stricter off loopback.
        settings.host = "0.0.0.0"
    return application(Preflight(settings, settings.resolve_device(available_gpus)).store())
