"""Starting a private Ray, or joining a cluster. Ray is imported after its environment is set."""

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
from cluster.state.lock import lock_state_dir

logger = logging.getLogger("polyrank")

OBJECT_STORE_BYTES = 256 << 20  # only requests pass through it
# Whenever Ray takes a core, all threads of a CPU rank wait. So it does few chores.
QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
}


def private_environment(folder: Path) -> dict[str, str]:
    """Variables that keep a Ray, whose files go in `folder`, from contacting any other machine."""
    home, real_home = folder / "home", Path.home()
    token = home / ".ray" / "auth_token"
    token.parent.mkdir(0o700, parents=True)
    token.touch(0o600)
    token.write_text(secrets.token_hex())
    # Ray asks the cloud metadata services who it is, unless this file exists. There is no switch.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    for name in (".aws", ".azure", ".config"):  # for a state dir in a bucket
        (home / name).symlink_to(real_home / name)
    users_own = QUIET | {
        "XDG_CACHE_HOME": str(real_home / ".cache"),  # models, the hub token and compiled kernels
        "TRITON_HOME": str(real_home),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return {name: os.environ.get(name, value) for name, value in users_own.items()} | {
        "HOME": str(home),
        "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve's own use of Ray
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is loopback, with no probe
        "RAY_SERVE_SLOW_STARTUP_WARNING_S": "3600",  # ranks report their own progress
        "RAY_worker_niceness": "0",  # by default, any other program would starve the ranks
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    """Join the Ray at `address`, or else start one."""
    # Ray's sockets lie in this folder, and their paths must be short, which $TMPDIR may not be.
    # Ray also puts the working folder first on its workers' import path, so that must be clean.
    with (
        tempfile.TemporaryDirectory(
            prefix="polyrank-", dir="/tmp", ignore_cleanup_errors=True
        ) as name,
        chdir(name),
    ):
        options: dict[str, Any] = {}
        if address is None:
            os.environ.update(private_environment(Path(name)))
            options = {"include_dashboard": False, "object_store_memory": OBJECT_STORE_BYTES}
        import ray

        try:
            try:
                ray.init(address or "local", logging_level=logging.ERROR, **options)
            except Exception as error:  # Ray raises the bare class when a node is slow to start
                what = f"the Ray at {address} cannot be joined" if address else "Ray did not start"
                raise OSError(f"{what}: {' '.join(str(error).split()):.500}") from error
            yield
        finally:
            ray.shutdown()


def hold_state_dir(config: ServiceConfig) -> IO[str] | None:
    """Keep other Ray clusters' servers out of a default state dir, while the result is open."""
    import ray

    if not config.locks_state_dir:
        return None
    return lock_state_dir(config.state_dir, ray.get_runtime_context().get_session_name())


def available_gpus() -> int:
    """The cluster's, or this machine's if `serve run` has yet to start a Ray."""
    import ray
    import torch

    if not ray.is_initialized():
        return torch.cuda.device_count()
    if not (count := int(ray.cluster_resources().get("GPU", 0))):
        logger.warning("The cluster has no GPU now. If some are yet to join, give --device cuda")
    return count
