import pytest

import moorage
from tests.support import require


@pytest.fixture(scope="package")
def runtime():
    with moorage.Runtime(plugins=["cpu", "cl"]) as shared:
        yield shared


@pytest.fixture(params=["cpu", "cl"])
def backend(request, runtime):
    """Each tuned backend in turn."""
    require(request.param in runtime.backends, "an OpenCL driver")
    return request.param
