"""Layers that differ only in a scalar share their kernels."""

import numpy as np
import pytest

import moorage
from tests.support import require
from tests.support.models import Builder, assert_close, oracle, random_feeds


def dense(graph, x):
    return graph.MatMul(x, graph.weight(8, 8))


def attend(graph, x, number):
    scores = graph.Mul(graph.MatMul(x, graph.Transpose(x, perm=[0, 2, 1])), number)
    return graph.MatMul(graph.Softmax(scores), x)


def through(dtype, code):
    def layer(graph, x, number):
        added = graph.Add(graph.Cast(x, to=code), np.array(-100 * number, dtype))
        return graph.Softmax(graph.Cast(added, to=1))

    return layer


LAYERS = {
    "epilogue": lambda g, x, number: g.Tanh(g.Mul(dense(g, x), number)),
    "nest": lambda g, x, number: g.Softmax(g.Add(g.Mul(x, -number), 0.5)),
    "attribute": lambda g, x, number: g.LeakyRelu(dense(g, x), alpha=number / 2),
    "bounds": lambda g, x, number: g.Clip(dense(g, x), -number, 2 * number),
    "epsilon": lambda g, x, number: g.LayerNormalization(x, g.weight(8), epsilon=number),
    "reduction": lambda g, x, n: g.InstanceNormalization(x, g.weight(3), g.weight(3), epsilon=n),
    "pool": lambda g, x, number: g.Mul(g.MaxPool(x, kernel_shape=[3], pads=[1, 1]), number),
    "attention": attend,
    "int8": through(np.int8, 3),
    "int64": through(np.int64, 7),
    "float64": through(np.float64, 11),
}


@pytest.mark.parametrize("backend", ["cpu", "cl"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in ("epilogue", "nest") else pytest.mark.full) for n in LAYERS],
)
def test_sixty_layers_compile_a_few_kernels(name, backend, tmp_path):
    graph = Builder()
    layers = [graph.input("x", (2, 3, 8))]
    for number in np.linspace(0.51, 1.2, 60).tolist():
        layers.append(LAYERS[name](graph, layers[0], number))
    model = graph.model(*layers[1:])
    feeds = random_feeds(model)
    options = {backend: {"cache_dir": str(tmp_path)}}
    with moorage.Runtime(plugins=[backend], options=options) as runtime:
        require(backend in runtime.backends, "an OpenCL driver")
        assert_close(runtime.load(model, backends=[backend]).run(feeds), oracle(model, feeds), 2e-5)
    assert 0 < sum(path.is_file() for path in tmp_path.rglob("*")) <= 8
