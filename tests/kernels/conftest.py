import pytest
import torch

from worker.backend import Backend
from worker.config import EngineConfig

DTYPES = "float32", "float16", "bfloat16"


def case(kernels, device, dtype, *marks):
    name = f"{kernels}-on-{device}-{dtype}"
    return pytest.param((kernels, device, getattr(torch, dtype)), marks=marks, id=name)


@pytest.fixture(
    params=[
        *(case("cpu", "cpu", dtype) for dtype in DTYPES),
        *(case("gpu", "cpu", dtype, pytest.mark.interpreted) for dtype in DTYPES),
        *(case("gpu", "cuda", dtype, pytest.mark.gpu) for dtype in DTYPES),
    ]
)
def backend(request):
    kernels, device, dtype = request.param
    torch.manual_seed(0)
    return Backend.choose(EngineConfig("", device, kernels=kernels), dtype)


@pytest.fixture
def randn(backend):
    return lambda *shape, dtype=backend.compute_dtype: torch.randn(shape).to(backend.device, dtype)


@pytest.fixture
def assert_close(backend):
    def check(found, expected, rounded_to=backend.compute_dtype):
        """Equal but for a few roundings, measured against the largest value."""
        bound = max(2e-5, 4 * torch.finfo(rounded_to).eps) * expected.float().abs().max()
        assert found.shape == expected.shape
        assert (found.float() - expected.float()).abs().max() <= bound

    return check
