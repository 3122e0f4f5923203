"""What `serve` and `batch` do first: check, store the adapters, and start or join a Ray."""

import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from cluster.config import ServiceConfig
from cluster.serve.runtime import available_gpus, ray_session
from deploy.preflight import Preflight
from deploy.settings import Settings
from worker.checkpoint import fetch_weights, locate

logger = logging.getLogger("polyrank")

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


@contextmanager
def prepared(settings: Settings, listens: bool) -> Iterator[ServiceConfig]:
    """Within it, a signal to stop raises `KeyboardInterrupt`."""
    working_dir = Path.cwd()
    config = None if settings.cluster else _prepare_locally(settings, listens)
    with ray_session(settings.cluster):
        with chdir(working_dir):
            config = config or Preflight(settings, settings.device_among(available_gpus)).store()
        _stop_on_signals()  # after Ray has set its own handlers
        yield config


def _prepare_locally(settings: Settings, listens: bool) -> ServiceConfig:
    """Do before Ray starts all that may fail, or that should show its progress here."""
    gpus = torch.cuda.device_count()
    preflight = Preflight(settings, settings.device_among(torch.cuda.device_count))
    engine = preflight.engine
    ranks = settings.replicas.least * engine.tensor_parallel_size
    if engine.on_gpu and ranks > gpus:
        raise ValueError(f"the replicas need {ranks} GPUs in all, and this machine has {gpus}")
    if listens:
        _check_port(settings.host, settings.port)
    fetch_weights(engine.model)
    config = preflight.store()
    logger.info("Starting Ray and %d %s ranks", ranks, "GPU" if engine.on_gpu else "CPU")
    # All its files are here by now, so no other process need ask the hub again.
    return replace(config, engine=replace(engine, model=str(locate(engine.model))))


def _check_port(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from error


def _stop_on_signals() -> None:
    def interrupt(*_: object) -> None:
        for number in STOP_SIGNALS:  # a second one must not cut the clean-up short
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)
