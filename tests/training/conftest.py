import pytest

import moorage
from tests.support import require


@pytest.fixture(scope="module")
def shared_runtime():
    """One for a whole module, so that kernels are compiled once."""
    with moorage.Runtime() as runtime:
        yield runtime


@pytest.fixture(params=["cpu", "cl"])
def backend(request, shared_runtime):
    require(request.param in shared_runtime.backends, "an OpenCL driver")
    return request.param


@pytest.fixture
def runtime():
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        yield runtime
