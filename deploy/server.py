"""`polyrank serve`: check, start, and run until interrupted."""

import logging
import os
import signal
import socket
import time
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

import torch

from cluster.config import ServiceConfig
from cluster.serve.runtime import available_gpus, ray_session
from cluster.state.journal import Journal
from cluster.state.storage import open_storage
from deploy.preflight import Preflight
from deploy.settings import Settings
from worker.checkpoint import fetch_weights, locate

logger = logging.getLogger("polyrank")

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def serve(settings: Settings, detach: bool) -> None:
    address = settings.address or os.environ.get("RAY_ADDRESS") or None
    address = None if address == "local" else address
    if detach and not address:
        raise ValueError("--detach needs a cluster to stay on; give --address or RAY_ADDRESS")
    working_dir, prepared = Path.cwd(), None if address else _prepare_locally(settings)

    with ray_session(address):
        from cluster.serve import application  # it imports Ray, whose environment is only now set

        with chdir(working_dir):
            config = (
                prepared or Preflight(settings, settings.device_among(available_gpus())).store()
            )
        _stop_on_signals()  # after Ray has set its own handlers
        try:
            application.start(config, settings.host, settings.port)
            logger.info(
                "Ready at http://%s:%d/v1 with %s", settings.host, settings.port, _served(config)
            )
            while not detach:
                time.sleep(3600)
        except BaseException:
            logger.info("Stopping")
            if address:  # otherwise everything goes with the private Ray
                with suppress(Exception):
                    application.remove()
            raise


def _prepare_locally(settings: Settings) -> ServiceConfig:
    """Do before Ray starts all that may fail, or that should show its progress here."""
    gpus = torch.cuda.device_count()
    preflight = Preflight(settings, settings.device_among(gpus))
    engine = preflight.engine
    ranks = settings.replicas.least * engine.tensor_parallel_size
    if engine.on_gpu and ranks > gpus:
        raise ValueError(f"the replicas need {ranks} GPUs in all, and this machine has {gpus}")
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        raise OSError(
            f"cannot listen on {settings.host}:{settings.port}: {error.strerror}"
        ) from error
    fetch_weights(engine.model)
    config = preflight.store()
    logger.info("Starting Ray and %d %s ranks", ranks, "GPU" if engine.on_gpu else "CPU")
    # All its files are here by now, so no other process need ask the hub again.
    return replace(config, engine=replace(engine, model=str(locate(engine.model))))


def _served(config: ServiceConfig) -> str:
    names = list(Journal(open_storage(config.state_dir)).read().visible(config.launch))
    return ", ".join([config.model_name, *names[:8]]) + ", ..." * (len(names) > 8)


def _stop_on_signals() -> None:
    def interrupt(*_: object) -> None:
        for number in STOP_SIGNALS:  # a second one must not cut the clean-up short
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)
