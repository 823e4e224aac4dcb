"""Settings for the whole suite."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import ROOT, require
from tests.support.fds import dma_bufs  # noqa: F401
from tests.support.sampling import mark_unsampled

# Compiled kernels stay in the checkout, out of the user's own cache.
os.environ.setdefault("MOORAGE_CACHE_DIR", str(ROOT / ".cache" / "kernels"))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    mark_unsampled(items)


@pytest.fixture(params=["cpu", "cl"])
def backend(request, runtime):
    """Each tuned backend in turn, of the folder's own `runtime`."""
    require(request.param in runtime.backends, "an OpenCL driver")
    return request.param
