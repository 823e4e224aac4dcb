"""The tuned kernels against onnxruntime, on every instruction set of this machine."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moorage
from tests.support.models import Builder, assert_close, oracle, random_feeds

seeded = settings(max_examples=12, deadline=None, derandomize=True, database=None)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@st.composite
def windows(draw, largest=5):
    """An image's sides, and the attributes of a window that fits in it."""
    kernel, dilations = draw(pairs(1, largest)), draw(st.sampled_from([(1, 1), (1, 1), (2, 3)]))
    pads = [draw(st.integers(0, side - 1)) for side in kernel * 2]
    spare = draw(pairs(0, 20))
    sides = [(k - 1) * d + 1 + more for k, d, more in zip(kernel, dilations, spare, strict=True)]
    strides = draw(pairs(1, 3))
    return sides, {"kernel_shape": kernel, "dilations": dilations, "pads": pads, "strides": strides}


def convolution(shape, filters, constant=True, **attributes):
    graph = Builder()
    size = (filters, shape[1] // attributes.get("group", 1), *attributes["kernel_shape"])
    weights = graph.weight(*size) if constant else graph.input("w", size)
    y = graph.Conv(graph.input("x", shape), weights, graph.weight(filters), **attributes)
    return graph.model(y=graph.Relu(y))


@seeded
@given(
    windows(), st.sampled_from([1, 3, 16, 37, 130]), st.integers(2, 90), pairs(1, 2), st.booleans()
)
def test_convolutions(agrees, window, channels, filters, counts, constant):
    (sides, attributes), (batch, groups) = window, counts
    shape = (batch, channels * groups, *sides)
    agrees(convolution(shape, filters * groups, constant, group=groups, **attributes), "Product")


@seeded
@given(windows(largest=9), st.integers(2, 150), st.integers(1, 2), st.booleans())
def test_depthwise_convolutions(agrees, window, channels, batch, constant):
    sides, attributes = window
    agrees(convolution((batch, channels, *sides), channels, constant, group=channels, **attributes))


@pytest.mark.parametrize(("taps", "stride", "side"), [(3, 1, 7), (3, 2, 30), (5, 2, 17), (7, 1, 9)])
def test_depthwise_runs_of_pixels(agrees, taps, stride, side):
    window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": [taps // 2] * 4}
    agrees(convolution((2, 41, side, side), 41, group=41, **window), "Depthwise")


@pytest.mark.parametrize("shape", [(2, 3, 5, 19), (2, 3, 4, 1), (1, 17, 1, 6)])
def test_an_image_may_come_in_any_order_of_axes(agrees, shape):
    graph = Builder()
    outputs = []
    for number, order in enumerate(itertools.permutations(range(4))):
        stored = graph.input(f"x{number}", [shape[axis] for axis in order])
        x = graph.Transpose(graph.Neg(stored), perm=np.argsort(order).tolist())
        outputs.append(graph.Conv(x, graph.weight(4, shape[1], 3, 3), pads=[1, 2, 1, 0]))
    agrees(graph.model(*outputs), "Product")


@pytest.mark.parametrize("groups", [1, 2, 40])
def test_run_time_filters_may_come_in_any_order_of_axes(agrees, groups):
    graph, shape = Builder(), (40, 40 // groups, 3, 2)
    x, outputs = graph.input("x", (1, 40, 5, 9)), []
    for number, order in enumerate(itertools.permutations(range(4))):
        stored = graph.input(f"w{number}", [shape[axis] for axis in order])
        filters = graph.Transpose(stored, perm=np.argsort(order).tolist())
        outputs.append(graph.Conv(x, filters, group=groups))
    agrees(graph.model(*outputs), "Pack")


@pytest.mark.parametrize("channels", [3, 32])
def test_padding_does_not_turn_infinity_into_nan(run, channels):
    graph = Builder()
    ones = np.ones((4, channels, 3, 3), np.float32)
    model = graph.model(y=graph.Conv(graph.input("x", (1, channels, 5, 5)), ones, pads=[1] * 4))
    x = np.zeros((1, channels, 5, 5), np.float32)
    x[0, 0, 0, 0] = np.inf
    y = run(model, {"x": x})["y"]
    assert np.isposinf(y[..., :2, :2]).all()
    assert np.count_nonzero(y) == 4 * 4


def residual_block(shape, filters, pads):
    """The large product leaves room in the weights for a transform."""
    graph = Builder()
    x = graph.input("x", shape)
    first = graph.Conv(x, graph.weight(filters, shape[1], 3, 3), graph.weight(filters), pads=pads)
    second = graph.Conv(x, graph.weight(filters, shape[1], 3, 3), pads=pads)
    ballast = graph.MatMul(graph.input("v", (1, 320)), graph.weight(320, filters * shape[1]))
    return graph.model(y=graph.Relu(graph.Add(first, second)), z=ballast)


@pytest.mark.parametrize(
    ("shape", "filters", "pads"),
    [
        ((2, 32, 45, 38), 48, [1, 1, 1, 1]),
        ((1, 80, 23, 21), 144, [0, 2, 1, 0]),
        ((1, 144, 11, 13), 96, [1, 1, 1, 1]),
        ((1, 96, 30, 25), 27, [1, 1, 1, 1]),
    ],
)
def test_winograd(agrees, shape, filters, pads):
    agrees(residual_block(shape, filters, pads), "Winograd")


def test_winograd_adds_at_most_a_fifth_to_the_weights_and_can_be_turned_off(runtime):
    graph = Builder()
    x = graph.input("x", (1, 64, 24, 24))
    for _ in range(8):
        x = graph.Conv(x, graph.weight(64, 64, 3, 3), pads=[1] * 4)
    model = graph.model(y=graph.Conv(x, graph.weight(1024, 64, 5, 5)))
    sizes = {}
    for winograd in (False, True):
        options = {"cpu": {"winograd": winograd}}
        with runtime.load(model, backends=["cpu"], options=options) as network:
            sizes[winograd] = network.report().memory["cpu"].weight_bytes
    assert sizes[False] < 1.02 * model.ByteSize()
    assert sizes[False] < sizes[True] <= 1.2 * sizes[False]


@seeded
@given(st.integers(1, 250), st.integers(1, 700), st.integers(1, 150), pairs(0, 1), st.booleans())
def test_matrix_products(agrees, rows, depth, columns, flipped, constant):
    graph = Builder()
    a = graph.input("a", (rows, depth)[:: -1 if flipped[0] else 1])
    size = (depth, columns)[:: -1 if flipped[1] else 1]
    b = graph.weight(*size) if constant else graph.input("b", size)
    y = graph.Gemm(a, b, graph.weight(columns), transA=flipped[0], transB=flipped[1])
    agrees(graph.model(y=y))


@pytest.mark.parametrize("shapes", [((3, 9, 20), (3, 20, 35)), ((9, 20), (2, 2, 20, 35))])
def test_batched_products(agrees, shapes):
    graph = Builder()
    y = graph.MatMul(graph.input("a", shapes[0]), graph.input("b", shapes[1]))
    agrees(graph.model(y=y), "Product")


@seeded
@given(st.integers(1, 2), st.integers(2, 300), st.integers(2, 150), st.booleans())
def test_a_few_rows_by_a_factor_that_is_not_packed(agrees, rows, depth, columns, turned):
    graph = Builder()
    a, b = (
        graph.input("a", (3, rows, depth)),
        graph.input("b", (3, columns, depth) if turned else (3, depth, columns)),
    )
    y = graph.MatMul(a, graph.Transpose(b, perm=[0, 2, 1]) if turned else b)
    y = graph.Add(graph.Add(y, graph.weight(columns)), graph.input("c", (3, rows, columns)))
    agrees(graph.model(y=y), "Dots" if turned else "WeightedRows")


def test_gelu_after_a_product(agrees):
    graph = Builder()
    x = graph.MatMul(graph.input("x", (13, 40)), graph.weight(40, 70))
    gate = graph.Add(graph.Erf(graph.Div(x, 2**0.5)), 1.0)
    agrees(graph.model(y=graph.Mul(graph.Mul(x, gate), 0.5)), "Product", tolerance=1e-6)


@seeded
@given(windows(), st.integers(1, 150), st.sampled_from([None, 0, 1]), st.booleans())
def test_pools(agrees, window, channels, counts_padding, ceil_mode):
    graph, (sides, attributes) = Builder(opset=19), window
    x = graph.Conv(graph.input("x", (2, 1, *sides)), graph.weight(channels, 1, 1, 1))
    if counts_padding is None:
        y = graph.MaxPool(x, ceil_mode=ceil_mode, **attributes)
    else:
        y = graph.AveragePool(
            x, ceil_mode=ceil_mode, count_include_pad=counts_padding, **attributes
        )
    agrees(graph.model(y=y, z=graph.GlobalAveragePool(x)), "Sweep")


@pytest.mark.parametrize("shape", [(3, 5), (300, 131)])
def test_softmax_and_layer_norm(agrees, shape):
    graph = Builder()
    x = graph.Add(graph.Mul(graph.input("x", shape), 30.0), 100.0)
    normal = graph.LayerNormalization(x, graph.weight(shape[1]), graph.weight(shape[1]))
    agrees(graph.model(y=graph.Softmax(x)), "Exponentials")
    agrees(graph.model(y=normal), "Normalise")


def attention(queries, keys, depth, mask_shape):
    graph = Builder()
    q, k, v = (
        graph.input(name, (2, length, 3, depth))
        for name, length in zip("qkv", (queries, keys, keys), strict=True)
    )
    heads = [0, 2, 1, 3]
    scores = graph.MatMul(graph.Transpose(q, perm=heads), graph.Transpose(k, perm=[0, 2, 3, 1]))
    scores = graph.Div(scores, depth**0.5)
    if mask_shape:
        scores = graph.Add(scores, graph.input("mask", mask_shape))
    y = graph.MatMul(graph.Softmax(scores), graph.Transpose(v, perm=heads))
    return graph.model(y=graph.Transpose(y, perm=heads))


@pytest.mark.parametrize(("queries", "keys", "depth"), [(2, 3, 5), (70, 45, 32), (17, 33, 21)])
@pytest.mark.parametrize("mask", ["none", "by key", "full"])
def test_attention(agrees, queries, keys, depth, mask):
    shape = {"none": None, "by key": (2, 1, 1, keys), "full": (1, 3, queries, keys)}[mask]
    model = attention(queries, keys, depth, shape)
    feeds = random_feeds(model)
    if shape:
        feeds["mask"][..., 1::2] = -np.inf
    agrees(model, "Attend" if queries > 8 else "PartialAttention", feeds)


def test_a_new_batch_size_or_length_compiles_nothing(caplog):
    graph = Builder()
    x = graph.MatMul(graph.input("x", ("batch", "length", 48)), graph.weight(48, 48))
    x = graph.LayerNormalization(x, graph.weight(48))
    model = graph.model(y=graph.Softmax(graph.MatMul(x, graph.Transpose(x, perm=[0, 2, 1]))))
    caplog.set_level("INFO", "moorage.progress")
    with moorage.Runtime(plugins=["cpu"], options={"cpu": {"cache_dir": ""}}) as runtime:
        network = runtime.load(model, backends=["cpu"])
        network.run(random_feeds(model, batch=2, length=9))
        assert "Compiling" in caplog.text
        caplog.clear()
        for batch, length in [(3, 70), (2, 2), (7, 133)]:
            feeds = random_feeds(model, batch=batch, length=length)
            assert_close(network.run(feeds), oracle(model, feeds))
    assert "Compiling" not in caplog.text
