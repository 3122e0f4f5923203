import logging
import os
from importlib.util import find_spec

# Tests run side by side, and a thread that spins while it waits would take a core from the others.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"

from tests.tiny import Zoo

# A bare GPU box has the engine's dependencies and no others.
collect_ignore_glob = (
    [] if find_spec("ray") and find_spec("pydantic") else ["api/test_*", "e2e/test_*"]
)

torch.set_num_threads(1)  # tiny models only lose by threads


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("interpreted") and torch.cuda.is_available():
        pytest.skip("with a GPU, Triton kernels are compiled and not interpreted")


@pytest.fixture(autouse=True)
def _sanitizing_interpreter(request, monkeypatch):
    if request.node.get_closest_marker("interpreted"):
        from tests.kernels import interpreter

        interpreter.install(monkeypatch)


@pytest.fixture(autouse=True)
def state_home(monkeypatch, tmp_path_factory):
    """So that no test shares the user's adapters, or another test's."""
    monkeypatch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state-home")))
    return folder


@pytest.fixture(autouse=True)
def _plain_logger(monkeypatch):
    """`polyrank.main` gives the logger a handler of its own, which would hide it from `caplog`."""
    logger = logging.getLogger("polyrank")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))
