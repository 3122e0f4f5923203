"""The application for `serve run`, `serve deploy` and a RayService."""

from collections.abc import Mapping
from typing import Any

from cluster.serve.application import application
from cluster.serve.runtime import available_gpus
from deploy.config.settings import Settings, without_nulls
from deploy.preflight import Preflight

LEAST_SEXAGESIMAL = 61  # what YAML makes of 1:1


def build(arguments: Mapping[str, Any]) -> Any:
    settings = Settings(**without_nulls(arguments))
    if isinstance(count := arguments.get("replicas"), int) and count >= LEAST_SEXAGESIMAL:
        raise ValueError(
            f"YAML reads replicas: {count // 60}:{count % 60} as {count}; put either in quotes"
        )
    if "host" not in settings.model_fields_set:
        settings.host = "0.0.0.0"  # Serve decides where to listen here, and that is its default
    return application(Preflight(settings, settings.device_among(available_gpus)).store())
