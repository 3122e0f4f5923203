"""The Serve application: an ingress in front of replicas."""

import logging
import re
from typing import Any

from ray import serve

from cluster.config import ServiceConfig
from cluster.serve.ingress import Ingress
from cluster.serve.replica import TOKEN_CPU, Replica, bundles

NAME = "polyrank"

COMMON: dict[str, Any] = {
    # Engines do their own admission. A full Serve queue would hold up health checks too.
    "max_ongoing_requests": 1_000_000,
    # A start that fails does so for a reason, and trying again would only hide it for minutes.
    "max_constructor_retry_count": 1,
    "graceful_shutdown_wait_loop_s": 0.1,
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}


def application(config: ServiceConfig) -> serve.Application:
    replicas = serve.deployment(
        Replica,
        num_replicas=config.replicas,
        ray_actor_options={"num_cpus": TOKEN_CPU},
        placement_group_bundles=bundles(config),
        placement_group_strategy="PACK",
        health_check_period_s=1,
        **COMMON,
    )
    # One ingress, because the catalogue lives in it.
    ingress = serve.deployment(
        serve.ingress()(Ingress), ray_actor_options={"num_cpus": 0}, **COMMON
    )
    bound: serve.Application = ingress.bind(config, replicas.bind(config))
    return bound


def start(config: ServiceConfig, host: str, port: int) -> None:
    """Return once requests are served, or raise `ValueError` with the cause."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    logging_config = COMMON["logging_config"]
    serve.start(http_options={"host": host, "port": port}, logging_config=logging_config)
    try:
        serve.run(application(config), name=NAME)
    except RuntimeError as error:
        raise ValueError(f"the service did not start: {_cause() or error}") from error


def _cause() -> str:
    """The last line of the coloured traceback that Serve keeps for a deployment that failed."""
    deployments = serve.status().applications[NAME].deployments.values()
    message = next((d.message for d in deployments if d.status == "DEPLOY_FAILED"), "")
    return re.sub(r"\x1b\[\d+m", "", message).strip().rpartition("\n")[2]


def remove() -> None:
    serve.delete(NAME)
