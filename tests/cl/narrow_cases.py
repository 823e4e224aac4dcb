"""Models in narrow types. Each gives its feeds, what should come of them, and a type to report."""

from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
import onnx.reference
from onnx import numpy_helper

from tests.cl import cases
from tests.support import narrow
from tests.support.models import Builder, assert_close, oracle, random_feeds
from tests.support.narrow import Form

HALF_ERROR = 3e-3


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: dict
    expected: dict
    dtype: str
    tolerance: float = 1e-5
    precision: str = "float32"

    def check(self, runtime):
        """Gives the steps."""
        options = {"cl": {"precision": self.precision}}
        with runtime.load(self.model, backends=["cl"], options=options) as network:
            assert_close(network.run(self.feeds), self.expected, self.tolerance)
            steps = network.profile(self.feeds).steps
        assert self.dtype in {step.dtype for step in steps}
        return steps


def product(form, rows, depth, columns):
    model, exact = narrow.product(form, depth, columns, rows=rows)
    feeds = random_feeds(model)
    return Case(model, feeds, {"y": exact(feeds["x"])}, form.kept)


def convolution(form, channels, groups):
    model, plain = narrow.convolution(form, channels, groups)
    feeds = random_feeds(model)
    return Case(model, feeds, oracle(plain, feeds), form.kept, 3e-5)


def decoder(form):
    (model, exact), ids = narrow.decoder(form), np.array([3, 199, -1, 0, 77])
    return Case(model, {"ids": ids}, {"y": exact(ids)}, form.kept)


def integers(dtype, channels, zeros=0, *, requantised=False):
    """Levels at both ends of their range, by weights whose zero points are near `zeros`."""
    graph, limits = Builder(), np.iinfo(dtype)
    x = graph.input("x", (2, channels, 7, 6), dtype)
    weights = graph.random.choice(np.int8([-128, 127, 5, -9]), (20, channels, 3, 3))
    zero, points = dtype(limits.min + 77), np.int8(zeros)
    if requantised:
        bias, scales = np.arange(20, dtype=np.int32) * 99, np.float32(2.0 ** -(np.arange(20) % 3))
        given = (1.0, zero, weights, scales, np.full(20, points), 4096.0, zero, bias)
        y = graph.QLinearConv(x, *given, pads=cases.PADS)
    else:
        y = graph.ConvInteger(x, weights, zero, points, pads=cases.PADS)
    model, levels = graph.model(y=y), np.array([limits.min, limits.max, 100], dtype)
    feeds = {"x": graph.random.choice(levels, (2, channels, 7, 6))}
    (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    return Case(model, feeds, {"y": expected}, "int8")


def integer_product():
    graph = Builder()
    weights, x = (graph.random.integers(0, 256, shape, np.uint8) for shape in ((52, 9), (5, 52)))
    sums = graph.MatMulInteger(graph.input("x", x.shape, x.dtype), weights, None, np.uint8(128))
    model = graph.model(y=graph.Max(graph.Div(sums, np.int32(7)), np.arange(9, dtype=np.int32)))
    exact = np.trunc(x.astype(int) @ (weights.astype(int) - 128) / 7)
    return Case(model, {"x": x}, {"y": np.maximum(exact, range(9)).astype(np.int32)}, "int8")


def in_halves(wide, feeds):
    """A float32 model as a float16 one."""
    model, feeds = onnx.ModelProto(), {key: _halved(value) for key, value in feeds.items()}
    model.CopyFrom(wide)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(_halved(numpy_helper.to_array(tensor)), tensor.name)
        )
    for kind in (value.type.tensor_type for value in model.graph.input):
        kind.elem_type = onnx.TensorProto.FLOAT16
    exact = oracle(wide, {key: value.astype(np.float32) for key, value in feeds.items()})
    expected = {key: _halved(value) for key, value in exact.items()}
    return Case(model, feeds, expected, "float16", HALF_ERROR)


def _halved(array):
    return array.astype(np.float16) if array.dtype == np.float32 else array


def rounded(model):
    feeds = random_feeds(model)
    return Case(model, feeds, oracle(model, feeds), "float16", HALF_ERROR, "float16")


def images():
    graph = Builder()
    x = graph.Relu(graph.Conv(graph.input("x", (1, 3, 12, 10)), graph.weight(8, 3, 3, 3)))
    x = graph.MaxPool(x, kernel_shape=[2, 2])
    y = graph.Add(graph.Conv(x, graph.weight(8, 8, 3, 3), pads=cases.PADS), x)
    y = graph.Concat(graph.Conv(y, graph.weight(8, 1, 1, 1), group=8), graph.Neg(y), axis=1)
    return graph.model(y=y, x_again=graph.Transpose(x))


def encoder():
    """Its second sentence is masked whole, with the least float32."""
    graph = Builder()
    x, mask = graph.input("x", (2, 5, 16)), np.zeros((2, 1, 5), np.float32)
    mask[1] = mask[0, 0, 3:] = np.finfo(np.float32).min
    query, key, value = (graph.MatMul(x, graph.weight(16, 16)) for _ in range(3))
    scores = graph.Add(graph.MatMul(query, graph.Transpose(key, perm=[0, 2, 1])), mask)
    y = graph.MatMul(graph.MatMul(graph.Softmax(scores), value), graph.weight(16, 16))
    y = graph.LayerNormalization(graph.Add(y, x), graph.weight(16))
    return graph.model(y=graph.MatMul(y, graph.weight(16, 6)))


HALVED = (
    *("stem", "residual 3x3", "depthwise", "flipped filters"),
    *("masked attention", "one masked query", "layer norm"),
)
CASES = {
    "4-bit blocks": partial(product, Form("uint4", 24, True, np.float16), 5, 100, 37),
    "8-bit row": partial(product, Form("int8"), 1, 301, 6),
    "bfloat16": partial(product, Form("bfloat16"), 9, 33, 40),
    "8-bit groups": partial(convolution, Form("uint8", zeros=True), 6, 2),
    "4-bit 3x3": partial(convolution, Form("int4"), 8, 1),
    "tied 4 bits": partial(decoder, Form("int4", 16, scales=narrow.SCALES[2])),
    "uint8 sums": partial(integers, np.uint8, 16),
    "int8 requantised": partial(integers, np.int8, 12, requantised=True),
    "odd channels": partial(integers, np.uint8, 3),
    "far zero point": partial(integers, np.int8, 4, 9, requantised=True),
    "integer product": integer_product,
    **{f"float16 {name}": lambda n=name: in_halves(*cases.case(n)) for name in HALVED},
    "rounded images": lambda: rounded(images()),
    "rounded encoder": lambda: rounded(encoder()),
}
