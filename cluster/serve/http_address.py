"""Reading Serve's HTTP address, its routes and a deployment's `user_config` from a running cluster.

Serve has no public API for these, so this module uses its private client.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.serve.context import _get_global_client

from cluster.config import ServiceConfig, is_loopback


class HttpAddress(NamedTuple):
    """The address of Serve's HTTP proxy."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def check_listens_at(asked: HttpAddress) -> HttpAddress:
    """Return Serve's HTTP address. Raises `ValueError` unless it is the one that was asked for."""
    found = _address()
    is_same_host = found and (
        found.host == asked.host or (is_loopback(found.host) and is_loopback(asked.host))
    )
    if not (found and is_same_host and found.port == asked.port):
        where = f"listens at {found}" if found else "runs with no HTTP proxy"
        raise ValueError(
            f"Ray Serve already {where} on this cluster, and cannot listen at {asked} too; give "
            "that --host and --port, or run `serve shutdown` first"
        )
    return found


def check_not_exposed(config: ServiceConfig) -> None:
    """Raise `ValueError` if the service is set to loopback but Serve listens on another address.

    That can happen under `serve run` or `serve deploy`, where Serve's own options set the address.
    """
    if config.access.on_loopback and (found := _address()) and not is_loopback(found.host):
        raise ValueError(
            f"host is set to loopback, but Ray Serve listens at {found}; set its http_options to "
            "match, or leave host out"
        )


def user_config(application: str, deployment: str) -> dict[str, Any]:
    """A deployment's `user_config`, which is empty if there is no such deployment."""
    if client := _get_global_client(raise_if_no_controller_running=False):
        with suppress(KeyError):
            found = client.get_serve_details()["applications"][application]["deployments"]
            return found[deployment]["deployment_config"]["user_config"] or {}
    return {}


def route_prefixes() -> dict[str, str]:
    """The name of the application at each route prefix."""
    client = _get_global_client(raise_if_no_controller_running=False)
    applications = client.get_serve_details()["applications"] if client else {}
    return {details["route_prefix"]: name for name, details in applications.items()}


def _address() -> HttpAddress | None:
    """The proxy's address, which all applications share, or `None` if there is no proxy."""
    client = _get_global_client()
    assert client is not None
    options = client.http_config
    has_proxy = ray.get(client._controller.get_proxy_location.remote()) != "Disabled"
    return HttpAddress(options.host, options.port) if options.host and has_proxy else None
