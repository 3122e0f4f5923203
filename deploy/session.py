"""Start-up shared by `polyrank serve` and `polyrank batch`: the preflight, Ray and signals."""

import signal
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext, suppress
from pathlib import Path

import torch

from cluster.config import ServiceConfig
from cluster.logs import logger
from cluster.serve.runtime import available_gpus, lock_default_state_dir, ray_session
from cluster.state.lock import lock_state_dir
from deploy.config.settings import Settings
from deploy.preflight import Preflight
from worker.distributed.link import listen_on

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


@contextmanager
def service_session(settings: Settings, is_server: bool) -> Iterator[ServiceConfig]:
    """Run the preflight and start or join Ray, then yield the service's configuration.

    Inside the block, the first SIGINT, SIGTERM or SIGHUP raises `KeyboardInterrupt`, and later ones
    are ignored. Use it on the main thread. Raises `ValueError` or `OSError` if start-up fails.
    """
    working_dir = Path.cwd()
    config = None if settings.cluster else _prepare_locally(settings, is_server)
    gpus = torch.cuda.device_count() if config and config.engine.on_gpu else 0
    with ray_session(settings.cluster, gpus):
        with chdir(working_dir):
            config = config or _prepare_on_cluster(settings, is_server)
        with lock_default_state_dir(config, config.name) or nullcontext():
            _stop_on_signals()  # after `ray.init`, which installs its own handlers
            yield config


@contextmanager
def interruptible() -> Iterator[None]:
    """Let a stop signal end the block early, without raising.

    This is for a long wait during shutdown, when stop signals are otherwise ignored.
    """
    with suppress(KeyboardInterrupt):
        _stop_on_signals()
        yield
    _ignore_signals()


def _prepare_locally(settings: Settings, is_server: bool) -> ServiceConfig:
    """Run the preflight before a private Ray starts.

    Errors then appear without waiting for Ray, and the download shows its progress in this
    terminal.
    """
    preflight = Preflight.on_this_machine(settings)
    engine = preflight.engine
    ranks = settings.replicas.least * engine.tensor_parallel_size
    if is_server:
        _check_port(settings.host, settings.port)
    preflight.download()
    config = preflight.store(is_server)
    if config.locks_state_dir:
        # Fail early if another server holds the lock. `service_session` takes it once Ray runs.
        lock_state_dir(config.state_dir, "a Ray that is yet to start").close()
    logger.info("Starting Ray and %d %s ranks", ranks, "GPU" if engine.on_gpu else "CPU")
    return config


def _prepare_on_cluster(settings: Settings, is_server: bool) -> ServiceConfig:
    """Run the preflight after joining a cluster, whose GPUs decide `--device auto`."""
    # Imported late, because the module imports Ray.
    from cluster.serve.application import check_room_for

    if is_server:
        check_room_for(settings.name, settings.route_prefix, settings.replace)
    return Preflight(settings, settings.resolve_device(available_gpus)).store(is_server)


def _check_port(host: str, port: int) -> None:
    try:
        listen_on(host, port).close()
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from error


def _stop_on_signals() -> None:
    def interrupt(*_: object) -> None:
        _ignore_signals()  # a second signal must not interrupt the clean-up
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)


def _ignore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
