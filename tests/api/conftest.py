from contextlib import ExitStack

import pytest


@pytest.fixture
def application():
    """Starts the real routes and registry, as one ingress would, in front of any engines."""
    # Imported late, since a bare GPU box reads this file too.
    from tests.api.engineless import RecordingEngines
    from tests.api.rayless import ingress, service_config

    def start(model, engines=None, peer="127.0.0.1", **settings):
        config = service_config(model, **settings)
        return running.enter_context(ingress(config, engines or RecordingEngines(), peer))

    with ExitStack() as running:
        yield start
