"""What a backend sees of weights that the file stores in a narrow type."""

import numpy as np
import pytest

import moorage
from tests.support.backends import host_plugin
from tests.support.models import Builder, assert_close, oracle, random_feeds


def normalised_convolution(stored):
    graph = Builder()
    levels = graph.constant(graph.random.integers(-99, 99, (8, 4, 3, 3)).astype(stored))
    weights = graph.DequantizeLinear(levels, 0.01) if stored == "int8" else graph.Cast(levels, to=1)
    y = graph.Conv(graph.input("x", (1, 4, 5, 5)), weights)
    variance = graph.constant(np.linspace(0.5, 2, 8, dtype=np.float32))
    y = graph.BatchNormalization(y, *(graph.weight(8) for _ in range(3)), variance)
    return graph.model(y=y)


@pytest.mark.parametrize("stored", ["int8", "float16"])
@pytest.mark.parametrize("backend", ["host", "cpu"])
def test_the_scaling_after_them_is_folded_in_unless_the_backend_keeps_them_narrow(stored, backend):
    model = normalised_convolution(stored)
    feeds = random_feeds(model)
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        runtime.register(host_plugin(ops={"Conv"}))
        network = runtime.load(model, backends=[backend])
        assert_close(network.run(feeds), oracle(model, feeds))
        report = network.report()
    if backend == "host":
        assert [placed.op for placed in report.placement] == ["Conv"]
    else:
        assert stored in {step.dtype for step in report.steps}
