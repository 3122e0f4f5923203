"""The tests of the routes again, against `polyrank serve` on a real Ray."""

import json

import pytest

from tests.api.test_api import *  # noqa: F403
from tests.e2e.live import serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def start_server(tmp_path_factory):
    def start(model, **settings):
        (file := tmp_path_factory.mktemp("config") / "config.yaml").write_text(json.dumps(settings))
        return serving(model, "--config", file)

    return start
