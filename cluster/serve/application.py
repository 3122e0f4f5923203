"""The Serve application: ingresses, replicas and a controller."""

import asyncio
import logging
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from cluster.config import ServiceConfig
from cluster.control.messages import SILENCE_S
from cluster.control.scaling import by_pressure
from cluster.serve.controller import Controller
from cluster.serve.group import TOKEN_CPU, bundles
from cluster.serve.ingress import Ingress
from cluster.serve.listener import Http, check_listens_at, user_config
from cluster.serve.replica import Replica

NAME = "polyrank"
DRAIN_S = 600
FLUSH_S = 0.5  # for the proxy to pass on the last bytes of the last answer
HEAD = {"node:__internal_head__": 0.001}
# A job's folder leads each worker's import path, and may hold a `worker.py`. Ray takes a set-up
# hook only for a whole job, which is not ours; this variable is how it passes one on.
SETUP_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
RUNTIME_ENV = {"env_vars": {SETUP_HOOK_VARIABLE: "polyrank._claim_packages"}}
WEIGHTLESS: dict[str, Any] = {"num_cpus": 0, "runtime_env": RUNTIME_ENV}

COMMON: dict[str, Any] = {
    # Engines do their own admission. A full Serve queue would hold up health checks too.
    "max_ongoing_requests": 1_000_000,
    # A start that fails does so for a reason, and trying again would only hide it for minutes.
    "max_constructor_retry_count": 1,
    "health_check_period_s": 1,
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.1,
    "graceful_shutdown_timeout_s": DRAIN_S,
    # Serve's router warns whenever the controller takes 0.1 s to answer, which harms nothing.
    "logging_config": {"log_level": "ERROR", "enable_access_log": False},
}


def application(config: ServiceConfig, owner: str = "") -> serve.Application:
    """`owner` is kept with it, so that a command can tell its own from a later one."""
    # Streams outlive any replica but not their ingress, so a lone one avoids the GPU nodes.
    options = WEIGHTLESS | ({"resources": HEAD} if config.ingresses == 1 else {})
    ingress = serve.deployment(
        serve.ingress()(Ingress), num_replicas=config.ingresses, ray_actor_options=options, **COMMON
    )
    bound: serve.Application = ingress.bind(config, *_controller_and_replicas(config, owner))
    return bound


def _controller_and_replicas(
    config: ServiceConfig, owner: str = ""
) -> tuple[serve.Application, serve.Application]:
    controller = serve.deployment(
        Controller, ray_actor_options=WEIGHTLESS, user_config={"owner": owner}, **COMMON
    ).bind(config)
    replicas = serve.deployment(
        Replica,
        ray_actor_options=WEIGHTLESS | {"num_cpus": TOKEN_CPU},
        placement_group_bundles=bundles(config),
        placement_group_strategy="PACK",
        **_scaling(config),
        **COMMON,
    )
    return controller, replicas.bind(config, controller)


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


class Service:
    """The application as one command deploys it. It never touches another command's."""

    def __init__(self, config: ServiceConfig) -> None:
        self._config, self._ingresses, self._owner = config, None, secrets.token_hex(8)
        # In Serve's throughput mode a handle needs its caller's loop, and complains if that ends.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def start(self, http: Http) -> Http:
        """Return its address once requests are served, or raise `ValueError` with the cause."""
        _start_serve(self._config, http)
        address = check_listens_at(http)
        self._ingresses = _run(application(self._config, self._owner), NAME, "/")
        self._tell_ingresses("linked", self._config.replicas.least, SILENCE_S)
        return address

    @property
    def is_ours(self) -> bool:
        """Whether the running application is the one that `start` deployed, or began to."""
        return bool(user_config(NAME, Controller.__name__) == {"owner": self._owner})

    def drain(self, seconds: float) -> None:
        """Take no more requests, and wait for the open ones for at most so long."""
        if self._ingresses is not None:
            with suppress(TimeoutError, RayError):
                self._tell_ingresses("drain", timeout=seconds)
                time.sleep(FLUSH_S)

    def remove(self) -> None:
        serve.delete(NAME)

    def _tell_ingresses(
        self, method: str, *arguments: object, timeout: float | None = None
    ) -> None:
        async def tell(ingresses: Any) -> None:
            await ingresses.broadcast(method, *arguments).results_async()

        asyncio.run_coroutine_threadsafe(tell(self._ingresses), self._loop).result(timeout)


def check_none_runs() -> None:
    own = serve.status().applications.get(NAME)
    if own and own.status != "DEPLOY_FAILED":
        raise ValueError(
            f"a service named {NAME} already runs on this cluster; to take its place, with these "
            "settings and keys, give --replace"
        )


@contextmanager
def without_ingress(config: ServiceConfig, name: str, http: Http | None) -> Iterator[Any]:
    """Replicas for a caller that is its own ingress. Yields a handle to their controller."""
    was_serving = bool(serve.status().proxies)
    _start_serve(config, http)
    try:
        _run(_controller_and_replicas(config)[1], name, None)
        yield serve.get_deployment_handle(Controller.__name__, name)
    finally:
        if http:  # otherwise everything goes with the private Ray
            serve.delete(name)
            if not (was_serving or serve.status().applications):
                serve.shutdown()  # or a later service would have to listen where this one chose


def _start_serve(config: ServiceConfig, http: Http | None) -> None:
    """The first to start Serve on a cluster decides for all where it listens."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    proxies = "HeadOnly" if config.access.on_loopback and _is_head_here() else "EveryNode"
    serve.start(
        proxy_location=proxies if http else "Disabled",
        http_options=http and http._asdict(),
        logging_config=COMMON["logging_config"] | {"log_level": "WARNING"},
    )


def _run(bound: serve.Application, name: str, route_prefix: str | None) -> Any:
    try:
        return serve.run(bound, name=name, route_prefix=route_prefix)
    except RuntimeError as error:
        raise ValueError(f"the service did not start: {_cause(name) or error}") from error


def _is_head_here() -> bool:
    """Then no other node's proxy is of use, and one on this machine would share the port."""
    here = ray.util.get_node_ip_address()
    heads = (node for node in ray.nodes() if node["Resources"].keys() & HEAD.keys())
    return any(head["NodeManagerAddress"] == here for head in heads)


def _cause(name: str) -> str:
    """The last line of the coloured traceback that Serve keeps for a deployment that failed."""
    deployments = serve.status().applications[name].deployments.values()
    message = next((d.message for d in deployments if d.status == "DEPLOY_FAILED"), "")
    return re.sub(r"\x1b\[\d+m", "", message).strip().rpartition("\n")[2]
