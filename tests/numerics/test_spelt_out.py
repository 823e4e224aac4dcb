"""Functions that exporters write out step by step give what the function gives."""

import numpy as np
import pytest

from tests.support.models import Builder, assert_close, oracle

full = pytest.mark.full


def mean(g, x):
    return g.ReduceMean(x, axes=[-1])


def root_mean_square(g, x, number):
    return g.Div(x, g.Sqrt(g.Add(mean(g, g.Pow(x, number(2))), number(1e-5))))


def by_reciprocal(g, x, number):
    return g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(mean(g, g.Mul(x, x)), number(1e-5)))))


def by_power(g, x, number):
    return g.Mul(g.Pow(mean(g, g.Mul(x, x)), number(-0.5)), x)


def layer_norm(g, x, number):
    return root_mean_square(g, g.Sub(x, mean(g, x)), number)


def by_moments(g, x, number):
    centre = mean(g, x)
    variance = g.Sub(mean(g, g.Mul(x, x)), g.Mul(centre, centre))
    return g.Div(g.Sub(x, centre), g.Sqrt(variance))


def unit_length(g, x, number):
    length = g.Sqrt(g.ReduceSum(g.Pow(x, number(2)), [-1]))
    return g.Div(x, g.Expand(g.Clip(length, number(1e-4)), g.Shape(x)))


def length(g, x, number):
    return g.Sqrt(g.ReduceSumSquare(x, axes=[-1]))


@pytest.mark.parametrize(
    "norm",
    [root_mean_square, layer_norm]
    + [
        pytest.param(n, marks=full)
        for n in (by_reciprocal, by_power, by_moments, unit_length, length)
    ],
)
def test_a_float16_norm_does_not_overflow(run, norm):
    def model(dtype):
        graph = Builder()
        return graph.model(y=norm(graph, graph.input("x", ("n", 64), dtype), dtype))

    x = np.random.default_rng(0).normal(300, 400, (3, 64)).astype(np.float16)
    expected = oracle(model(np.float32), {"x": x.astype(np.float32)})["y"]
    assert_close(run(model(np.float16), {"x": x}), expected.astype(np.float16), 2e-3)


@pytest.mark.parametrize("opset", [9, 20])
def test_pytorchs_atan2_is_right_where_y_is_zero(run, opset):
    g = Builder(opset)
    y, x = g.input("y", ("n",)), g.input("x", ("n",))
    angle = g.Atan(g.Div(y, x))
    behind = g.Where(g.Greater(y, 0.0), g.Add(angle, np.pi), g.Sub(angle, np.pi))
    model = g.model(g.Where(g.Less(x, 0.0), behind, angle))
    points = [
        (0, 0),
        (-0.0, 0),
        (1, 0),
        (-1, 0),
        (0, 2),
        (1, -1),
        (-2, -1),
        (np.nan, 0),
        (0, np.nan),
    ]
    points += [(0, -1), (-0.0, -1), (np.inf, -1), (1e-42, -1)]
    ys, xs = np.float32(points).T.copy()
    assert_close(run(model, {"y": ys, "x": xs}), np.arctan2(ys, xs), 1e-6)
