"""`polyrank serve`: deploys the service on Ray Serve, and runs until interrupted."""

import time
from contextlib import suppress

from cluster.config import ServiceConfig
from cluster.logs import logger
from cluster.state.journal import Journal
from cluster.state.storage import open_storage
from deploy.config.settings import Settings
from deploy.session import interruptible, service_session

WATCH_S = 5  # seconds between checks that no other command has replaced the service


def serve(settings: Settings) -> None:
    """Start the service and block. A stop signal drains it, then raises `KeyboardInterrupt`.

    On an existing cluster, this returns once the service is ready if `--detach` is given, and
    otherwise when another command replaces or removes the service.
    """
    if settings.detach and not settings.cluster:
        raise ValueError("--detach needs a cluster to stay on; give --address or RAY_ADDRESS")
    with service_session(settings, is_server=True) as config:
        # Ray reads its environment on import, and `service_session` has only now set it.
        from cluster.serve.application import Service
        from cluster.serve.http_address import HttpAddress

        service = Service(config)
        try:
            address = service.start(
                HttpAddress(settings.host, settings.port), settings.route_prefix
            )
            root = f"{address}{settings.route_prefix}".rstrip("/")
            logger.info("Ready at http://%s/v1 with %s", root, _served(config))
            if settings.detach:
                return
            while not settings.cluster or service.is_ours:
                time.sleep(WATCH_S)
            logger.info("Another command has replaced or removed the service")
        except BaseException as error:
            with suppress(Exception):  # a failed clean-up must not hide the original error
                if service.is_updating:
                    logger.info("The service stays on the cluster; `serve status` shows its state")
                elif service.is_ours:
                    if isinstance(error, KeyboardInterrupt):
                        logger.info("Stopping once open answers end; interrupt again to cut them")
                        with interruptible():
                            service.drain(settings.shutdown_timeout)
                    if settings.cluster:  # a private Ray takes the service down when it stops
                        service.remove()
            raise


def _served(config: ServiceConfig) -> str:
    """The base model's name and the first few adapters' names, for the "Ready" log line."""
    names = list(Journal(open_storage(config.state_dir)).read().visible(config.startup_key))
    return ", ".join([config.model_name, *names[:8]]) + ", ..." * (len(names) > 8)
