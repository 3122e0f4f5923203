"""The application for `serve run`, `serve deploy` and a RayService."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cluster.serve.application import application
from cluster.serve.runtime import available_gpus
from deploy.preflight import Preflight
from deploy.settings import Settings

LEAST_SEXAGESIMAL = 61  # what YAML makes of 1:1


def build(arguments: Mapping[str, Any]) -> Any:
    settings = Settings(**arguments)
    if isinstance(count := arguments.get("replicas"), int) and count >= LEAST_SEXAGESIMAL:
        raise ValueError(
            f"YAML reads replicas: {count // 60}:{count % 60} as {count}; put either in quotes"
        )
    config = Preflight(settings, settings.device_among(available_gpus)).store()
    # Serve decides where to listen here, and by default that is every interface.
    on_loopback = config.access.on_loopback and "host" in settings.model_fields_set
    return application(replace(config, access=replace(config.access, on_loopback=on_loopback)))
