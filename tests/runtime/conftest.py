import pytest

import moorage
from tests.support.backends import host_plugin


@pytest.fixture
def runtime():
    with moorage.Runtime(plugins=["cpu", "cl"]) as runtime:
        yield runtime


@pytest.fixture
def host(runtime):
    """The plugin of a backend "host", written in Python so that a test can interfere with it."""
    plugin = host_plugin()
    runtime.register(plugin, "host")
    return plugin
