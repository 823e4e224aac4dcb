"""Long float32 sums stay within 1e-5 of float64's, relative to the sum of magnitudes.

Equal terms are the hard case, since each is then rounded in the same direction.
"""

import numpy as np
import onnx
import pytest

from tests.support.models import Builder, assert_close, single

MANY = 10_000_000
full = pytest.mark.full


def level(*shape, value=0.6):
    return np.full(shape, value, np.float32)


def close(actual, expected):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((MANY,), [0]),
        ((MANY, 2), [0]),
        pytest.param((MANY // 2, 2, 2), [0, 2], marks=full),
        pytest.param((2000, 2, 5000), [0, 2], marks=full),
        pytest.param((MANY // 10, 17), [0], marks=full),
    ],
)
def test_sums_along_any_axes(run, shape, axes):
    noise = np.random.default_rng(0).random(shape, np.float32)
    for x in (level(*shape), level(*shape, value=0.1), noise):
        close(run(*single("ReduceSum", x, axes, keepdims=0)), x.sum(tuple(axes), np.float64))


@pytest.mark.parametrize(
    ("terms", "expected"),
    [([np.inf], np.inf), ([-np.inf], -np.inf), ([np.inf, -np.inf], np.nan), ([3e38] * 2, np.inf)],
)
def test_a_long_sum_keeps_an_infinity(run, terms, expected):
    x = level(100_000)
    x[5 : 5 + 20_000 * len(terms) : 20_000] = terms
    np.testing.assert_equal(run(*single("ReduceSum", x, [0], keepdims=0)), expected)


@pytest.mark.parametrize(
    ("op", "attributes", "expected"),
    [
        ("GlobalAveragePool", {}, 0.6),
        pytest.param("AveragePool", {"kernel_shape": [1080, 1919]}, 0.6, marks=full),
        pytest.param("GlobalLpPool", {}, 0.6 * 1440, marks=full),
        pytest.param("ReduceMean", {"axes": [0, 2, 3]}, 0.6, marks=full),
        pytest.param("ReduceL2", {"axes": [2, 3]}, 0.6 * 1440, marks=full),
    ],
)
def test_a_frame_is_pooled(run, op, attributes, expected):
    close(run(*single(op, level(1, 3, 1080, 1920), **attributes)), expected)


@pytest.mark.full_on_cl
def test_instance_normalisation_of_a_frame_after_a_convolution(run):
    x = level(1, 4, 1080, 1920)
    x[..., :100, :100] += np.random.default_rng(0).standard_normal((4, 100, 100), np.float32)
    graph = Builder()
    same = graph.Conv(graph.input("x", x.shape), np.eye(4, dtype=np.float32).reshape(4, 4, 1, 1))
    model = graph.model(graph.InstanceNormalization(same, [1.0] * 4, [0.0] * 4))
    centred = x - x.mean((2, 3), np.float64, keepdims=True)
    expected = centred / np.sqrt((centred**2).mean((2, 3), keepdims=True) + 1e-5)
    assert_close(run(model, {"x": x}), expected.astype(np.float32), 1e-5)


def test_softmax_of_a_long_row(run):
    x = level(1, MANY, value=-0.5)
    x[0, 0] = 0
    close(run(*single("Softmax", x))[0, 0], 1 / (1 + (MANY - 1) * np.exp(-0.5)))


def test_layer_normalisation_of_a_long_row(run):
    x = level(1, MANY)
    x[0, : MANY // 2] = 0.2
    result = run(*single("LayerNormalization", x, level(MANY, value=1), epsilon=0.0))
    close(result[0, [0, -1]], [-1, 1])


@full
def test_a_loss_over_many_labels(run):
    x, labels = level(MANY, 1, value=-0.6), np.zeros(MANY, np.int64)
    close(run(*single("NegativeLogLikelihoodLoss", x, labels)), 0.6)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (3, 300_000, 5),
        *(pytest.param(20, depth, 70, marks=full) for depth in (4096, 4097, 8200, 16_384, 20_001)),
        pytest.param(1, MANY // 4, 1, marks=full),
    ],
)
def test_a_deep_product(run, rows, depth, columns):
    random = np.random.default_rng(0)
    left = level(rows, depth) * random.uniform(1, 2, (rows, 1)).astype(np.float32)
    right = level(depth, columns) * random.uniform(1, 2, columns).astype(np.float32)
    if depth <= 8192:  # A GPU does not carry these, so they get terms that differ.
        right += random.random(right.shape, np.float32)
    close(run(*single("MatMul", left, right)), left.astype(np.float64) @ right)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_as_large_as_its_image(run, groups):
    """That is what a gradient of weights is."""
    graph, x = Builder(), level(1, 2, 400, 500)
    weights = level(2, 2 // groups, 400, 500, value=1)
    model = graph.model(graph.Conv(graph.input("x", x.shape), weights, group=groups))
    close(run(model, {"x": x}), 0.6 * weights[0].size)


def test_attention_to_many_keys(run):
    keys, graph = 200_000, Builder()
    feeds = {"q": level(1, 2, 4), "k": level(1, 4, keys, value=0), "v": level(1, keys, 4)}
    feeds["k"][..., 0] = 0.3
    query, key, value = (graph.input(name, array.shape) for name, array in feeds.items())
    close(
        run(graph.model(graph.MatMul(graph.Softmax(graph.MatMul(query, key)), value)), feeds), 0.6
    )


@pytest.mark.parametrize(("reverse", "exclusive"), [(0, 0), pytest.param(1, 1, marks=full)])
def test_running_sums(run, reverse, exclusive):
    result = run(*single("CumSum", level(MANY), 0, reverse=reverse, exclusive=exclusive))
    close(result[:: -1 if reverse else 1][::997], 0.6 * (np.arange(0, MANY, 997) + 1 - exclusive))


@full
def test_a_running_log_of_sums(run):
    result = run(
        *single("LogCumSumExp", level(MANY, value=0), opset=onnx.defs.onnx_opset_version())
    )
    close(result[1::997], np.log(np.arange(2, MANY + 1, 997)))


def test_a_running_sum_keeps_an_infinity(run):
    x = np.float32([1, np.inf, 1, -np.inf, 1])
    np.testing.assert_equal(run(*single("CumSum", x, 0)), [1, np.inf, np.inf, np.nan, np.nan])


def test_a_sum_of_constants_is_folded_without_drift(run):
    graph = Builder()
    total = graph.ReduceSum(level(60_000, 2), [0], keepdims=0)
    model = graph.model(graph.Add(graph.input("x", (2,)), total))
    close(run(model, {"x": level(2, value=0)}), 36_000)
