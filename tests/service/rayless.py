"""The real routes in this process, for tests that need no Ray."""

import tempfile
from contextlib import contextmanager

import openai
from starlette.testclient import TestClient

from cluster.api.app import create_app
from cluster.catalogue import Catalogue
from cluster.local import LocalEngines, local_group
from deploy.preflight import Preflight
from deploy.settings import Settings


def service_config(model, **settings):
    return Preflight(
        Settings(model=str(model), served_model_name="base", **settings), "cpu"
    ).store()


@contextmanager
def ingress(config, engines, peer="127.0.0.1"):
    """A raw client, whose `openai` is the official one."""
    with TestClient(create_app(config, engines, Catalogue(config)), client=(peer, 1)) as client:
        client.config = config
        client.openai = openai.OpenAI(
            base_url=f"{client.base_url}/v1", api_key="none", max_retries=0, http_client=client
        )
        yield client


@contextmanager
def with_ranks(model, **settings):
    """The same, in front of a real group of ranks."""
    with tempfile.TemporaryDirectory() as state:
        settings = {"dtype": "float32", "cache_memory": "8MiB", "state_dir": state} | settings
        config = service_config(model, **settings)
        with (
            local_group(config.engine) as group,
            ingress(config, engines := LocalEngines(*group)) as client,
        ):
            client.portal.call(engines.start)
            yield client
