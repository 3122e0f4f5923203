"""`polyrank serve`: start, and run until interrupted."""

import logging
import time
from contextlib import suppress

from cluster.config import ServiceConfig
from cluster.state.journal import Journal
from cluster.state.storage import open_storage
from deploy.session import prepared
from deploy.settings import Settings

logger = logging.getLogger("polyrank")


def serve(settings: Settings, detach: bool) -> None:
    if detach and not settings.cluster:
        raise ValueError("--detach needs a cluster to stay on; give --address or RAY_ADDRESS")
    with prepared(settings, listens=True) as config:
        from cluster.serve import application  # it imports Ray, whose environment is only now set

        try:
            application.start(config, settings.host, settings.port)
            logger.info(
                "Ready at http://%s:%d/v1 with %s", settings.host, settings.port, _served(config)
            )
            while not detach:
                time.sleep(3600)
        except BaseException:
            logger.info("Stopping")
            if settings.cluster:  # otherwise everything goes with the private Ray
                with suppress(Exception):
                    application.remove()
            raise


def _served(config: ServiceConfig) -> str:
    names = list(Journal(open_storage(config.state_dir)).read().visible(config.launch))
    return ", ".join([config.model_name, *names[:8]]) + ", ..." * (len(names) > 8)
