"""Nodes that reach a tuned kernel as a float32 convolution or product of two dimensions."""

import re

import numpy as np
import pytest

import moorage
from tests.support import require
from tests.support.generator import tasks
from tests.support.models import Builder, assert_close, oracle, random_feeds

SETTINGS = [{}, {"pack": False}, {"reads": "row_major", "writes": "row_major"}, {"decline": True}]


def volume(dims=(4, 5, 6), fed=False, **attributes):
    """With a residual, and made inside a Concat."""
    g, depth = Builder(), 4 // attributes.get("group", 1)
    x = g.input("x", ("n", 4, *dims))
    weights = g.input("w", (4, depth, 3, 2, 3)) if fed else g.weight(4, depth, 3, 2, 3)
    y = g.Relu(g.Conv(x, weights, g.weight(4), **attributes))
    z = g.Add(g.Conv(y, g.weight(4, 4, 1, 1, 1)), y)
    model = g.model(y=g.Neg(g.Concat(z, g.Conv(z, g.weight(3, 4, 1, 1, 1)), axis=1)))
    return model, random_feeds(model, n=2)


def transposed(kernel, **attributes):
    g = Builder()
    x = g.input("x", (2, 3, *(5, 4)[: len(kernel)]))
    model = g.model(y=g.ConvTranspose(x, g.weight(3, 2, *kernel), g.weight(2), **attributes))
    return model, random_feeds(model)


def integer(op, shape, weights, **attributes):
    """The input's zero point arrives at run time. Two nodes share weights but no zero point."""
    g, filters = Builder(), weights[0 if "Conv" in op else 1]
    x, zero = g.input("x", shape, np.uint8), g.input("zero", (), np.uint8)
    levels = g.constant(g.random.integers(0, 256, weights, np.uint8))
    scales = np.exp2(-g.random.integers(7, 10, filters)).astype(np.float32)
    bias = [g.random.integers(-999, 999, filters, np.int32)] * (op == "QLinearConv")

    def node(middle):
        if "Integer" in op:
            return g.node(op, x, levels, zero, np.uint8(middle), **attributes)
        own = (levels, scales, np.full(filters, middle, np.uint8))
        return g.node(op, x, 0.5, zero, *own, 2.0, np.uint8(120), *bias, **attributes)

    feeds = {"x": g.random.integers(0, 256, shape, np.uint8), "zero": np.array(131, np.uint8)}
    return g.model(node(128), node(125)), feeds


CASES = {
    "volume": lambda: volume(pads=[1, 0, 1, 1, 1, 1]),
    "strided volume": lambda: volume((7, 5, 6), strides=[2, 1, 2], dilations=[2, 2, 1], group=2),
    "depthwise volume": lambda: volume(group=4, auto_pad="SAME_UPPER"),
    "one plane": lambda: volume((3, 2, 3), fed=True),
    "doubling": lambda: transposed((3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]),
    "uneven phases": lambda: transposed((5, 4), strides=[2, 3]),
    "signal": lambda: transposed((7,), strides=[3], pads=[2, 0]),
    "ConvInteger": lambda: integer("ConvInteger", (1, 32, 28, 28), (32, 32, 3, 3), pads=[1] * 4),
    "QLinearConv": lambda: integer("QLinearConv", (2, 4, 5, 6), (6, 2, 3, 3), group=2),
    "depthwise signal": lambda: integer("QLinearConv", (2, 4, 9), (4, 1, 3), group=4, pads=[2, 1]),
    "MatMulInteger": lambda: integer("MatMulInteger", (2, 3, 700), (700, 5)),
    "QLinearMatMul": lambda: integer("QLinearMatMul", (3, 20), (20, 5)),
}


@pytest.mark.parametrize("settings", SETTINGS, ids=repr)
@pytest.mark.parametrize("name", CASES)
def test_it_becomes_tasks(trial, name, settings):
    model, feeds = CASES[name]()
    found = tasks(trial(model, **settings).run(feeds))
    products = [node for node in model.graph.node if re.search("Conv|MatMul", node.op_type)]
    assert len(found) == (0 if "decline" in settings else len(products))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cl", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", CASES)
def test_the_built_in_kernels_agree(name, backend):
    model, feeds = CASES[name]()
    with moorage.Runtime(plugins=[backend]) as runtime:
        require(backend in runtime.backends, "an OpenCL driver")
        assert_close(runtime.load(model, backends=[backend]).run(feeds), oracle(model, feeds))


def test_sums_too_large_for_float32_stay_in_integers(trial):
    g = Builder()
    y = g.MatMulInteger(g.input("x", (1, 301), np.uint8), np.full((301, 2), 255, np.uint8))
    assert not tasks(trial(g.model(y=y)).run({"x": np.full((1, 301), 255, np.uint8)}))
