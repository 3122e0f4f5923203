"""Starting a private Ray instance, or joining a cluster.

Ray reads its environment variables on import, so this module imports it only inside functions.
"""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import IO, Any

from cluster.config import ServiceConfig
from cluster.logs import logger
from cluster.state.lock import lock_state_dir
from cluster.transport.cores import usable_cores

OBJECT_STORE_BYTES = 256 << 20  # small, because only requests pass through the object store
# The most CPUs that a private Ray has, beside one for each GPU's rank. Ray starts an idle Python
# worker for each CPU, and would otherwise count all of the host's.
PRIVATE_CPUS = 4
PRIVATE = "polyrank_private"  # a resource that only a private Ray has
# Ray puts the job's folder first on each worker's import path, where a user's `worker.py` would
# shadow Polyrank's package. `polyrank._prepare_process` prevents that, as a worker setup hook. Ray
# accepts a hook only for a whole job, which may be the user's, so this sets the variable through
# which Ray passes a hook to its workers.
SETUP_HOOK = {"__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": "polyrank._prepare_process"}
# Settings that reduce Ray's background work. Whenever Ray takes a core from one thread of a CPU
# rank, all the rank's other threads wait for that one.
QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
}


def private_environment(folder: Path) -> dict[str, str]:
    """Environment variables for a private Ray that contacts no other machine.

    Ray's files go in `folder`. This creates a home folder there, with a new auth token.
    """
    home, real_home = folder / "home", Path.home()
    token = home / ".ray" / "auth_token"
    token.parent.mkdir(0o700, parents=True)
    token.touch(0o600)
    token.write_text(secrets.token_hex())
    # Ray queries the cloud metadata services unless this file exists. No setting disables that.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    for name in (".aws", ".azure", ".config"):  # cloud credentials, for a state dir in a bucket
        (home / name).symlink_to(real_home / name)
    # The user's own environment takes precedence for these variables.
    overridable = QUIET | {
        "XDG_CACHE_HOME": str(real_home / ".cache"),  # models, the hub token and compiled kernels
        "TRITON_HOME": str(real_home),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return {name: os.environ.get(name, value) for name, value in overridable.items()} | {
        "HOME": str(home),
        "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve calls deprecated Ray APIs
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray use loopback, with no network probe
        "RAY_SERVE_SLOW_STARTUP_WARNING_S": "3600",  # ranks report their own progress
        "RAY_worker_niceness": "0",  # at Ray's default, other programs would starve the ranks
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


@contextmanager
def ray_session(address: str | None, gpus: int = 0) -> Iterator[None]:
    """Join the Ray cluster at `address`, or start a private one if that is `None`.

    `gpus` is the number of GPUs on which a private Ray may run ranks.

    The working directory is a temporary folder until exit. A private Ray also changes `os.environ`,
    permanently. Raises `OSError` if Ray cannot be started or joined.
    """
    # Use /tmp, because Ray puts Unix sockets in this folder and $TMPDIR may be too long for their
    # paths. Change into it, because Ray puts the working directory first on its workers' import
    # path.
    with (
        tempfile.TemporaryDirectory(
            prefix="polyrank-", dir="/tmp", ignore_cleanup_errors=True
        ) as name,
        chdir(name),
    ):
        options: dict[str, Any] = {}
        # Ray would merge lines of the request log that differ only in their numbers.
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")
        if address is None:
            os.environ.update(private_environment(Path(name)) | SETUP_HOOK)
            options = {
                "include_dashboard": False,
                "object_store_memory": OBJECT_STORE_BYTES,
                "num_cpus": min(usable_cores(), PRIVATE_CPUS) + gpus,
                "resources": {PRIVATE: 1},
            }
        import ray

        try:
            try:
                ray.init(address or "local", logging_level=logging.ERROR, **options)
            except Exception as error:  # Ray raises a plain `Exception` if a node starts slowly
                what = f"the Ray at {address} cannot be joined" if address else "Ray did not start"
                raise OSError(f"{what}: {' '.join(str(error).split()):.500}") from error
            yield
        finally:
            ray.shutdown()


def is_private() -> bool:
    """Whether this process belongs to a Ray that `ray_session` started."""
    import ray

    return ray.is_initialized() and PRIVATE in ray.cluster_resources()


def lock_default_state_dir(config: ServiceConfig, application: str) -> IO[str] | None:
    """Lock a default state dir for a Serve application, until the returned file is closed.

    Returns `None` if this service needs no lock. Raises `StateError` if another has it.
    """
    import ray

    if not config.locks_state_dir:
        return None
    cluster = ray.get_runtime_context().get_session_name()
    return lock_state_dir(config.state_dir, f"{application} {cluster}")


def available_gpus() -> int:
    """The number of GPUs in the cluster, or on this machine if Ray is not initialized yet.

    The latter is the case while `serve run` builds the application.
    """
    import ray
    import torch

    if not ray.is_initialized():
        return torch.cuda.device_count()
    if not (count := int(ray.cluster_resources().get("GPU", 0))):
        logger.warning("The cluster has no GPU now. If some are yet to join, give --device cuda")
    return count
