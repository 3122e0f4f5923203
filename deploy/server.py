"""`polyrank serve`: check, start, and run until interrupted."""

import logging
import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import replace

import torch

from cluster.config import ServiceConfig
from cluster.serve.runtime import cluster_gpus, ray_session
from deploy.preflight import check, service_config
from deploy.settings import Settings
from worker.checkpoint import fetch_weights, locate

logger = logging.getLogger("polyrank")

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def serve(settings: Settings) -> None:
    address = settings.address or os.environ.get("RAY_ADDRESS") or None
    address = None if address == "local" else address
    local_gpus = 0 if address else torch.cuda.device_count()
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and local_gpus > 0)
    config = service_config(settings, "cuda" if on_gpu else "cpu")
    logger.info("Checking %s and %d adapters", settings.model, len(config.adapters))
    if address is None:
        config = _prepare_locally(config, settings, local_gpus)

    with ray_session(address) as scratch:
        from cluster.serve import application  # it imports Ray, whose environment is only now set

        if address is None:
            config = replace(config, state_dir=config.state_dir or scratch)
        else:
            if settings.device == "auto" and cluster_gpus():
                config = replace(config, engine=replace(config.engine, device="cuda"))
            check(config)
        _stop_on_signals()  # after Ray has set its own handlers
        try:
            application.start(config, settings.host, settings.port)
            names = ", ".join([config.model_name, *list(config.adapters)[:8]])
            more = ", ..." * (len(config.adapters) > 8)
            logger.info(
                "Ready at http://%s:%d/v1 with %s%s", settings.host, settings.port, names, more
            )
            while True:
                time.sleep(3600)
        finally:
            logger.info("Stopping")
            if address or settings.state_dir:  # otherwise everything goes with the private Ray
                with suppress(Exception):
                    application.remove()


def _prepare_locally(config: ServiceConfig, settings: Settings, gpus: int) -> ServiceConfig:
    """Do before Ray starts all that may fail, or that should show its progress here."""
    check(config)
    ranks = config.replicas * config.engine.tensor_parallel_size
    if config.engine.on_gpu and ranks > gpus:
        raise ValueError(f"the replicas need {ranks} GPUs in all, and this machine has {gpus}")
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        raise OSError(
            f"cannot listen on {settings.host}:{settings.port}: {error.strerror}"
        ) from error
    fetch_weights(config.engine.model)
    logger.info("Starting Ray and %d %s ranks", ranks, "GPU" if config.engine.on_gpu else "CPU")
    # All its files are here by now, so no other process need ask the hub again.
    return replace(config, engine=replace(config.engine, model=str(locate(config.engine.model))))


def _stop_on_signals() -> None:
    def interrupt(*_: object) -> None:
        for number in STOP_SIGNALS:  # a second one must not cut the clean-up short
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)
