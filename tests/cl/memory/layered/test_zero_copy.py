"""The zero-copy tests of every backend, on each real device's profile."""

import pytest

from tests.cl.memory.layered.profiles import PROFILES
from tests.memory.test_zero_copy import *  # noqa: F403
from tests.support.fds import REAL
from tests.support.zero_copy import model

pytestmark = pytest.mark.sample(1)


@pytest.fixture
def backend():
    return "cl"


@pytest.fixture(params=["mali-g610"] if REAL else PROFILES)  # emulation compiles slowly
def runtime(request, runtime_like):
    return runtime_like(request.param)


@pytest.fixture
def network(runtime):
    return runtime.load(model(), backends=["cl"])


@pytest.fixture
def imports():
    return 300  # the layer reads the process's mappings for each
