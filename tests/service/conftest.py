from contextlib import ExitStack

import pytest


@pytest.fixture
def application():
    """Starts the real routes and catalogue, as one ingress would, in front of any engines."""
    # Imported late, since a bare GPU box reads this file too.
    from starlette.testclient import TestClient

    from cluster.api.app import create_app
    from cluster.catalogue import Catalogue
    from deploy.preflight import Preflight
    from deploy.settings import Settings
    from tests.service.engineless import RecordingEngines

    def start(model, engines=None, peer="127.0.0.1", **settings):
        settings = Settings(model=str(model), served_model_name="base", **settings)
        config = Preflight(settings, "cpu").store()
        app = create_app(config, engines or RecordingEngines(), Catalogue(config))
        client = running.enter_context(TestClient(app, client=(peer, 1)))
        client.config = config
        return client

    with ExitStack() as running:
        yield start
