import pytest

import moorage
from tests.support.generator import generator_plugin
from tests.support.models import assert_close, oracle, random_feeds


class Trial:
    """A model on the NumPy generator. Each run is checked against onnxruntime."""

    def __init__(self, runtime, model, **settings):
        self.model, self.plugin = model, generator_plugin(**settings)
        runtime.register(self.plugin, "numpy")
        self.network = runtime.load(model, backends=["numpy"])

    def run(self, feeds=None, tolerance=1e-4, **sizes):
        """The program that ran, without the copies that the plan made needless."""
        feeds = feeds or random_feeds(self.model, **sizes)
        assert_close(self.network.run(feeds), oracle(self.model, feeds), tolerance)
        return self.plugin.backend.programs[-1] if self.plugin.backend.programs else None


@pytest.fixture
def trial():
    with moorage.Runtime(plugins=[]) as runtime:
        yield lambda model, **settings: Trial(runtime, model, **settings)
