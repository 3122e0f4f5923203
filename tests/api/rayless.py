"""The real routes in this process, for tests that need no Ray."""

import asyncio
import os
import socket
import tempfile
from contextlib import contextmanager

import openai
import uvicorn
from anyio.from_thread import start_blocking_portal
from starlette.testclient import TestClient

from cluster.adapters.registry import AdapterRegistry
from cluster.api.app import create_app
from cluster.control.controller import PlacementController
from cluster.control.messages import ReplicaInfo
from cluster.state.sweeper import Sweeper
from cluster.transport.channel import adopt, listen
from cluster.transport.cluster_client import ClusterClient
from cluster.transport.local_client import LocalClient
from cluster.transport.replica_server import ReplicaServer
from deploy.config.settings import Settings
from deploy.preflight import Preflight
from tests.e2e.live import Live, eventually
from tests.harness import rank_processes
from worker.messages import Ping


def service_config(model, is_server=True, **settings):
    settings = Settings(model=str(model), **{"served_model_name": "base"} | settings)
    return Preflight(settings, "cpu").store(is_server)


@contextmanager
def ingress(config, engines, peer="127.0.0.1"):
    """A raw client, whose `openai` is the official one."""
    app = create_app(config, engines, AdapterRegistry(config))
    with TestClient(app, "http://localhost", client=(peer, 1)) as client:
        client.config = config
        client.openai = openai.OpenAI(
            base_url=f"{client.base_url}/v1", api_key="none", max_retries=0, http_client=client
        )
        yield client


@contextmanager
def _ranks(model, settings):
    with tempfile.TemporaryDirectory() as state:
        settings = {"dtype": "float32", "cache_memory": "8MiB", "state_dir": state} | settings
        config = service_config(model, **settings)
        with rank_processes(config.engine) as (link, _):
            yield config, link, link.recv()


@contextmanager
def with_ranks(model, **settings):
    """The same, in front of a real group of ranks."""
    with (
        _ranks(model, settings) as (config, *group),
        ingress(config, engines := LocalClient(*group)) as client,
    ):
        client.portal.call(engines.start)
        yield client


@contextmanager
def serving_without_ray(model, **settings):
    """An ingress, a replica and a controller on one loop, behind a real socket on loopback."""
    with (
        _ranks(model, settings) as group,
        socket.create_server(("127.0.0.1", 0)) as listener,
        start_blocking_portal() as portal,
    ):
        running, server = portal.start_task(_serve, *group, listener)
        live = Live(None, listener.getsockname()[1], None)
        try:
            eventually(lambda: running.done() or live.call("/health")[0] == 200)
            yield live
        finally:
            live.client.close()
            server.should_exit = True
            running.result()


async def _serve(config, link, capacity, listener, task_status):
    async def exchange_reports():
        while True:
            replica_server.report()
            replica_server.core.apply(controller.heartbeat(replica_server.core.heartbeat()))
            controller.tick()
            cluster_client.follow(controller.routing_table(cluster_client.dispatcher.epoch, []))
            await asyncio.sleep(0.1)

    (engine := await adopt(link)).send(Ping())
    door, address = await listen("127.0.0.1", lambda channel: replica_server.serve(channel))
    info = ReplicaInfo("only", "node", address, os.getpid(), (), capacity, config.signature)
    replica_server = ReplicaServer(engine, info, await anext(aiter(engine)))
    controller, cluster_client = PlacementController(), ClusterClient(config)
    app = create_app(config, cluster_client, AdapterRegistry(config))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    sweep = Sweeper.of(config).run(lambda: controller.in_use)
    chores = asyncio.gather(replica_server.forward_outputs(), exchange_reports(), sweep)
    task_status.started(server)
    try:
        await server.serve([listener])
    finally:
        chores.cancel()
        door.close()
        engine.close()
