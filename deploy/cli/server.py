"""`polyrank serve`: start, and run until interrupted."""

import logging
import time
from contextlib import suppress

from cluster.config import ServiceConfig
from cluster.state.journal import Journal
from cluster.state.storage import open_storage
from deploy.config.settings import Settings
from deploy.session import cut_short_by_signal, prepared

logger = logging.getLogger("polyrank")

WATCH_S = 5  # between looks at whether the service on a cluster is still this command's


def serve(settings: Settings) -> None:
    if settings.detach and not settings.cluster:
        raise ValueError("--detach needs a cluster to stay on; give --address or RAY_ADDRESS")
    with prepared(settings, is_server=True) as config:
        # These import Ray, whose environment is only now set.
        from cluster.serve.application import Service
        from cluster.serve.listener import Http

        service = Service(config)
        try:
            address = service.start(Http(settings.host, settings.port))
            logger.info("Ready at http://%s/v1 with %s", address, _served(config))
            if settings.detach:
                return
            while not settings.cluster or service.is_ours:
                time.sleep(WATCH_S)
            logger.info("Another command has replaced or removed the service")
        except BaseException as error:
            with suppress(Exception):  # the first error is the one to report
                if service.is_ours:
                    if isinstance(error, KeyboardInterrupt):
                        logger.info("Stopping once open answers end; interrupt again to cut them")
                        with cut_short_by_signal():
                            service.drain(settings.shutdown_timeout)
                    if settings.cluster:  # otherwise everything goes with the private Ray
                        service.remove()
            raise


def _served(config: ServiceConfig) -> str:
    names = list(Journal(open_storage(config.state_dir)).read().visible(config.startup_key))
    return ", ".join([config.model_name, *names[:8]]) + ", ..." * (len(names) > 8)
