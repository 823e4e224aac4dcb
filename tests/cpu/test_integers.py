"""The integer kernels against NumPy, on every instruction set of this machine."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moorage
from moorage_cpu._jit import targets
from tests.cpu.test_kernels import pairs, windows
from tests.support.models import Builder, oracle

seeded = settings(max_examples=10, deadline=None, derandomize=True, database=None)
signs = st.sampled_from([np.uint8, np.int8])
WEIGHTS = ("symmetric", "seven bits", "one zero point", "zero points")


def levels(random, dtype, *shape):
    """Two in three are at an end of the range."""
    limits = np.iinfo(dtype)
    choices = [limits.min, limits.max, random.integers(limits.min, limits.max, shape)]
    return np.asarray(np.choose(random.integers(0, 3, shape), choices), dtype)


def weights_and_zeros(random, kind, shape, axis):
    if kind == "zero points":
        return levels(random, np.int8, *shape), levels(random, np.int8, shape[axis])
    if kind == "one zero point":
        return levels(random, np.uint8, *shape), levels(random, np.uint8)
    whole = levels(random, np.int8, *shape)
    return whole.clip(-64, 64) if kind == "seven bits" else whole, np.int8(0)


def convolved(x, filters, group, kernel_shape, dilations, pads, strides):
    x = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]])
    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel_shape, dilations, strict=True)]
    patches = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    patches = patches[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    parts = zip(np.split(patches, group, 1), np.split(filters, group), strict=True)
    return np.concatenate([np.einsum("nchwyx,mcyx->nmhw", a, b) for a, b in parts], 1)


@pytest.fixture(scope="session")
def in_integers(runtime):
    """Runs a model, and checks that no step multiplies in floats."""

    def in_integers(model, feeds, kernel="Integer"):
        with runtime.load(model, backends=["cpu"], strict=True) as network:
            steps = network.profile(feeds).steps
            assert {step.dtype for step in steps if kernel in step.label} & {"int8", "uint8"}
            assert not any(step.label.endswith((" Product", " Depthwise")) for step in steps)
            return network.run(feeds)["y"], steps

    return in_integers


def check_convolution(in_integers, window, shape, filters, group, dtype, kind, kernel):
    (sides, attributes), random, graph = window, np.random.default_rng(1), Builder()
    size = (filters, shape[1] // group, *attributes["kernel_shape"])
    weights, zeros = weights_and_zeros(random, kind, size, 0)
    feeds = {"x": levels(random, dtype, *shape, *sides), "zero": levels(random, dtype)}
    x, zero = (graph.input(name, feed.shape, dtype) for name, feed in feeds.items())
    y = graph.ConvInteger(x, weights, zero, zeros, group=group, **attributes)
    centred = weights.astype(np.int64) - np.reshape(zeros, (-1, 1, 1, 1))
    expected = convolved(feeds["x"].astype(np.int64) - feeds["zero"], centred, group, **attributes)
    np.testing.assert_array_equal(in_integers(graph.model(y=y), feeds, kernel)[0], expected)


@pytest.mark.parametrize("kind", WEIGHTS)
@settings(seeded, max_examples=4)
@given(windows(), st.sampled_from([1, 2, 3, 4, 16, 37]), st.integers(2, 90), pairs(1, 2), signs)
def test_convolutions_are_exact(in_integers, kind, window, channels, filters, counts, dtype):
    batch, group = counts
    shape, kernel = (batch, channels * group), "IntegerProduct"
    check_convolution(in_integers, window, shape, filters * group, group, dtype, kind, kernel)


@pytest.mark.parametrize("kind", WEIGHTS)
@settings(seeded, max_examples=4)
@given(windows(), st.integers(2, 70), st.integers(1, 2), signs)
def test_depthwise_convolutions_are_exact(in_integers, kind, window, channels, batch, dtype):
    shape, kernel = (batch, channels), "IntegerDepthwise"
    check_convolution(in_integers, window, shape, channels, channels, dtype, kind, kernel)


@pytest.mark.full
@settings(seeded, max_examples=150)
@given(windows(7), st.integers(1, 70), pairs(1, 4), st.data())
def test_many_more_convolutions_are_exact(in_integers, window, channels, counts, data):
    batch, group = counts
    filters = data.draw(st.integers(1, 150)) * group
    if data.draw(st.booleans()):
        channels, group, filters = 1, channels, channels
    dtype, kind = data.draw(signs), data.draw(st.sampled_from(WEIGHTS))
    shape = (batch, channels * group)
    check_convolution(in_integers, window, shape, filters, group, dtype, kind, "Integer")


@pytest.mark.parametrize(("kind", "dtype"), list(itertools.product(WEIGHTS, [np.uint8, np.int8])))
def test_products_are_exact_for_every_number_of_rows(runtime, kind, dtype):
    random, graph, (depth, columns) = np.random.default_rng(2), Builder(), (1030, 75)
    weights, zeros = weights_and_zeros(random, kind, (depth, columns), 1)
    zero = levels(random, dtype)
    y = graph.MatMulInteger(graph.input("x", ("rows", depth), dtype), weights, zero, zeros)
    with runtime.load(graph.model(y=y), backends=["cpu"], strict=True) as network:
        for rows in (*range(18), 300, 700):
            x = levels(random, dtype, rows, depth)
            expected = (x.astype(np.float64) - zero) @ (weights.astype(np.float64) - zeros)
            np.testing.assert_array_equal(network.run({"x": x})["y"], expected)


@pytest.mark.parametrize("weight", [-128, 127, -64, 64, 65])
@pytest.mark.parametrize("level", [np.uint8(255), np.int8(-128), np.int8(127)], ids=repr)
def test_no_partial_sum_saturates(in_integers, level, weight):
    graph, depth = Builder(), 40_000
    x = graph.input("x", (7, depth), level.dtype)
    y = graph.MatMulInteger(x, np.full((depth, 16), weight, np.int8))
    sums, _ = in_integers(graph.model(y=y), {"x": np.full((7, depth), level)})
    assert (sums == depth * int(level) * weight).all()


@pytest.mark.parametrize("target", [target.name for target in targets.TARGETS])
def test_every_kind_of_weights_compiles_for_every_instruction_set(target, tmp_path):
    random, graph = np.random.default_rng(5), Builder()
    x, outputs = graph.input("x", (1, 4, 5, 5), np.uint8), []
    for kind, group in itertools.product(("symmetric", "zero points"), (1, 4)):
        weights, zeros = weights_and_zeros(random, kind, (4, 4 // group, 2, 2), 0)
        outputs.append(graph.ConvInteger(x, weights, None, zeros, group=group))
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        options = {"cpu": {"target": target, "threads": 1}}
        runtime.compile(graph.model(*outputs), tmp_path / "net", backends=["cpu"], options=options)
    assert b"IntegerDepthwise" in (tmp_path / "net").read_bytes()


class Quantised(Builder):
    """Writes layers in the QDQ form. Scales are powers of two, so that floats are exact too."""

    def __init__(self, dtype):
        super().__init__(opset=19)
        self.dtype = dtype

    def rounded(self, x, scale, zero):
        zero = self.dtype(zero + np.iinfo(self.dtype).min)
        return self.DequantizeLinear(self.QuantizeLinear(x, scale, zero), scale, zero)

    def filters(self, *shape, axis=0):
        stored = self.random.integers(-127, 128, shape, np.int8)
        scales = np.float32(2) ** self.random.integers(-10, -8, shape[axis]).astype(np.float32)
        return self.DequantizeLinear(stored, scales, axis=axis)

    def bias(self, channels):
        return self.DequantizeLinear(self.random.integers(-99, 99, channels, np.int32), 2.0**-8)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_activations_stay_in_8_bits_from_layer_to_layer(in_integers, dtype):
    g = Quantised(dtype)
    x = g.rounded(g.input("x", (2, 3, 16, 16)), 1 / 32, 131)
    x = g.rounded(g.Relu(g.Conv(x, g.filters(24, 3, 3, 3), g.bias(24), pads=[1] * 4)), 1 / 32, 0)
    x = g.rounded(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 1 / 32, 0)
    main = g.Conv(x, g.filters(24, 1, 3, 3), g.bias(24), group=24, pads=[1] * 4)
    main = g.rounded(g.Clip(main, 0.0, 6.0), 1 / 64, 3)
    sides = [g.rounded(g.Conv(each, g.filters(40, 24, 1, 1)), 1 / 16, 127) for each in (main, x)]
    x = g.rounded(g.Relu(g.Add(*sides)), 1 / 16, 9)
    x = g.rounded(g.Add(x, g.rounded(g.Conv(x, g.filters(40, 40, 1, 1)), 1 / 8, 128)), 1 / 8, 77)
    x = g.rounded(g.Flatten(g.rounded(g.GlobalAveragePool(x), 1 / 64, 100)), 1 / 64, 100)
    x = g.rounded(g.Gemm(x, g.filters(33, 40), g.bias(33), transB=1), 1 / 64, 128)
    model = g.model(y=g.MatMul(x, g.filters(33, 5, axis=1)))
    feeds = {"x": g.random.normal(size=(2, 3, 16, 16)).astype(np.float32)}
    y, steps = in_integers(model, feeds)
    np.testing.assert_array_equal(y, oracle(model, feeds)["y"])
    assert np.unique(y).size == y.size
    assert {step.dtype for step in steps} == {np.dtype(dtype).name}
    assert len([step for step in steps if "Interleave" not in step.label]) == 10


MOVES = {
    "Concat": lambda g, x: g.Concat(x, x, axis=1),
    "Pad": lambda g, x: g.Pad(x, [0, 1, 2, 0, 0, 0, 1, 3]),
    "Resize": lambda g, x: g.Resize(x, None, [1.0, 1.0, 2.0, 1.5]),
    "Slice": lambda g, x: g.Slice(x, [1], [3], [2]),
    "Transpose": lambda g, x: g.Transpose(x),
}


@pytest.mark.parametrize("op", MOVES)
@pytest.mark.parametrize("scale", [0.03, 0.07])
def test_levels_are_moved_as_they_are_unless_their_scale_changes(runtime, op, scale):
    g = Quantised(np.int8)
    moved = MOVES[op](g, g.rounded(g.input("x", (2, 3, 4, 6)), 0.03, 100))
    model = g.model(y=g.QuantizeLinear(moved, scale, np.int8(-28)))
    feeds = {"x": g.random.normal(size=(2, 3, 4, 6)).astype(np.float32)}
    with runtime.load(model, backends=["cpu"]) as network:
        np.testing.assert_array_equal(network.run(feeds)["y"], oracle(model, feeds)["y"])
        floats = any(step.dtype == "float32" for step in network.profile(feeds).steps)
        assert floats == (scale != 0.03)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_requantising_rounds_ties_to_even(in_integers, dtype):
    random, graph = np.random.default_rng(3), Builder()
    feeds = {"x": random.integers(0, 9, (1, 5, 9, 9)).astype(dtype)}
    weights, bias = random.integers(-9, 9, (21, 5, 1, 1), np.int8), np.arange(21, dtype=np.int32)
    factors = (graph.input("x", (1, 5, 9, 9), dtype), 0.1, dtype(4), weights, 0.5, np.int8(0))
    model = graph.model(y=graph.QLinearConv(*factors, 0.1, dtype(17), bias))
    sums = np.einsum("nchw,mc->nmhw", feeds["x"].astype(int) - 4, weights[..., 0, 0])
    expected = np.rint((sums + bias[:, None, None]) / 2) + 17
    limits = np.iinfo(dtype)
    np.testing.assert_array_equal(
        in_integers(model, feeds)[0], expected.clip(limits.min, limits.max)
    )


def test_a_dynamic_product_scales_its_sums_as_it_stores_them(in_integers):
    graph = Builder()
    x, scale, zero = graph.DynamicQuantizeLinear(graph.input("x", (2, 9, 70)), outputs=3)
    sums = graph.MatMulInteger(x, graph.random.integers(-64, 64, (70, 50), np.int8), zero)
    y = graph.Mul(graph.Cast(sums, to=1), graph.Mul(scale, graph.weight(50)))
    model = graph.model(y=graph.Relu(graph.Add(y, graph.weight(50))))
    feeds = {"x": graph.random.normal(size=(2, 9, 70)).astype(np.float32)}
    y, steps = in_integers(model, feeds)
    np.testing.assert_allclose(y, oracle(model, feeds)["y"], 1e-5, 1e-5)
    assert steps[-1].label == "MatMulInteger+Cast+Mul+Add+Relu IntegerProduct"


def test_a_batch_normalisation_leaves_the_weights_in_8_bits(in_integers):
    g = Quantised(np.int8)
    y = g.Conv(g.rounded(g.input("x", (1, 9, 6, 6)), 1 / 32, 128), g.filters(20, 9, 3, 3))
    statistics = [*(g.weight(20) for _ in range(3)), np.full(20, 3, np.float32)]
    model = g.model(y=g.BatchNormalization(y, *statistics))
    feeds = {"x": g.random.normal(size=(1, 9, 6, 6)).astype(np.float32)}
    np.testing.assert_allclose(in_integers(model, feeds)[0], oracle(model, feeds)["y"], 1e-5, 1e-5)


@pytest.mark.parametrize(("depth", "kernel"), [(258, True), (259, False)])
def test_two_run_time_factors_are_multiplied_in_floats_where_that_is_exact(runtime, depth, kernel):
    graph, random = Builder(), np.random.default_rng(4)
    feeds = {"a": levels(random, np.uint8, 2, 9, depth), "b": levels(random, np.int8, 2, depth, 21)}
    feeds["a"][0], feeds["b"][0] = 255, 127
    a, b = (graph.input(name, feed.shape, feed.dtype) for name, feed in feeds.items())
    zeros = np.uint8(0), np.int8(-128)
    rounded = graph.QLinearMatMul(a, 0.5, zeros[0], b, 0.25, zeros[1], 4096.0, np.uint8(3))
    sums = feeds["a"].astype(int) @ (feeds["b"].astype(int) + 128)
    with runtime.load(graph.model(y=graph.MatMulInteger(a, b, *zeros), z=rounded)) as network:
        outputs, labels = network.run(feeds), {step.label for step in network.profile(feeds).steps}
    np.testing.assert_array_equal(outputs["y"], sums)
    np.testing.assert_array_equal(outputs["z"], (np.rint(sums / 32768) + 3).clip(0, 255))
    assert "QLinearMatMul Product" in labels
    assert ("MatMulInteger Product" in labels) == kernel


def test_weights_take_no_more_room_than_in_the_file(runtime):
    g = Quantised(np.uint8)
    x = g.rounded(g.input("x", (1, 256, 4, 4)), 1 / 32, 128)
    model = g.model(y=g.Conv(x, g.filters(256, 256, 3, 3), g.bias(256)))
    with runtime.load(model, backends=["cpu"]) as network:
        report = network.report()
    assert report.memory["cpu"].weight_bytes < 1.02 * model.ByteSize()
    assert [step["dtype"] for step in report.to_dict()["steps"]] == ["uint8", "uint8", "float32"]
    assert "steps: 2 in uint8, 1 in float32" in str(report)
