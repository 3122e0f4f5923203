"""The Serve application: ingresses, replicas and a controller."""

import logging
import re
from typing import Any

import ray
from ray import serve
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

from cluster.config import ServiceConfig
from cluster.control.messages import SILENCE_S
from cluster.control.scaling import by_pressure
from cluster.serve.controller import Controller
from cluster.serve.group import TOKEN_CPU, bundles
from cluster.serve.ingress import Ingress
from cluster.serve.replica import Replica

NAME = "polyrank"
DRAIN_S = 600
HEAD = {"node:__internal_head__": 0.001}
# A job's folder leads each worker's import path, and may hold a `worker.py`. Ray takes a set-up
# hook only for a whole job, which is not ours; this variable is how it passes one on.
RUNTIME_ENV = {"env_vars": {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: "polyrank._claim_packages"}}

COMMON: dict[str, Any] = {
    # Engines do their own admission. A full Serve queue would hold up health checks too.
    "max_ongoing_requests": 1_000_000,
    # A start that fails does so for a reason, and trying again would only hide it for minutes.
    "max_constructor_retry_count": 1,
    "health_check_period_s": 1,
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.1,
    # Serve's router warns whenever the controller takes 0.1 s to answer, which harms nothing.
    "logging_config": {"log_level": "ERROR", "enable_access_log": False},
}


def application(config: ServiceConfig) -> serve.Application:
    weightless: dict[str, Any] = {"num_cpus": 0, "runtime_env": RUNTIME_ENV}
    controller = serve.deployment(Controller, ray_actor_options=weightless, **COMMON).bind(config)
    replicas = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": TOKEN_CPU, "runtime_env": RUNTIME_ENV},
        placement_group_bundles=bundles(config),
        placement_group_strategy="PACK",
        graceful_shutdown_timeout_s=DRAIN_S,
        **_scaling(config),
        **COMMON,
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        num_replicas=config.ingresses,
        # Streams outlive any replica but not their ingress, so a lone one avoids the GPU nodes.
        ray_actor_options=weightless | ({"resources": HEAD} if config.ingresses == 1 else {}),
        **COMMON,
    )
    bound: serve.Application = ingress.bind(config, controller, replicas.bind(config, controller))
    return bound


def _scaling(config: ServiceConfig) -> dict[str, Any]:
    least, most = config.replicas
    if least == most:
        return {"num_replicas": least}
    autoscaling = {
        "min_replicas": least,
        "max_replicas": most,
        "policy": {"policy_function": by_pressure},
        "look_back_period_s": 11,  # just over the period at which Serve collects
        "upscale_delay_s": 5,
        "downscale_delay_s": config.scale_down_delay,
    }
    return {"autoscaling_config": autoscaling}


def start(config: ServiceConfig, host: str, port: int) -> None:
    """Return once requests are served, or raise `ValueError` with the cause."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    logging_config = COMMON["logging_config"] | {"log_level": "WARNING"}
    serve.start(
        proxy_location="HeadOnly" if config.access.on_loopback and _is_head_here() else "EveryNode",
        http_options={"host": host, "port": port},
        logging_config=logging_config,
    )
    try:
        ingresses = serve.run(application(config), name=NAME)
    except RuntimeError as error:
        raise ValueError(f"the service did not start: {_cause() or error}") from error
    ingresses.broadcast("linked", config.replicas.least, SILENCE_S).results()


def _is_head_here() -> bool:
    """Then no other node's proxy is of use, and one on this machine would share the port."""
    here = ray.util.get_node_ip_address()
    heads = (node for node in ray.nodes() if node["Resources"].keys() & HEAD.keys())
    return any(head["NodeManagerAddress"] == here for head in heads)


def _cause() -> str:
    """The last line of the coloured traceback that Serve keeps for a deployment that failed."""
    deployments = serve.status().applications[NAME].deployments.values()
    message = next((d.message for d in deployments if d.status == "DEPLOY_FAILED"), "")
    return re.sub(r"\x1b\[\d+m", "", message).strip().rpartition("\n")[2]


def remove() -> None:
    serve.delete(NAME)
