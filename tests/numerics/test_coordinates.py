"""Pixels are chosen as the standard says, whatever a float would round to."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.formats.load import load
from moorage.graph import interpreter, meaning
from tests.support.models import assert_close, oracle, single

HALF = Fraction(1, 2)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
}
TRANSFORMS = {
    "asymmetric": lambda i, scale, n, m: i / scale,
    "half_pixel": lambda i, scale, n, m: (i + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda i, scale, n, m: (i + HALF) / scale - HALF if m > 1 else 0,
    "align_corners": lambda i, scale, n, m: Fraction(i * (n - 1), max(m - 1, 1)),
    "half_pixel_symmetric": lambda i, scale, n, m: (
        n * HALF * (1 - m / (scale * n)) + (i + HALF) / scale - HALF
    ),
}


def resize(source, transform, rounding, scale=None, target=None):
    """A model that gives the positions that it picks."""
    arguments = ([float(scale)],) if scale else (None, [target])
    options = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    return single("Resize", np.arange(source, dtype="f"), None, *arguments, opset=19, **options)


def picks(source, transform, rounding, scale, target):
    places = (TRANSFORMS[transform](i, scale, source, target) for i in range(target))
    return [min(max(ROUNDINGS[rounding](place), 0), source - 1) for place in places]


def evaluated(model, feeds):
    (node,) = load(model).nodes
    arrays = [t and (t.value() if t.constant else feeds[t.name]) for t in node.inputs]
    return meaning.evaluate(node, arrays)[0].tolist()


@pytest.mark.parametrize(
    ("source", "target", "transform", "rounding"),
    [
        (20, 6, "half_pixel", "round_prefer_ceil"),
        (640, 416, "asymmetric", "floor"),
        (7, 13, "align_corners", "round_prefer_floor"),
        (2**24 + 9, 7, "half_pixel", "ceil"),
    ],
)
def test_nearest_pixels(run, source, target, transform, rounding):
    result = run(*resize(source, transform, rounding, target=target))
    expected = picks(source, transform, rounding, Fraction(target, source), target)
    np.testing.assert_array_equal(result, np.float32(expected))


@settings(max_examples=300)
@given(
    source=st.integers(1, 60),
    scale=st.fractions(Fraction(1, 10), 5, max_denominator=20),
    transform=st.sampled_from(list(TRANSFORMS)),
    rounding=st.sampled_from(list(ROUNDINGS)),
    by_scale=st.booleans(),
)
def test_any_resize_picks_the_exact_pixels(source, scale, transform, rounding, by_scale):
    if by_scale:
        result = evaluated(*resize(source, transform, rounding, scale=scale))
    else:
        scale = Fraction(math.ceil(source * scale), source)
        result = evaluated(*resize(source, transform, rounding, target=int(source * scale)))
    assert result == picks(source, transform, rounding, scale, len(result))


@pytest.mark.parametrize("error", [-3e-7, 3e-7])
@pytest.mark.parametrize("given", [{"target": 416}, {"scale": 0.65}])
def test_a_device_that_divides_roughly_picks_the_same(monkeypatch, error, given):
    exact = interpreter.FUNCTIONS["div"]

    def rough(a, b):
        return exact(a, b) * (1 + error) if a.dtype.kind == "f" else exact(a, b)

    monkeypatch.setitem(interpreter.FUNCTIONS, "div", rough)
    expected = [i * 640 // 416 for i in range(416)]
    assert evaluated(*resize(640, "asymmetric", "floor", **given)) == expected


@pytest.mark.parametrize("region", [[0.1, 1.0], [-0.25, 1.5], [0.9, 0.2]])
def test_a_crop_agrees_with_onnxruntime(run, region):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -1.0}
    model, feeds = single("Resize", np.arange(18, dtype="f"), region, None, [8], **options)
    assert_close(run(model, feeds), *oracle(model, feeds).values())


@pytest.mark.parametrize("mode", ["linear", pytest.param("cubic", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("padding", "expected"), [("border", [9, 1, 3]), ("zeros", [0] * 3), ("reflection", [5] * 3)]
)
def test_a_grid_far_outside_its_image(run, mode, padding, expected):
    image = np.arange(1, 10, dtype="f").reshape(1, 1, 3, 3)
    grid = np.float32([[[[1e8, 1e8], [-1e8, -3e7], [1e30, -1e30]]]])
    result = run(*single("GridSample", image, grid, mode=mode, padding_mode=padding, opset=20))
    np.testing.assert_allclose(result.ravel(), expected, atol=1e-6)
