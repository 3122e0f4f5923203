"""The real routes in this process, for tests that need no Ray."""

import socket
import tempfile
from contextlib import contextmanager, nullcontext

import openai
import uvicorn
from anyio.from_thread import start_blocking_portal
from starlette.testclient import TestClient

from cluster.adapters.registry import AdapterRegistry
from cluster.api.app import create_app
from cluster.state.sweeper import Sweeper
from cluster.transport.local_client import local_client
from deploy.config.settings import Settings
from deploy.preflight import Preflight
from tests.e2e.live import Live
from tests.harness import rank_processes


def service_config(model, is_server=True, **settings):
    settings = Settings(model=str(model), **{"served_model_name": "base"} | settings)
    return Preflight(settings, "cpu").store(is_server)


@contextmanager
def ingress(config, engines, peer="127.0.0.1", portal=None):
    """A raw client, whose `openai` is the official one. `portal` is the engines' event loop."""
    app = create_app(config, engines, AdapterRegistry(config))
    with nullcontext(portal) if portal else start_blocking_portal() as portal:
        client = TestClient(app, "http://localhost", client=(peer, 1))
        client.portal, client.config, client.engines = portal, config, engines
        client.openai = openai.OpenAI(
            base_url=f"{client.base_url}/v1", api_key="none", max_retries=0, http_client=client
        )
        yield client


@contextmanager
def _replica(model, settings):
    with tempfile.TemporaryDirectory() as state:
        settings = {"dtype": "float32", "cache_memory": "8MiB", "state_dir": state} | settings
        config = service_config(model, **settings)
        with rank_processes(config.engine) as (link, _), start_blocking_portal() as portal:
            client = local_client(config.engine, link, link.recv())
            with portal.wrap_async_context_manager(client) as engines:
                yield config, engines, portal


@contextmanager
def with_ranks(model, **settings):
    """The same, in front of a real group of ranks."""
    with (
        _replica(model, settings) as (config, engines, portal),
        ingress(config, engines, portal=portal) as client,
    ):
        yield client


@contextmanager
def serving_without_ray(model, **settings):
    """The same, behind a real socket on loopback, and with a sweeper as a controller has."""

    def in_use():
        used = (own.request.adapter for own in engines.dispatcher.inflight_requests.values())
        return {adapter.files_digest for adapter in used if adapter}

    with (
        _replica(model, settings) as (config, engines, portal),
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        app = create_app(config, engines, AdapterRegistry(config))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        running = portal.start_task_soon(server.serve, [listener])
        sweeping = portal.start_task_soon(Sweeper.of(config).run, in_use)
        live = Live(None, listener.getsockname()[1], None)
        try:
            yield live
        finally:
            live.client.close()
            sweeping.cancel()
            server.should_exit = True
            running.result()
