"""Building, deploying and removing the Serve application: ingresses, replicas and a controller."""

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
from cluster.logs import logger
from cluster.serve.controller import Controller
from cluster.serve.gpu_room import GpuRoom
from cluster.serve.group import NOMINAL_CPU, bundles
from cluster.serve.http_address import HttpAddress, check_listens_at, route_prefixes, user_config
from cluster.serve.ingress import Ingress
from cluster.serve.replica import Replica
from cluster.serve.runtime import SETUP_HOOK, is_private
from cluster.serve.update import count_running

DRAIN_S = 600  # seconds that Serve gives a stopping deployment replica to finish its requests
FLUSH_S = 0.5  # seconds for Serve's proxy to send the end of the last response after a drain
# The share of a service's replicas that an update may start before it stops the old ones. Serve
# rounds it up. Room for one is enough, because the others get the GPUs that old replicas free.
SURGE_PERCENT = 25
HEAD = {"node:__internal_head__": 0.001}  # a resource that only the head node has

# Options for all three deployments.
COMMON: dict[str, Any] = {
    # No limit in effect, because the engines do their own admission control. A full Serve queue
    # would also block health checks.
    "max_ongoing_requests": 1_000_000,
    "health_check_period_s": 1,
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.1,
    "graceful_shutdown_timeout_s": DRAIN_S,
    # Serve's router logs a harmless warning whenever the controller takes 0.1 s to answer.
    "logging_config": {"log_level": "ERROR", "enable_access_log": False},
}


def application(config: ServiceConfig, owner: str = "") -> serve.Application:
    """Build the Serve application, ready for `serve.run`.

    `owner` is stored in the controller's `user_config`, so that a command can tell the application
    that it deployed from a later one with the same name.
    """
    # A stream survives the loss of a replica but not of its ingress. So a single ingress runs on
    # the head node, where the loss of a GPU node does not affect it.
    options = _actor_options() | ({"resources": HEAD} if config.ingresses == 1 else {})
    ingress = serve.deployment(
        Ingress,
        num_replicas=config.ingresses,
        ray_actor_options=options,
        max_surge_percent=100,  # the old ingresses serve until the new ones have replicas
        **_common(),
    )
    others = _controller_and_replicas(config, config.name, owner)
    bound: serve.Application = ingress.bind(config, *others)
    return bound


def _controller_and_replicas(
    config: ServiceConfig, name: str, owner: str = ""
) -> tuple[serve.Application, serve.Application]:
    controller = serve.deployment(
        Controller,
        ray_actor_options=_actor_options(),
        user_config={"owner": owner, "signature": config.signature},  # see `is_superseded`
        max_surge_percent=100,
        **_common(),
    ).bind(config)
    replicas = serve.deployment(
        Replica,
        ray_actor_options=_actor_options(NOMINAL_CPU),
        placement_group_bundles=bundles(config),
        **_placement(config, name),
        **_scaling(config),
        **_common(),
    )
    return controller, replicas.bind(config, controller)


def _actor_options(cpus: float = 0) -> dict[str, Any]:
    # A private Ray's workers inherit the hook. With a runtime env, each would import Ray twice.
    return {"num_cpus": cpus} | ({} if is_private() else {"runtime_env": {"env_vars": SETUP_HOOK}})


def _common() -> dict[str, Any]:
    # On a cluster, ranks download the model and nodes come and go, so Serve tries a failed start
    # again. A private Ray has the model already, and retries would only hide the error for minutes.
    return COMMON | ({"max_constructor_retry_count": 1} if is_private() else {})


def _placement(config: ServiceConfig, name: str) -> dict[str, Any]:
    """Whether a group must stay on one node, and whether an update starts a new replica first."""
    whole, spare = False, True  # CPU ranks reserve next to nothing, so `PACK` finds them one node
    if config.engine.on_gpu:
        room, shape = GpuRoom.of(name), (config.engine.tensor_parallel_size, config.replicas)
        # With no spare GPUs, a new replica that must start first would wait forever.
        whole, spare = room.keeps_groups_whole(*shape), room.has_spare(*shape)
    return {
        "placement_group_strategy": "STRICT_PACK" if whole else "PACK",
        "max_surge_percent": SURGE_PERCENT if spare else 0,
    }


def _scaling(config: ServiceConfig) -> dict[str, Any]:
    least, most = config.replicas
    if least == most:
        return {"num_replicas": least}
    autoscaling = {
        "min_replicas": least,
        "max_replicas": most,
        "policy": {"policy_function": by_pressure},
        "look_back_period_s": 11,  # just over the interval at which Serve collects the metrics
        "upscale_delay_s": 5,
        "downscale_delay_s": config.scale_down_delay,
    }
    return {"autoscaling_config": autoscaling}


class Service:
    """Deploys, drains and removes the application for one `polyrank` command. Its methods block.

    Another command may replace the application, so check `is_ours` before `remove`.
    """

    def __init__(self, config: ServiceConfig) -> None:
        self._config, self._ingresses, self._owner = config, None, secrets.token_hex(8)
        # Whether `start` has begun to update a running service, and has not finished. The old
        # service then still serves, and `remove` would delete it too.
        self.is_updating = False
        # In Serve's throughput-optimized mode a handle uses its caller's event loop, and logs
        # errors if that loop ends. So handles are called on a loop that never stops.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def start(self, http: HttpAddress, route_prefix: str) -> HttpAddress:
        """Deploy the application, and return its HTTP address once it serves requests.

        Raises `ValueError` with the cause if it cannot start.
        """
        _start_serve(self._config, http)
        address = check_listens_at(http)
        self.is_updating = count_running(name := self._config.name, Replica.__name__) > 0
        self._ingresses = _run(application(self._config, self._owner), name, route_prefix)
        self.is_updating = False
        self._tell_ingresses("wait_for_replicas", self._config.replicas.least, SILENCE_S)
        return address

    @property
    def is_ours(self) -> bool:
        """Whether the cluster's application is the one that this object's `start` submitted."""
        return user_config(self._config.name, Controller.__name__).get("owner") == self._owner

    def drain(self, seconds: float) -> None:
        """Stop accepting requests, and wait up to `seconds` for the open ones to finish."""
        if self._ingresses is not None:
            with suppress(TimeoutError, RayError):
                self._tell_ingresses("drain", timeout=seconds)
                time.sleep(FLUSH_S)

    def remove(self) -> None:
        serve.delete(self._config.name)

    def _tell_ingresses(
        self, method: str, *arguments: object, timeout: float | None = None
    ) -> None:
        """Call a method on every ingress, and wait for all of them to return."""

        async def tell(ingresses: Any) -> None:
            await ingresses.broadcast(method, *arguments).results_async()

        asyncio.run_coroutine_threadsafe(tell(self._ingresses), self._loop).result(timeout)


def check_room_for(name: str, route_prefix: str, may_replace: bool) -> None:
    """Raise `ValueError` if a service would displace an application that the cluster has.

    With `may_replace` it may take the place of a Polyrank service of its name.
    """
    existing = serve.status().applications.get(name)
    if existing and existing.deployments and Replica.__name__ not in existing.deployments:
        raise ValueError(f"another Serve application is named {name}; give another --name")
    has_failed = existing and existing.status == "DEPLOY_FAILED"
    if existing and not may_replace and (not has_failed or count_running(name, Replica.__name__)):
        raise ValueError(
            f"a service named {name} already runs on this cluster; to take its place, with these "
            "settings and keys, give --replace, or to run beside it, a --name and a --route-prefix"
        )
    if (owner := route_prefixes().get(route_prefix, name)) != name:
        raise ValueError(f"{owner} already answers at {route_prefix}; give another --route-prefix")


@contextmanager
def without_ingress(config: ServiceConfig, name: str, http: HttpAddress | None) -> Iterator[Any]:
    """Deploy only replicas and a controller, for a caller that dispatches requests itself.

    Yields a handle to the controller. Pass `http` on a shared cluster, where the application is
    deleted on exit, and `None` on a private Ray.
    """
    was_serving = bool(serve.status().proxies)
    _start_serve(config, http)
    try:
        _run(_controller_and_replicas(config, name)[1], name, None)
        yield serve.get_deployment_handle(Controller.__name__, name)
    finally:
        if http:  # on a private Ray, everything ends when Ray shuts down
            serve.delete(name)
            if not (was_serving or serve.status().applications):
                serve.shutdown()  # otherwise a later service could not choose its own address


def _start_serve(config: ServiceConfig, http: HttpAddress | None) -> None:
    """Start Serve, unless it runs already. The first start fixes the cluster's HTTP address."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    # A loopback service on the head node needs no other node's proxy, and the proxy of a second
    # node on this machine would share the port.
    proxies = "HeadOnly" if config.access.on_loopback and _is_head_here() else "EveryNode"
    logger.info("Starting Ray Serve")
    serve.start(
        proxy_location=proxies if http else "Disabled",
        http_options=http and http._asdict(),
        logging_config=COMMON["logging_config"] | {"log_level": "WARNING"},
    )


def _run(bound: serve.Application, name: str, route_prefix: str | None) -> Any:
    logger.info("Starting the replicas")
    try:
        return serve.run(bound, name=name, route_prefix=route_prefix)
    except RuntimeError as error:
        raise ValueError(f"the service did not start: {_cause(name) or error}") from error


def _is_head_here() -> bool:
    """Whether this process runs on the machine of the cluster's head node."""
    here = ray.util.get_node_ip_address()
    heads = (node for node in ray.nodes() if node["Resources"].keys() & HEAD.keys())
    return any(head["NodeManagerAddress"] == here for head in heads)


def _cause(name: str) -> str:
    """The last line of a failed deployment's traceback without colour codes, or an empty string."""
    deployments = serve.status().applications[name].deployments.values()
    message = next((d.message for d in deployments if d.status == "DEPLOY_FAILED"), "")
    return re.sub(r"\x1b\[\d+m", "", message).strip().rpartition("\n")[2]
